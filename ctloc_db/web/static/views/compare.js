// Compare view: two scans side by side, with scrolling synchronized by their alignment.

import { fetchJson } from "../api.js";
import { BodyFigure } from "../components/body-figure.js";
import { addStepKeyListener } from "../components/keyboard.js";
import { createHeading, createNavigationButton, createToggleGroup } from "../components/layout.js";
import { createPriorList, createPriorMenu } from "../components/priors.js";
import { formatScanLabel, formatScanLocation, formatScanTitle } from "../components/scan-label.js";
import { createScanPicker } from "../components/scan-picker.js";
import { createVolumeMenu, renderScanWarnings } from "../components/scan-warnings.js";
import { clampValue, findNearestIndex, getInitialSliceIndex, loadScan } from "../components/scan.js";
import { SlicePane } from "../components/slice-pane.js";
import { createLoadingState, createNotice } from "../components/status.js";
import { Windowing } from "../components/windowing.js";
import { createElement, setChildren } from "../dom.js";
import { capitalizeText, formatMm, formatSentence } from "../format.js";
import { getCurrentRoute, navigateTo, replaceScanParam, updateRouteParams } from "../router.js";

const SIDES = ["a", "b"];
const FOLLOW_OPTIONS = [
  [null, "Best match"],
  ["bone", "Bone"],
  ["organs", "Organs"],
];

const replaceScan = (side, scanId) =>
  navigateTo("compare", replaceScanParam(getCurrentRoute().params, side, scanId));

export async function renderCompareView(root, params, signal) {
  const scansPromise = Promise.all(SIDES.map((side) => params[side] && loadScan(params[side], signal)));
  if (!params.a || !params.b) return renderScanSelection(root, await scansPromise, signal);
  setChildren(root, createLoadingState("Aligning the scans"));
  const [scans, alignment] = await Promise.all([
    scansPromise,
    fetchJson("align", { params: { a: params.a, b: params.b, follow: params.follow }, signal }),
  ]);
  const sliceMappings = buildSliceMappings(alignment, ...scans);
  const windowing = new Windowing("Soft tissue", signal);
  const panes = scans.map(
    (scan, sideIndex) => new SlicePane(`Scan ${"AB"[sideIndex]}`, scan, windowing, signal),
  );
  const levelLabels = scans.map(() => createElement("span.level-label"));
  const bodyFigure = new BodyFigure(false);
  const unmatchedTitle =
    alignment.reason && alignment.reason !== "not-covered" ? "Not aligned" : "Not covered";
  const requestedSlices = SIDES.map((side) => params[`slice_${side}`]);
  const sliceIndices = scans.map((scan, sideIndex) =>
    getInitialSliceIndex(scan, { slice: requestedSlices[sideIndex] }),
  );
  const overlapIndices = sliceMappings.map((mapping) =>
    mapping.flatMap((matchedIndex, index) => (matchedIndex == null ? [] : [index])),
  );
  const goToOverlap = () => {
    const indices = overlapIndices[activeSideIndex];
    goToSlice(activeSideIndex, indices[findNearestIndex(indices, sliceIndices[activeSideIndex])]);
  };
  const overlapButton = createElement("button", { onclick: goToOverlap }, "Go to the nearest common level");
  let activeSideIndex = 0;

  function goToSlice(sideIndex, requestedIndex) {
    const [index, otherSideIndex] = [
      clampValue(requestedIndex, 0, scans[sideIndex].lastIndex),
      1 - sideIndex,
    ];
    const matchedIndex = sliceMappings[sideIndex][index];
    [activeSideIndex, sliceIndices[sideIndex], sliceIndices[otherSideIndex]] = [
      sideIndex,
      index,
      matchedIndex ?? sliceIndices[otherSideIndex],
    ];
    panes[sideIndex].goToSlice(index);
    levelLabels[sideIndex].textContent = capitalizeText(scans[sideIndex].levels[index] ?? "Not placed");
    levelLabels[otherSideIndex].textContent =
      matchedIndex == null ? "" : capitalizeText(scans[otherSideIndex].levels[matchedIndex] ?? "Not placed");
    if (matchedIndex != null) panes[otherSideIndex].goToSlice(matchedIndex);
    else
      panes[otherSideIndex].clearSlice(
        unmatchedTitle,
        `${alignment.message ?? "This scan does not reach that level"}. Scroll here to see this scan alone`,
      );
    overlapButton.hidden = matchedIndex != null || !overlapIndices[sideIndex].length;
    bodyFigure.renderMarkers({ height: scans[sideIndex].heights[index] });
    updateRouteParams({ lead: SIDES[sideIndex], slice_a: sliceIndices[0], slice_b: sliceIndices[1] });
  }

  panes.forEach((pane, sideIndex) =>
    pane.bindScrollInput((stepCount) => goToSlice(sideIndex, sliceIndices[sideIndex] + stepCount)),
  );
  addStepKeyListener(
    (stepCount) => goToSlice(activeSideIndex, sliceIndices[activeSideIndex] + stepCount),
    signal,
  );
  bodyFigure.renderCoverage(scans[0].runs_mm, scans[1].runs_mm);

  const createColumn = (side, sideIndex) =>
    createElement(
      "section.side-by-side",
      {},
      createSideHeading(side, scans[sideIndex], levelLabels[sideIndex]),
      panes[sideIndex].element,
      createSideActions(
        side,
        scans[sideIndex],
        sideIndex > 0 && createPriorMenu(scans[0], params.b, (prior) => replaceScan(side, prior), signal),
      ),
    );
  const followToggle = createToggleGroup("Follow", FOLLOW_OPTIONS, params.follow ?? null, (selectedValue) =>
    navigateTo("compare", { ...getCurrentRoute().params, follow: selectedValue }),
  );
  const hint = createElement("span.hint", {}, "Wheel or ↑ ↓ scrolls both · 1–4 for windows");
  const [leftColumn, rightColumn] = SIDES.map(createColumn);
  setChildren(
    root,
    createHeading(
      ...formatAlignmentSummary(alignment),
      followToggle,
      createNavigationButton("Swap", () => ["compare", swapSideParams(getCurrentRoute().params)]),
    ),
    alignment.notes.length > 0 && createNotice("warning", alignment.notes.map(formatSentence).join(" ")),
    scans.map((scan, sideIndex) => renderScanWarnings(scan, `${"AB"[sideIndex]}: `)),
    createElement("div.pair", {}, leftColumn, bodyFigure.element, rightColumn),
    createElement("div.toolbar", {}, windowing.control, overlapButton, hint),
  );
  const requestedSideIndex = SIDES.includes(params.lead)
    ? SIDES.indexOf(params.lead)
    : requestedSlices.findIndex(Boolean);
  if (requestedSideIndex >= 0) return goToSlice(requestedSideIndex, sliceIndices[requestedSideIndex]);
  goToSlice(0, overlapIndices[0][overlapIndices[0].length >> 1] ?? sliceIndices[0]);
}

function swapSideParams(params) {
  const { a, b, slice_a: sliceA, slice_b: sliceB, lead } = params;
  return { ...params, a: b, b: a, slice_a: sliceB, slice_b: sliceA, lead: lead === "a" ? "b" : "a" };
}

function renderScanSelection(root, scans, signal) {
  const createColumn = (side, sideIndex) => {
    const [scan, otherScan] = [scans[sideIndex], scans[1 - sideIndex]];
    const onSelect = (scanId) => replaceScan(side, scanId);
    const bodyFigure = scan && new BodyFigure();
    bodyFigure?.renderCoverage(...(sideIndex ? [[], scan.runs_mm] : [scan.runs_mm]));
    const priorList = !scan && otherScan && createPriorList(otherScan, onSelect, signal);
    const content = scan
      ? [
          renderScanWarnings(scan),
          createElement("div.card.chosen", {}, bodyFigure.element),
          createSideActions(side, scan),
        ]
      : createScanPicker(`compare/${side}`, onSelect, signal, priorList);
    return createElement(
      "section.side-by-side",
      { "aria-label": `Scan ${side.toUpperCase()}` },
      createSideHeading(side, scan),
      content,
    );
  };
  setChildren(
    root,
    createHeading(
      "Compare two scans",
      "They scroll together, level by level. Only the slices on show are loaded.",
    ),
    createElement("div.pair.scan-selection", {}, SIDES.map(createColumn)),
  );
}

function createSideHeading(side, scan, levelLabel) {
  const summary = scan?.reason ? "Not placed" : capitalizeText(scan?.summary ?? "");
  const text = scan
    ? [
        createElement("strong", {}, formatScanTitle(scan)),
        createElement("span", {}, `${summary} · ${formatScanLocation(scan)}`),
      ]
    : createElement("strong", {}, "Choose a scan");
  const titles = createElement("div.titles", { title: scan && formatScanLabel(scan) }, text);
  return createElement(
    "header",
    {},
    createElement(`span.letter.${side}`, {}, side.toUpperCase()),
    titles,
    levelLabel,
  );
}

function createSideActions(side, scan, extraActions) {
  const changeButton = createElement("button", { onclick: () => replaceScan(side, null) }, "Change");
  return createElement(
    "div.actions",
    {},
    changeButton,
    createVolumeMenu(scan, (scanId) => replaceScan(side, scanId)),
    extraActions,
  );
}

function formatAlignmentSummary({
  status,
  reason,
  message,
  method,
  follows,
  uncertainty_mm: uncertaintyMm,
  offset_mm: offsetMm,
}) {
  if (status !== "aligned")
    return [reason === "not-covered" ? "Not covered" : "Not aligned", formatSentence(message)];
  const fields = [
    `Expected for 90% of ${{ bone: "vertebrae", organs: "organ ends" }[follows] ?? "vertebrae and organ ends"}`,
    `method: ${method.replaceAll("-", " ")}`,
    `offset in z ${formatMm(offsetMm, 1)}`,
  ];
  return [`Aligned to within about ${formatMm(uncertaintyMm)}`, fields.join(" · ")];
}

/** Returns the slice index mappings [A to B, B to A]. An item is null if the other scan has no match. */
function buildSliceMappings({ slices }, scanA, scanB) {
  const matchedZ = slices.map((slice) => slice.matched_z_mm);
  const spacingA = slices.length > 1 ? (slices.at(-1).z_mm - slices[0].z_mm) / (slices.length - 1) : 0;
  const toleranceMm = Math.min(spacingA / 2 + 0.1, scanA.longest_step_mm / 2);
  const mappingFromB = scanB.z.map((z, index) => {
    const nearestIndex = findNearestIndex(matchedZ, z);
    return nearestIndex >= 0 &&
      (Math.abs(matchedZ[nearestIndex] - z) <= toleranceMm || slices[nearestIndex].matched_slice === index)
      ? nearestIndex
      : null;
  });
  return [slices.map((slice) => slice.matched_slice), mappingFromB];
}
