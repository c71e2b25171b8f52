// SVG body figure that displays covered spans, organs, and level markers with their intervals.

import { createSvgElement, setChildren } from "../dom.js";
import { capitalizeText } from "../format.js";
import { serverInfo } from "../server-info.js";
import { SILHOUETTE_PATH, createOrganShape, createSkeleton, sortOrgansByLayer } from "./anatomy.js";
import { clampValue } from "./scan.js";

const [LEFT_X, RIGHT_X, LABEL_X] = [-328, 328, -470];
const MARKER_START_X = -290; // avoids overlapping the region labels
const MIN_BAND_HEIGHT_MM = 6;
let figureCount = 0;

export class BodyFigure {
  #coverageLayer;
  #organLayer = createSvgElement("g");
  #highlightLayer = createSvgElement("g");
  #markerLayer = createSvgElement("g.marks");

  /** If `hasRegionLabels` is true, region names are drawn on the left. */
  constructor(hasRegionLabels = true) {
    const clipPathId = `body-${++figureCount}`;
    const left = hasRegionLabels ? LABEL_X : LEFT_X;
    this.#coverageLayer = createSvgElement("g", { "clip-path": `url(#${clipPathId})` });
    this.element = createSvgElement(
      "svg.body",
      { viewBox: `${left} -1720 ${RIGHT_X - left} 1740`, role: "img", "aria-label": "The standard body" },
      createSvgElement("clipPath", { id: clipPathId }, createSvgElement("path", { d: SILHOUETTE_PATH })),
      hasRegionLabels && Object.entries(serverInfo.regions).map(createRegionLabel),
      createSvgElement("path.skin", { d: SILHOUETTE_PATH }),
      this.#coverageLayer,
      createSkeleton(),
      this.#organLayer,
      this.#highlightLayer,
      this.#markerLayer,
    );
  }

  /** Highlights `spans`, an array of [low, high]. With `otherSpans`, each array fills half of the body. */
  renderCoverage(spans, otherSpans) {
    const halves = otherSpans
      ? [
          ["a", spans, LEFT_X, 0],
          ["b", otherSpans, 0, RIGHT_X],
        ]
      : [["a", spans, LEFT_X, RIGHT_X]];
    setChildren(
      this.#coverageLayer,
      halves.map(([side, sideSpans, ...xRange]) =>
        sideSpans.map((span) => createBand(`covered.${side}`, span, ...xRange)),
      ),
    );
  }

  /** Each item of `organs` is an argument for `createOrganShape`. */
  renderOrgans(organs) {
    setChildren(this.#organLayer, sortOrgansByLayer(organs).map(createOrganShape));
  }

  /** Frames the heights of `organ`, which need not have a shape. Without `organ`, removes the frame. */
  highlightOrgan(organ) {
    const band = organ && createBand("organ-frame", [organ.low, organ.high], MARKER_START_X, -MARKER_START_X);
    setChildren(this.#highlightLayer, band);
  }

  /** Each marker is `{ height, low, high, kind }`; only `height` is required. */
  renderMarkers(...markers) {
    const createMarker = ({ height, low, high, kind = "level" }) => [
      low != null && createBand("interval", [low, high], MARKER_START_X, -MARKER_START_X),
      createSvgElement(`line.${kind}`, { x1: MARKER_START_X, x2: -MARKER_START_X, y1: -height, y2: -height }),
    ];
    setChildren(this.#markerLayer, markers.filter((marker) => marker.height != null).map(createMarker));
  }

  getPointerHeight(event) {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(
      this.element.getScreenCTM().inverse(),
    );
    return clampValue(-point.y, 0, serverInfo.body_height_mm);
  }
}

function createBand(className, [low, high], left, right) {
  const height = Math.max(high - low, MIN_BAND_HEIGHT_MM);
  return createSvgElement(`rect.${className}`, {
    x: left,
    width: right - left,
    y: -(low + high + height) / 2,
    height,
  });
}

function createRegionLabel([name, [low, high]]) {
  return [
    low > 0 && createSvgElement("line.border", { x1: LABEL_X, x2: RIGHT_X, y1: -low, y2: -low }),
    createSvgElement("text", { x: LABEL_X, y: -(low + high) / 2 }, capitalizeText(name)),
  ];
}
