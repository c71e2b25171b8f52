// Annotate view: sets landmarks, organ ends and the phase, as a correction or as labels for the atlas.

import { fetchJson } from "../api.js";
import { addStepKeyListener } from "../components/keyboard.js";
import { LabelModel } from "../components/label-model.js";
import { createLandmarkList, createLandmarkMenu } from "../components/landmark-list.js";
import { createHeading, createToggleGroup, openDialog } from "../components/layout.js";
import { LinePane } from "../components/line-pane.js";
import { createOrganEditor, createPhaseMenu } from "../components/organ-editor.js";
import { createSaveBar } from "../components/save-bar.js";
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
import { SlicePane } from "../components/slice-pane.js";
import { createEmptyState, createNotice } from "../components/status.js";
import { Windowing } from "../components/windowing.js";
import { createElement, setChildren } from "../dom.js";
import { formatSentence } from "../format.js";
import { buildRouteHash, getCurrentRoute, navigateTo, updateRouteParams } from "../router.js";

const SLAB_OPTIONS = [
  [0, "Thin"],
  [40, "40 mm slab"],
];
const ZOOM_OPTIONS = [1, 2, 4].map((factor) => [factor, factor > 1 ? `${factor}×` : "Fit"]);
const TAB_OPTIONS = [
  ["landmarks", "Landmarks"],
  ["organs", "Organs"],
];

export async function renderAnnotateView(root, params, signal) {
  if (!params.scan) return renderStartPage(root, signal);
  const scan = await loadScan(params.scan, signal);
  const openAnotherLink = createElement("a.button", { href: buildRouteHash("annotate") }, "Open another");
  if (!scan.lastIndex)
    return setChildren(
      root,
      createEmptyState("This is a single slice", "Landmarks are marked on a series.", openAnotherLink),
    );
  const labelModel = new LabelModel(scan, signal);
  const windowing = new Windowing("Bone", signal);
  const getCurrentZ = () => scan.z[sliceIndex];
  const editorsByTab = {
    landmarks: createElement(
      "div.editor",
      {},
      createLandmarkList(labelModel),
      createLandmarkMenu(labelModel, getCurrentZ),
    ),
    organs: createElement("div.editor", { hidden: true }, createOrganEditor(labelModel, getCurrentZ)),
  };
  const focusSelectedRow = () =>
    editorsByTab[labelModel.tab].querySelector(".selected:not([hidden]) input")?.focus();
  const sectionPanes = ["coronal", "sagittal"].map((plane) =>
    new LinePane(plane, scan, windowing, signal, labelModel).enableDragging(focusSelectedRow),
  );
  const axialPane = new SlicePane("Transverse", scan, windowing, signal);
  const levelTicks = sectionPanes.map((pane) => pane.frame.appendChild(createElement("div.level-tick")));
  let sliceIndex, previousSelectedZ;

  function goToSlice(requestedIndex) {
    if (clampValue(requestedIndex, 0, scan.lastIndex) === sliceIndex) return;
    sliceIndex = clampValue(requestedIndex, 0, scan.lastIndex);
    axialPane.goToSlice(sliceIndex);
    sectionPanes.forEach((pane, i) => {
      pane.positionLine(levelTicks[i], scan.z[sliceIndex]);
      pane.scrollToZ(scan.z[sliceIndex]);
    });
    updateRouteParams({ slice: sliceIndex });
  }

  function selectTab(tab) {
    for (const [name, editor] of Object.entries(editorsByTab)) editor.hidden = name !== tab;
    windowing.control.selectOption(tab === "organs" ? "Soft tissue" : "Bone");
    const [firstOrganKey] = labelModel.organsByKey.keys();
    labelModel.updateState({ tab, selectedKey: tab === "organs" ? firstOrganKey : null });
  }

  labelModel.addEventListener("change", () => {
    const z = labelModel.lines.find((line) => line.selected)?.z;
    if (z != null && z !== previousSelectedZ) goToSlice(findNearestIndex(scan.z, z));
    previousSelectedZ = z;
  });
  axialPane.bindScrollInput((stepCount) => goToSlice(sliceIndex + stepCount));
  addStepKeyListener((stepCount) => goToSlice(sliceIndex + stepCount), signal);
  // Each pane centers on the other pane's plane position, which locates the spine.
  const setZoom = (factor) =>
    sectionPanes.forEach((pane, i) =>
      pane.setZoom(factor, scan.z[sliceIndex], sectionPanes[1 - i].planePosition),
    );
  const toolbar = createElement(
    "div.toolbar",
    {},
    windowing.control,
    createToggleGroup("Thickness", SLAB_OPTIONS, 0, (slabMm) =>
      sectionPanes.forEach((pane) => pane.updateSection({ slab_mm: slabMm })),
    ),
    createToggleGroup("Zoom", ZOOM_OPTIONS, 1, setZoom),
    createElement("span.hint", {}, "Wheel moves the plane · ↑ ↓ move · Space confirms"),
  );
  const paneContainer = createElement(
    "div.panes.equal-width",
    {},
    sectionPanes.map((pane) => pane.element),
  );
  const card = createElement(
    "aside.card.marking",
    {},
    axialPane.element,
    createToggleGroup("Labels", TAB_OPTIONS, labelModel.tab, selectTab),
    Object.values(editorsByTab),
  );
  const volumeMenu = createVolumeMenu(scan, (scanId) =>
    navigateTo("annotate", {
      scan: scanId,
      ...getLevelParams(scan, sliceIndex),
      window: getCurrentRoute().params.window,
    }),
  );
  await labelModel.loadLabels();
  signal.throwIfAborted();
  const [saveBar, noticeContainer] = createSaveBar(labelModel);
  const removeButton = createElement(
    "button",
    { onclick: () => openRemovalDialog(root, scan, labelModel, signal) },
    "Take out of the atlas",
  );
  const updateRemoveButton = () => (removeButton.hidden = labelModel.storedRole !== "atlas");
  labelModel.addEventListener("change", updateRemoveButton);
  updateRemoveButton();
  card.append(createPhaseMenu(labelModel, scan), noticeContainer);
  setChildren(
    root,
    createHeading(
      "Drag or tick what you are sure of",
      formatScanDetails(scan),
      volumeMenu,
      removeButton,
      openAnotherLink,
    ),
    renderScanWarnings(scan),
    createElement("div.workspace", {}, createElement("div.image-area", {}, paneContainer, toolbar), card),
    saveBar,
  );
  goToSlice(getInitialSliceIndex(scan, params));
}

function openRemovalDialog(root, scan, labelModel, signal) {
  const noticeContainer = createElement("div");
  async function removeFromAtlas() {
    try {
      const { volume } = await fetchJson(`${scan.path}/labels`, { method: "DELETE" });
      labelModel.discardEdits();
      if (!signal.aborted) navigateTo("annotate", { scan: volume });
    } catch (error) {
      setChildren(noticeContainer, createNotice("error", formatSentence(error.message)));
    }
  }
  const text =
    "Its labels are deleted, and it no longer votes. An indexed scan returns to the archive with predicted positions. A scan that was only uploaded is deleted.";
  const content = [
    createElement("p.explanation", {}, text),
    noticeContainer,
    createElement("button.primary", { onclick: removeFromAtlas }, "Delete the labels"),
  ];
  openDialog(
    root,
    "Take this scan out of the atlas?",
    () => createElement("div.confirmation", {}, content),
    signal,
  );
}

function renderStartPage(root, signal) {
  const detail = "Set landmarks, organs or the phase: to correct one scan, or to teach the atlas.";
  setChildren(
    root,
    createElement(
      "div.start-page",
      {},
      createHeading("Annotate a scan", detail),
      createScanPicker("annotate/scan", (scanId) => navigateTo("annotate", { scan: scanId }), signal),
    ),
  );
}
