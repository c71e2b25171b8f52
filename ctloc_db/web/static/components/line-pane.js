// Section pane with a labelled line for each landmark or organ end. Supports zooming and panning.

import { addDragListener, createSvgElement, setAttributes, setChildren } from "../dom.js";
import { isVertebra } from "../server-info.js";
import { clampValue, findNearestIndex } from "./scan.js";
import { SectionPane } from "./section-pane.js";

const DRAG_THRESHOLD_PX = 3; // a shorter movement is a click, which only selects
const [HIT_AREA_HEIGHT_PX, LABEL_HEIGHT_PX, LEADER_LENGTH_PX, MARGIN_PX] = [12, 16, 28, 4];
const [CHARACTER_WIDTH_PX, MIN_WIDE_LABEL_PX] = [7.5, 88];

export class LinePane extends SectionPane {
  #model;
  #overlay = createSvgElement("svg.overlay", { "aria-hidden": "true" });
  #visibleLines = [];

  /** `model` has `lines` and `rivalLines`, each with `z` and `text`, and dispatches "change" events. */
  constructor(plane, scan, windowing, signal, model) {
    super(plane, scan, windowing, signal);
    this.#model = model;
    this.viewport.after(this.#overlay);
    const renderOverlay = () => this.#renderOverlay();
    const resizeObserver = new ResizeObserver(renderOverlay);
    for (const element of [this.viewport, this.frame]) resizeObserver.observe(element);
    signal.addEventListener("abort", () => resizeObserver.disconnect());
    this.viewport.addEventListener("scroll", renderOverlay);
    model.addEventListener("change", renderOverlay);
    let previousEvent;
    addDragListener(this.frame, (event, downEvent) => {
      if (event !== downEvent)
        this.viewport.scrollBy(previousEvent.clientX - event.clientX, previousEvent.clientY - event.clientY);
      previousEvent = event;
    });
  }

  /** Lets the pointer call the model's `selectLine` and `moveLine`. `onDragEnd` is called on release. */
  enableDragging(onDragEnd) {
    let draggedLine, grabOffsetZ, isDragging;
    const handleLineDrag = (event, downEvent) => {
      if (event === downEvent) {
        draggedLine = this.#findTargetLine(downEvent);
        [grabOffsetZ, isDragging] = [draggedLine.z - this.getPointerZ(downEvent), false];
        this.#model.selectLine(draggedLine);
      }
      isDragging ||= Math.abs(event.clientY - downEvent.clientY) >= DRAG_THRESHOLD_PX;
      if (isDragging) this.#model.moveLine(draggedLine, this.getPointerZ(event) + grabOffsetZ);
    };
    addDragListener(this.#overlay, handleLineDrag, onDragEnd);
    this.#overlay.classList.add("draggable");
    return this;
  }

  /** Zooms by `factor`, centered on `z` and on the horizontal position `relativeX` (0 to 1). */
  setZoom(factor, z, relativeX = 0.5) {
    this.element.classList.toggle("zoomed", factor > 1);
    this.frame.style.setProperty("--zoom", factor);
    this.viewport.scrollLeft = relativeX * this.viewport.scrollWidth - this.viewport.clientWidth / 2;
    this.#centerOnZ(z);
  }

  scrollToZ(z) {
    if (!this.#isInViewport(this.#getViewportY(z))) this.#centerOnZ(z);
  }

  #centerOnZ(z) {
    this.viewport.scrollTop += this.#getViewportY(z) - this.viewport.clientHeight / 2;
  }

  #getViewportY(z) {
    const frameRect = this.frame.getBoundingClientRect();
    return (
      frameRect.top - this.viewport.getBoundingClientRect().top + this.getRelativeY(z) * frameRect.height
    );
  }

  #isInViewport(y) {
    return y > -1 && y < this.viewport.clientHeight + 1;
  }

  /**
   * Returns the line whose label was pressed, or else the nearest line. Near a column of labels, the lines of
   * that column have priority.
   */
  #findTargetLine({ target, clientX, clientY }) {
    if (target.closest(".tag")) return target.closest(".landmark").line;
    const overlayRect = this.#overlay.getBoundingClientRect();
    const relativeX = (clientX - overlayRect.left) / overlayRect.width;
    const getCost = ({ key, y, selected }) =>
      Math.abs(overlayRect.top + y - clientY) +
      ((isVertebra(key) ? relativeX > 2 / 3 : relativeX < 1 / 3) ? HIT_AREA_HEIGHT_PX / 2 : 0) +
      (selected ? 0 : 1);
    return this.#visibleLines[findNearestIndex(this.#visibleLines.map(getCost), 0)];
  }

  #renderOverlay() {
    const { clientWidth: width, clientHeight: height } = this.viewport;
    if (!height) return; // not laid out yet
    this.#visibleLines = this.#model.lines
      .map((line) => ({ ...line, y: this.#getViewportY(line.z) }))
      .filter(({ y }) => this.#isInViewport(y))
      .sort((a, b) => a.y - b.y);
    const [leftLines, rightLines] = [true, false].map((isLeft) => {
      const lines = this.#visibleLines.filter(({ key }) => isVertebra(key) === isLeft);
      const spacing = Math.min(LABEL_HEIGHT_PX, height / lines.length);
      const labelYs = resolveOverlaps(
        lines.map(({ y }) => y),
        spacing,
        height,
      );
      return lines.map((line, i) =>
        Object.assign(this.#createLine(line, labelYs[i], spacing, width), { line }),
      );
    });
    const rivalLines = this.#model.rivalLines.map(({ z, text }) => {
      const y = this.#getViewportY(z);
      return createSvgElement(
        "g.conflict",
        {},
        createSvgElement("path", { d: `M0,${y}H${width}` }),
        createSvgElement("text", { x: width / 2, y: y - 4 }, text),
      );
    });
    setChildren(setAttributes(this.#overlay, { width, height }), rivalLines, leftLines, rightLines);
  }

  /** Vertebra labels are on the left. Other labels are on the right; their lines avoid the left column. */
  #createLine({ key: name, text, y, confirmed, selected }, labelY, spacing, width) {
    const wideLabelWidth = Math.max(MIN_WIDE_LABEL_PX, CHARACTER_WIDTH_PX * text.length);
    const [labelWidth, oppositeLabelWidth] = isVertebra(name) ? [32, 0] : [wideLabelWidth, 32];
    const getX = (inset) => (isVertebra(name) ? MARGIN_PX + inset : width - MARGIN_PX - inset);
    const getRect = (startInset, endInset, centerY, height) => ({
      x: Math.min(getX(startInset), getX(endInset)),
      width: Math.abs(endInset - startInset),
      y: centerY - height / 2,
      height,
    });
    const [lineStart, lineEnd] = [labelWidth + LEADER_LENGTH_PX, width - 2 * MARGIN_PX - oppositeLabelWidth];
    return createSvgElement(
      `g.landmark${confirmed ? ".confirmed" : ""}${selected ? ".selected" : ""}`,
      { "data-landmark": name },
      createSvgElement("path", {
        d: `M${getX(labelWidth)},${labelY}L${getX(lineStart)},${y}H${getX(lineEnd)}`,
      }),
      createSvgElement("rect.grip", getRect(lineStart, lineEnd, y, HIT_AREA_HEIGHT_PX)),
      createSvgElement(
        "g.tag",
        {},
        createSvgElement("rect", { ...getRect(0, labelWidth, labelY, Math.max(spacing - 1, 0)), rx: 4 }),
        createSvgElement("text", { x: getX(labelWidth / 2), y: labelY }, text),
      ),
    );
  }
}

/**
 * Returns the positions closest to the ascending `targetPositions` that are at least `spacing` apart and lie
 * between 0 and `maxPosition`.
 */
function resolveOverlaps(targetPositions, spacing, maxPosition) {
  const clusters = []; // groups of adjacent positions
  targetPositions.forEach((position, i) => {
    const cluster = { start: position - i * spacing, count: 1 };
    while (clusters.at(-1)?.start > cluster.start) {
      const { start, count } = clusters.pop();
      cluster.start = (start * count + cluster.start * cluster.count) / (count + cluster.count);
      cluster.count += count;
    }
    clusters.push(cluster);
  });
  const starts = clusters.flatMap(({ start, count }) => Array(count).fill(start));
  return starts.map(
    (start, i) =>
      clampValue(start, spacing / 2, maxPosition - (targetPositions.length - 0.5) * spacing) + i * spacing,
  );
}
