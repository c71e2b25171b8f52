// The Locate view's result card: body figure, predicted level of the current slice, and atlas neighbours.

import { fetchJson } from "../api.js";
import { addDragListener, createElement, setChildren } from "../dom.js";
import {
  capitalizeText,
  formatMm,
  formatNumber,
  formatPhase,
  formatSentence,
  joinFields,
} from "../format.js";
import { createRequestSequence, setStale } from "../requests.js";
import { buildRouteHash } from "../router.js";
import { serverInfo } from "../server-info.js";
import { BodyFigure } from "./body-figure.js";
import { createNeighbourList } from "./neighbours.js";
import { createOrganList, getOrganExtents } from "./organs.js";
import { createRuler } from "./ruler.js";
import { createAnswerBadges } from "./scan-warnings.js";
import { findNearestIndex } from "./scan.js";

const MAX_LARGE_FONT_LENGTH = 16; // characters
const NO_POSITION_SUMMARY = "The least unlike atlas slices, which are no answer";
const DEBOUNCE_MS = 120; // delay of the neighbour request after the last slice change

/**
 * `goToSlice(index)` is called when the user clicks the body figure or an organ. `onHighlightOrgan` receives
 * the organ that the user points at, or undefined.
 */
export function createResultCard(scan, windowing, signal, goToSlice, onHighlightOrgan) {
  const bodyFigure = new BodyFigure();
  const [levelContainer, rulerContainer, neighbourContainer] = [
    createElement("div.level-now", { "aria-live": "polite" }),
    createElement("div"),
    createElement("div.voters"),
  ];
  const neighbourHeading = createElement(
    "h3.split",
    {},
    createElement("span", {}, "Atlas neighbours"),
    createElement("span", {}, "Distance"),
  );
  const startRequest = createRequestSequence(signal);
  bodyFigure.renderCoverage(scan.runs_mm);
  const organExtents = getOrganExtents(scan);
  const organList = createOrganList(scan, goToSlice, (name) => {
    bodyFigure.highlightOrgan(organExtents.find((organ) => organ.name === name));
    onHighlightOrgan(scan.organs[name]);
  });
  bodyFigure.renderOrgans(organExtents);
  if (scan.runs_mm.length)
    addDragListener(bodyFigure.element, (event) =>
      goToSlice(findNearestIndex(scan.heights, bodyFigure.getPointerHeight(event))),
    );

  function renderSlice(index) {
    const slice = scan.slices[index];
    const hasPosition = slice.height_mm != null;
    const renderRuler = (heights) => setChildren(rulerContainer, hasPosition && createRuler(slice, heights));
    bodyFigure.renderMarkers({ height: slice.height_mm, low: slice.low_mm, high: slice.high_mm });
    setChildren(
      levelContainer,
      createElement("h3", {}, "This slice"),
      hasPosition ? renderLevelDetails(scan, index) : renderRefusalReason(scan, slice),
    );
    renderRuler([]);
    organList.markOrgansAt(slice.z_mm);
    if (neighbourHeading.hidden === hasPosition) setChildren(neighbourContainer);
    neighbourHeading.hidden = !hasPosition;
    const requestSignal = startRequest();
    setStale(neighbourContainer, true);
    setTimeout(async () => {
      try {
        const records = await fetchJson(`${scan.path}/slices/${index}/neighbours`, { signal: requestSignal });
        const neighbours = records.map((neighbour) => ({
          ...neighbour,
          height_mm: neighbour.position * serverInfo.body_height_mm,
        }));
        renderRuler(neighbours.map((neighbour) => neighbour.height_mm));
        setChildren(neighbourContainer, renderNeighbours(neighbours, hasPosition, windowing, requestSignal));
      } catch (error) {
        if (requestSignal.aborted) return;
        setChildren(neighbourContainer, createElement("p.hint", {}, formatSentence(error.message)));
      }
      setStale(neighbourContainer, false);
    }, DEBOUNCE_MS);
  }

  const element = createElement(
    "aside.card.answer",
    {},
    createElement("div.figure", {}, bodyFigure.element),
    createElement("div.details", {}, levelContainer, rulerContainer, neighbourHeading, neighbourContainer),
    !scan.reason && createElement("div.findings", {}, renderPhase(scan), createAnswerBadges(scan), organList),
  );
  return { element, renderSlice };
}

function renderPhase({ phase, aorta_hu: aortaHu, liver_hu: liverHu }) {
  const formatHu = (name, hu) => hu != null && `${name} ${formatNumber(hu)} HU`;
  return createElement(
    "p.phase",
    {},
    createElement("strong", {}, phase === "unknown" ? "Phase unknown" : formatPhase(phase)),
    createElement("span.hint", {}, joinFields(formatHu("aorta", aortaHu), formatHu("liver", liverHu))),
  );
}

/** Collapses the list unless `hasPosition`, so that the neighbours are not mistaken for a prediction. */
function renderNeighbours(neighbours, hasPosition, windowing, signal) {
  if (!neighbours.length) return hasPosition && createElement("p.hint", {}, "None for this slice.");
  const list = createNeighbourList(neighbours, windowing, signal);
  return hasPosition
    ? list
    : createElement("details", {}, createElement("summary", {}, NO_POSITION_SUMMARY), list);
}

function renderRefusalReason(scan, slice) {
  const cause = scan.reasons[slice.reason].replace(/^Cannot place: /, "");
  const annotateLink = createElement(
    "a",
    { href: buildRouteHash("annotate", { scan: scan.scan }) },
    "annotate it",
  );
  return [
    createElement("h2", {}, "Not placed"),
    createElement("p.explanation", {}, formatSentence(capitalizeText(cause))),
    scan.reason &&
      scan.lastIndex > 0 &&
      createElement("p.explanation", {}, "If you know where it lies, ", annotateLink, "."),
  ];
}

function renderLevelDetails(scan, index) {
  const slice = scan.slices[index];
  const createField = (name, value) => [createElement("dt", {}, name), createElement("dd", {}, value)];
  const interval =
    slice.low_mm == null ? "None: annotated" : `${formatNumber(slice.low_mm)} to ${formatMm(slice.high_mm)}`;
  const fields = [
    createField("Height", formatMm(slice.height_mm)),
    createField("90% interval", interval),
    createField("Position", formatNumber(slice.position, 3)),
  ];
  return [
    createElement(
      "h2",
      { class: scan.levels[index].length > MAX_LARGE_FONT_LENGTH && "long" },
      capitalizeText(scan.levels[index]),
    ),
    createElement("dl", {}, fields),
  ];
}
