// Magnified height axis around one level, with landmarks, the interval and each neighbour's height.

import { createSvgElement } from "../dom.js";
import { formatLandmarkName } from "../format.js";
import { isVertebra, serverInfo } from "../server-info.js";
import { clampValue } from "./scan.js";

const [WIDTH, HEIGHT, AXIS_X] = [240, 150, 84];
const [MIN_RADIUS_MM, MAX_RADIUS_MM] = [55, 400];
const LINE_HEIGHT = 13;

export function createRuler({ height_mm: centerMm, low_mm: low, high_mm: high }, neighbourHeights) {
  const radiusMm = clampValue(1.25 * ((high ?? centerMm) - centerMm), MIN_RADIUS_MM, MAX_RADIUS_MM);
  const getY = (heightMm) => HEIGHT / 2 - ((heightMm - centerMm) / radiusMm) * (HEIGHT / 2 - 8);
  let lastLabelY = -Infinity;
  const createTick = ([label, heightMm]) => {
    const canFitLabel = getY(heightMm) - lastLabelY >= LINE_HEIGHT;
    if (canFitLabel) lastLabelY = getY(heightMm);
    return [
      createSvgElement("line.tick", { x1: AXIS_X - 5, x2: AXIS_X, y1: getY(heightMm), y2: getY(heightMm) }),
      canFitLabel && createSvgElement("text", { x: AXIS_X - 9, y: getY(heightMm) }, label),
    ];
  };
  const createNeighbourMarker = (heightMm, rank) => {
    const [x, clampedY] = [
      AXIS_X + (WIDTH - AXIS_X) * ((rank + 0.7) / (neighbourHeights.length + 0.4)),
      clampValue(getY(heightMm), 8, HEIGHT - 8),
    ];
    return createSvgElement(
      "g.dot",
      { class: clampedY !== getY(heightMm) && "out-of-range" },
      createSvgElement("circle", { cx: x, cy: clampedY, r: 7.5 }),
      createSvgElement("text", { x, y: clampedY }, rank + 1),
    );
  };
  return createSvgElement(
    "svg.ruler",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "The neighbours along the scale" },
    low != null &&
      createSvgElement("rect.interval", {
        x: AXIS_X,
        width: WIDTH - AXIS_X,
        y: getY(high),
        height: getY(low) - getY(high),
      }),
    createSvgElement("line.tick", { x1: AXIS_X, x2: AXIS_X, y1: 0, y2: HEIGHT }),
    getTicks(centerMm, radiusMm).map(createTick),
    createSvgElement("line.level", { x1: AXIS_X, x2: WIDTH, y1: getY(centerMm), y2: getY(centerMm) }),
    neighbourHeights.map(createNeighbourMarker),
  );
}

/**
 * Returns the [label, heightMm] ticks within `radiusMm` of `centerMm`, in descending order: vertebrae within
 * the spine, and elsewhere landmarks and multiples of `stepMm`.
 */
function getTicks(centerMm, radiusMm) {
  const isWithinSpine = (heightMm) =>
    heightMm <= serverInfo.landmarks.c1 && heightMm >= serverInfo.landmarks.l5;
  const landmarkEntries = Object.entries(serverInfo.landmarks).filter(
    ([name, heightMm]) => isVertebra(name) || !isWithinSpine(heightMm),
  );
  const isClearOfLandmarks = (heightMm) =>
    !isWithinSpine(heightMm) &&
    landmarkEntries.every(([, landmarkMm]) => Math.abs(landmarkMm - heightMm) > radiusMm / 4);
  const stepMm = radiusMm > 100 ? 100 : 25;
  const gridHeights = Array.from({ length: serverInfo.body_height_mm / stepMm }, (_, i) => i * stepMm).filter(
    isClearOfLandmarks,
  );
  return [
    ...landmarkEntries.map(([name, heightMm]) => [formatLandmarkName(name), heightMm]),
    ...gridHeights.map((heightMm) => [`${heightMm} mm`, heightMm]),
  ]
    .filter(([, heightMm]) => Math.abs(heightMm - centerMm) <= radiusMm)
    .sort((a, b) => b[1] - a[1]);
}
