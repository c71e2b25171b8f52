// Locate view: displays one scan with the predicted position of each slice.

import { addStepKeyListener } from "../components/keyboard.js";
import { createHeading, createNavigationButton } from "../components/layout.js";
import { createResultCard } from "../components/result-card.js";
import { createScanPicker } from "../components/scan-picker.js";
import { createVolumeMenu, renderScanWarnings } from "../components/scan-warnings.js";
import {
  clampValue,
  findNearestIndex,
  formatScanDetails,
  getInitialSliceIndex,
  getLevelParams,
  loadScan,
} from "../components/scan.js";
import { SectionPane } from "../components/section-pane.js";
import { SlicePane } from "../components/slice-pane.js";
import { Windowing } from "../components/windowing.js";
import { addDragListener, createElement, setChildren } from "../dom.js";
import { capitalizeText } from "../format.js";
import { buildRouteHash, getCurrentRoute, navigateTo, updateRouteParams } from "../router.js";

const PREFETCH_SLICE_COUNT = 6;

export async function renderLocateView(root, params, signal) {
  if (!params.scan) return renderStartPage(root, signal);
  const scan = await loadScan(params.scan, signal);
  const windowing = new Windowing("Soft tissue", signal);
  const axialPane = new SlicePane("Transverse", scan, windowing, signal, PREFETCH_SLICE_COUNT);
  const coronalPane = scan.lastIndex > 0 && new SectionPane("coronal", scan, windowing, signal);
  const resultCard = createResultCard(scan, windowing, signal, goToSlice, highlightOrgan);
  const organBand = createElement("div.organ-band", { hidden: true });
  const levelLine = createElement("div.level-line");
  const slider = createElement("input", {
    type: "range",
    max: scan.lastIndex,
    "aria-label": "Slice",
    hidden: !scan.lastIndex,
  });
  let sliceIndex = -1;

  function goToSlice(requestedIndex) {
    if (clampValue(requestedIndex, 0, scan.lastIndex) === sliceIndex) return;
    slider.value = sliceIndex = clampValue(requestedIndex, 0, scan.lastIndex);
    axialPane.goToSlice(sliceIndex);
    resultCard.renderSlice(sliceIndex);
    if (coronalPane) coronalPane.positionLine(levelLine, scan.z[sliceIndex]);
    updateRouteParams({ slice: sliceIndex });
  }

  function highlightOrgan(organ) {
    organBand.hidden = !organ;
    if (!(organ && coronalPane)) return;
    coronalPane.positionLine(organBand, organ.high_z_mm);
    organBand.style.bottom = `${100 * (1 - coronalPane.getRelativeY(organ.low_z_mm))}%`;
  }

  axialPane.bindScrollInput((stepCount) => goToSlice(sliceIndex + stepCount));
  slider.oninput = () => goToSlice(slider.valueAsNumber);
  if (coronalPane) {
    coronalPane.frame.append(organBand, levelLine);
    addDragListener(coronalPane.frame, (event) =>
      goToSlice(findNearestIndex(scan.z, coronalPane.getPointerZ(event))),
    );
  }
  addStepKeyListener((stepCount) => goToSlice(sliceIndex + stepCount), signal);

  const toolbar = createElement(
    "div.toolbar",
    {},
    windowing.control,
    slider,
    createElement("span.hint", {}, scan.lastIndex > 0 && "Wheel or ↑ ↓ to scroll · ", "1–4 for windows"),
  );
  const paneContainer = createElement("div.panes", {}, axialPane.element, coronalPane && coronalPane.element);
  setChildren(
    root,
    createHeading(
      scan.reason ? "This scan cannot be placed" : capitalizeText(scan.summary),
      formatScanDetails(scan),
      createActions(scan, () => sliceIndex),
    ),
    renderScanWarnings(scan),
    createElement(
      "div.workspace",
      {},
      createElement("div.image-area", {}, paneContainer, toolbar),
      resultCard.element,
    ),
  );
  goToSlice(getInitialSliceIndex(scan, params));
}

function renderStartPage(root, signal) {
  const exampleLink = createElement(
    "a.button",
    { href: buildRouteHash("locate", { scan: "example" }) },
    "Try an example",
  );
  const detail = "ctloc places every slice of a CT scan on a standard body, and shows how sure it is.";
  const openScan = (scanId) => navigateTo("locate", { scan: scanId });
  const scanPicker = createScanPicker("locate/scan", openScan, signal);
  setChildren(
    root,
    createElement("div.start-page", {}, createHeading("Where in the body?", detail, exampleLink), scanPicker),
  );
}

/** Creates the heading's actions. Navigation carries over the level of slice `getSliceIndex()`. */
function createActions(scan, getSliceIndex) {
  const addWindowParam = (params) => ({ ...params, window: getCurrentRoute().params.window });
  return [
    createVolumeMenu(scan, (scanId) =>
      navigateTo("locate", addWindowParam({ scan: scanId, ...getLevelParams(scan, getSliceIndex()) })),
    ),
    createNavigationButton("Compare with…", () => [
      "compare",
      addWindowParam({ a: scan.scan, slice_a: getSliceIndex() }),
    ]),
    scan.lastIndex > 0 &&
      createNavigationButton("Annotate this", () => [
        "annotate",
        { scan: scan.scan, slice: getSliceIndex() },
      ]),
    createElement("a.button.primary", { href: buildRouteHash("locate") }, "Open another"),
  ];
}
