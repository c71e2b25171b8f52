// SVG shapes of the standard body. Units are mm: x is the offset from the midline, y the negated height.

import { createSvgElement } from "../dom.js";
import { isVertebra, serverInfo } from "../server-info.js";

// One half of the outline, from the vertex along the arm and leg to the perineum, as flat x, height pairs.
const BODY_OUTLINE = [
  0, 1700, 40, 1691, 66, 1663, 75, 1618, 73, 1572, 63, 1528, 52, 1500, 51, 1468, 64, 1444, 112, 1419, 168,
  1399, 204, 1370, 221, 1314, 229, 1224, 242, 1116, 257, 1062, 273, 990, 287, 892, 295, 850, 314, 808, 321,
  756, 310, 706, 293, 694, 277, 728, 264, 786, 257, 846, 236, 918, 200, 1026, 184, 1098, 170, 1196, 160, 1254,
  153, 1240, 148, 1172, 138, 1096, 144, 1032, 164, 952, 174, 872, 170, 762, 152, 622, 134, 514, 130, 456, 136,
  372, 128, 272, 106, 144, 102, 82, 118, 34, 122, 8, 86, 0, 51, 7, 49, 50, 53, 100, 47, 200, 33, 330, 38, 428,
  34, 492, 23, 622, 13, 738, 7, 790, 0, 800,
];
const LUNG_OUTLINE = [
  50, 1425, 80, 1402, 108, 1345, 122, 1275, 124, 1208, 100, 1222, 64, 1236, 36, 1240, 30, 1300, 28, 1380,
];
const LIVER_OUTLINE = [
  -70, 1258, -20, 1248, 40, 1232, 66, 1212, 20, 1180, -40, 1150, -98, 1096, -120, 1130, -120, 1220,
];
const KIDNEY_OUTLINE = [56, 1186, 80, 1170, 90, 1125, 74, 1078, 52, 1086, 52, 1128, 42, 1164];
const HIP_OUTLINE = [
  24, 992, 52, 1016, 90, 1033, 124, 1016, 130, 978, 108, 944, 76, 930, 66, 900, 72, 858, 58, 830, 34, 842, 6,
  868, 8, 888, 40, 898, 54, 930, 46, 962,
];
const LIMB_BONES = [
  // stroke width, then flat x, height pairs
  [9, 18, 1405, 80, 1408, 166, 1384],
  [19, 182, 1356, 196, 1240, 216, 1090],
  [9, 230, 1060, 258, 960, 282, 858],
  [9, 212, 1056, 242, 956, 268, 854],
  [23, 92, 908, 128, 876, 118, 760, 84, 486],
  [19, 80, 446, 78, 270, 74, 92],
  [7, 108, 430, 101, 270, 92, 88],
];
const RIB_WIDTHS = [58, 84, 102, 114, 122, 127, 130, 131, 130, 126, 114, 84];

const toPoints = (coordinates) => coordinates.flatMap((x, i) => (i % 2 ? [] : [[x, -coordinates[i + 1]]]));
const mirrorPoints = (points) => points.map(([x, y]) => [-x, y]);
const getBilateralPoints = (points) => [points, mirrorPoints(points)];

/** Builds the SVG path data of a Catmull-Rom spline through `points`. */
function buildSplinePath(points, isClosed) {
  const getPoint = (i) =>
    isClosed ? points.at(i % points.length) : points[Math.min(Math.max(i, 0), points.length - 1)];
  const getControlPoint = (anchor, tangentStart, tangentEnd) =>
    anchor.map((value, axis) => (value + (tangentEnd[axis] - tangentStart[axis]) / 6).toFixed(1));
  const buildSegment = (_, i) =>
    `C${getControlPoint(getPoint(i), getPoint(i - 1), getPoint(i + 1))} ${getControlPoint(getPoint(i + 1), getPoint(i + 2), getPoint(i))} ${getPoint(i + 1)}`;
  return `M${points[0]}${points
    .slice(isClosed ? 0 : 1)
    .map(buildSegment)
    .join("")}${isClosed ? "Z" : ""}`;
}

export const SILHOUETTE_PATH = buildSplinePath(
  [...toPoints(BODY_OUTLINE), ...mirrorPoints(toPoints(BODY_OUTLINE)).slice(1, -1).reverse()],
  true,
);

/** Returns the outlines of an ellipse at `x` between two heights, and of its mirror image if `isPaired`. */
function buildEllipses(x, halfWidth, low, high, isPaired) {
  const points = Array.from({ length: 8 }, (_, i) => [
    x + halfWidth * Math.cos((i * Math.PI) / 4),
    -(low + high + (high - low) * Math.sin((i * Math.PI) / 4)) / 2,
  ]);
  return isPaired ? getBilateralPoints(points) : [points];
}

// From back to front. An organ without an outline is drawn only while it is highlighted.
const ORGAN_OUTLINES = new Map(
  Object.entries({
    brain: buildEllipses(0, 62, 1560, 1690),
    brainstem: buildEllipses(0, 12, 1555, 1610),
    eyes: buildEllipses(32, 13, 1578, 1602, true),
    parotids: buildEllipses(54, 11, 1510, 1565, true),
    mandible: buildEllipses(0, 36, 1492, 1560),
    larynx: buildEllipses(0, 16, 1452, 1490),
    thyroid: buildEllipses(20, 10, 1420, 1466, true),
    lungs: getBilateralPoints(toPoints(LUNG_OUTLINE)),
    heart: buildEllipses(18, 52, 1228, 1322),
    liver: [toPoints(LIVER_OUTLINE)],
    spleen: buildEllipses(102, 22, 1150, 1236),
    kidneys: getBilateralPoints(toPoints(KIDNEY_OUTLINE)),
    pancreas: buildEllipses(14, 30, 1118, 1186),
    gallbladder: buildEllipses(-46, 14, 1122, 1164),
    bladder: buildEllipses(0, 36, 872, 928),
    prostate: buildEllipses(0, 20, 846, 880),
  }),
);

/** Omits the organs that have no outline. */
export const sortOrgansByLayer = (organs) =>
  [...ORGAN_OUTLINES.keys()].flatMap((name) => organs.filter((organ) => organ.name === name));

/**
 * Creates the shape of organ `name`, scaled to the heights `low` and `high` if provided, and clipped at each
 * end that the scan truncates.
 */
export function createOrganShape({ name, low, high, isLowTruncated, isHighTruncated, coverage }) {
  const templateHeights = ORGAN_OUTLINES.get(name)
    .flat()
    .map(([, y]) => -y);
  const [templateLow, templateHigh] = [Math.min(...templateHeights) - 3, Math.max(...templateHeights) + 3];
  [low, high] = [low ?? templateLow, high ?? templateHigh];
  const fullLow = isLowTruncated
    ? Math.min(low, isHighTruncated ? templateLow : high - (templateHigh - templateLow))
    : low;
  const fullHigh = isHighTruncated ? Math.max(high, fullLow + templateHigh - templateLow) : high;
  const toTemplateHeight = (height) =>
    templateLow + ((height - fullLow) / (fullHigh - fullLow || 1)) * (templateHigh - templateLow);
  const viewBox = `-150 ${-toTemplateHeight(high)} 300 ${toTemplateHeight(high) - toTemplateHeight(low)}`;
  return createSvgElement(
    "svg.organ",
    {
      "data-organ": name,
      x: -150,
      width: 300,
      y: -high,
      height: high - low,
      viewBox,
      preserveAspectRatio: "none",
      class: coverage,
    },
    ORGAN_OUTLINES.get(name).map((outline) =>
      createSvgElement("path", { d: buildSplinePath(outline, true) }),
    ),
  );
}

export function createSkeleton() {
  const createBilateralShapes = (selector, coordinates) =>
    getBilateralPoints(toPoints(coordinates)).map((points) =>
      createSvgElement(selector, { d: buildSplinePath(points, true) }),
    );
  const createBoneShafts = ([width, ...coordinates]) =>
    getBilateralPoints(toPoints(coordinates)).map((points) =>
      createSvgElement("path.shaft", { d: buildSplinePath(points), "stroke-width": width }),
    );
  const ribs = RIB_WIDTHS.map((width, i) => {
    const height = serverInfo.landmarks[`t${i + 1}`];
    return [
      5,
      18,
      height,
      width * 0.55,
      height + 3 - i * 1.7,
      width * 0.92,
      height - 16 - i * 2,
      width,
      height - 34 - i * 2,
    ];
  });
  const vertebrae = Object.keys(serverInfo.landmarks)
    .filter(isVertebra)
    .map((name, i) => {
      const [width, height] = [22 + i * 1.1, 10 + i * 0.62];
      return createSvgElement("rect.bone", {
        x: -width / 2,
        y: -serverInfo.landmarks[name] - height / 2,
        width,
        height,
        rx: 4,
      });
    });
  const sacrum = createSvgElement("path.bone", {
    d: buildSplinePath(toPoints([0, 1000, 32, 996, 26, 956, 0, 912, -26, 956, -32, 996]), true),
  });
  const femoralHeads = [-90, 90].map((cx) =>
    createSvgElement("circle.bone", { cx, cy: -serverInfo.landmarks.femoral_head, r: 19 }),
  );
  const bones = [
    [...ribs, ...LIMB_BONES].map(createBoneShafts),
    vertebrae,
    createBilateralShapes("path.bone", HIP_OUTLINE),
    sacrum,
    femoralHeads,
  ];
  return createSvgElement("g.skeleton", {}, createBilateralShapes("path.lung", LUNG_OUTLINE), bones);
}
