// Errors view: an evaluation run's metrics, plots and worst slices, and the errors that corrections show.

import { fetchJson, sendRequest } from "../api.js";
import { BodyFigure } from "../components/body-figure.js";
import {
  createCorrectionCard,
  createOrganCard,
  createPhaseCard,
  createSummaryCard,
  formatContext,
} from "../components/error-tables.js";
import { createHeading, createSelect, createTable, openDialog } from "../components/layout.js";
import { createNeighbourList } from "../components/neighbours.js";
import { Pane } from "../components/pane.js";
import { createScanName } from "../components/scan-label.js";
import { loadScan } from "../components/scan.js";
import { SlicePane } from "../components/slice-pane.js";
import {
  createCommandSnippet,
  createEmptyState,
  createErrorState,
  createLoadingState,
} from "../components/status.js";
import { Windowing } from "../components/windowing.js";
import { createElement, setChildren } from "../dom.js";
import { formatMm, formatTimestamp } from "../format.js";
import { createRequestSequence, setStale } from "../requests.js";
import { buildRouteHash, navigateTo, updateRouteParams } from "../router.js";

const PLOT_TITLES = {
  sweep: "Error over the sweep",
  "along-body": "Error along the body",
  predicted: "Predicted against true",
};
const INTERPOLATED_SLICE_MESSAGE =
  "This slice has no neighbours of its own. The model looks up only some slices of a stack, and places the others by their distance from those.";
const DELETED_NEIGHBOURS_MESSAGE = "The scans that voted for this slice have since been forgotten.";
const NO_LOCATION_MESSAGE = "This run did not record where the scan lies. Run ctloc evaluate again";

const getCaseId = (row) => `${row.scan}-${row.slice_index}`;

/** Includes the `swept` settings, which are the only difference between the runs of a sweep. */
function formatRunName({ run, method, model, settings, swept }) {
  const sweptSettings = swept.map((name) => `${name} = ${settings[name]}`);
  return [`Run ${run}: ${method} of ${model}`, ...sweptSettings].join(", ");
}

export async function renderErrorsView(root, params, signal) {
  const [runs, reviews] = await Promise.all(
    ["runs", "corrections/summary"].map((path) => fetchJson(path, { signal })),
  );
  const correctionCard = reviews.reviewed > 0 && createCorrectionCard(reviews);
  runs.reverse();
  if (!runs.length) {
    const text = "Measure the errors on patients that the model has not seen, and the plots appear here.";
    const emptyState = createEmptyState("No evaluation yet", text, createCommandSnippet("ctloc evaluate"));
    return setChildren(root, createElement("div.plots", {}, correctionCard, emptyState));
  }
  const runPath = `runs/${encodeURIComponent(params.run ?? runs[0].run)}`;
  const run = await fetchJson(runPath, { signal });
  const worstSliceContainer = createElement("div.scrolling", {}, createLoadingState("Loading"));
  const openCaseDialog = (row, context) => {
    const title = `${createScanName(row).textContent}, slice ${row.slice_index + 1}`;
    updateRouteParams({ case: getCaseId(row) });
    const dialog = openDialog(
      root,
      title,
      (dialogSignal) => createCaseDetails(row, context, dialogSignal),
      signal,
    );
    dialog.addEventListener("close", () => updateRouteParams({ case: null }), { signal });
  };
  let context = run.contexts.includes(params.context) ? params.context : run.contexts[0];
  const startRequest = createRequestSequence(signal);
  async function loadWorstSlices(selectedContext, openCaseId) {
    const requestSignal = startRequest();
    context = selectedContext;
    updateRouteParams({ run: run.run, context });
    setStale(worstSliceContainer, true);
    try {
      const options = { params: { context, limit: 50 }, signal: requestSignal };
      const rows = await fetchJson(`${runPath}/worst`, options);
      const openRow = (row) => openCaseDialog(row, selectedContext);
      setChildren(
        worstSliceContainer,
        rows.length ? createWorstSliceTable(rows, openRow) : createEmptyState("None", "No slice was placed."),
      );
      rows.filter((row) => getCaseId(row) === openCaseId).forEach(openRow);
    } catch (error) {
      if (requestSignal.aborted) return;
      setChildren(worstSliceContainer, createErrorState("No list", error));
    }
    setStale(worstSliceContainer, false);
  }
  const runSelect = createSelect(
    "Run",
    runs.map((listedRun) => [listedRun.run, formatRunName(listedRun)]),
    run.run,
    (runId) => navigateTo("errors", { run: runId, context }),
  );
  const contextSelect = createSelect(
    "Context",
    run.contexts.map((name) => [name, formatContext(name)]),
    context,
    loadWorstSlices,
  );
  const fields = [
    formatTimestamp(run.created_at),
    run.folds && `${run.folds} folds by patient`,
    "errors in mm of the standard body",
  ];
  const sidebar = createElement(
    "aside.card.worst",
    {},
    createElement("header", {}, createElement("h2", {}, "Worst slices"), contextSelect),
    worstSliceContainer,
  );
  setChildren(
    root,
    createHeading(formatRunName(run), fields.filter(Boolean).join(" · "), runs.length > 1 && runSelect),
    createElement(
      "div.workspace",
      {},
      createElement(
        "div.plots",
        { tabindex: 0 },
        createSummaryCard(run.summary),
        run.organs.length > 0 && createOrganCard(run.organs),
        run.phases.length > 0 && createPhaseCard(run.phases),
        correctionCard,
        run.plots.map((name) => createPlotCard(runPath, name, signal)),
      ),
      sidebar,
    ),
  );
  await loadWorstSlices(context, params.case);
}

function createPlotCard(runPath, name, signal) {
  const [title, container] = [
    PLOT_TITLES[name] ?? name,
    createElement("div", {}, createLoadingState("Drawing")),
  ];
  const showPlot = (blob) => {
    const src = URL.createObjectURL(blob);
    signal.addEventListener("abort", () => URL.revokeObjectURL(src));
    setChildren(container, createElement("img", { src, alt: title }));
  };
  sendRequest(`${runPath}/plots/${name}`, { signal })
    .then((response) => response.blob())
    .then(showPlot, (error) => setChildren(container, createErrorState("No plot", error)));
  return createElement("section.card.plot", {}, createElement("h2", {}, title), container);
}

function createWorstSliceTable(rows, onOpen) {
  const createOpenButton = (row) =>
    createElement("button.link", { onclick: () => onOpen(row) }, createScanName(row));
  return createTable(
    [
      ["Scan", createOpenButton],
      ["Slice", (row) => row.slice_index + 1, "number"],
      ["Error", (row) => formatMm(row.error_mm), "number"],
    ],
    rows,
  );
}

function createCaseDetails(row, context, signal) {
  const [bodyFigure, windowing, container] = [
    new BodyFigure(),
    new Windowing("Soft tissue", signal),
    createElement("div.panes"),
  ];
  bodyFigure.renderMarkers({ height: row.true_mm, kind: "edge" }, { height: row.predicted_mm });
  const showPlaceholder = (text) => {
    const pane = new Pane("Transverse", "", windowing);
    pane.showMessage("No picture", text);
    setChildren(container, pane.element);
  };
  const showSlice = (scan) => {
    const pane = new SlicePane("Transverse", scan, windowing, signal);
    pane.goToSlice(row.slice_index);
    setChildren(container, pane.element);
  };
  if (!row.scan_id) showPlaceholder(NO_LOCATION_MESSAGE);
  else loadScan(row.scan_id, signal).then(showSlice, (error) => showPlaceholder(error.message));
  const createField = (name, value, className) => [
    createElement("dt", { class: className }, name),
    createElement("dd", {}, formatMm(value)),
  ];
  const fields = createElement(
    "dl",
    {},
    createField("True height", row.true_mm, "key-true"),
    createField("Predicted", row.predicted_mm, "key-predicted"),
  );
  const neighbours = row.neighbours.map((neighbour) => ({
    ...neighbour,
    picture: neighbour.scan_id && !neighbour.name,
  }));
  const openLink =
    row.scan_id &&
    createElement(
      "a.button",
      { href: buildRouteHash("locate", { scan: row.scan_id, slice: row.slice_index }) },
      "Open the scan",
    );
  const errorDetails = createElement(
    "div.level-now",
    {},
    createElement("h3", {}, "Error"),
    createElement("h2", {}, formatMm(row.error_mm)),
    fields,
  );
  const neighbourHeading =
    neighbours.length > 0 &&
    createElement(
      "h3.split",
      {},
      createElement("span", {}, "Neighbours"),
      createElement("span", {}, "Distance"),
    );
  const neighbourContainer = createElement(
    "div.voters",
    {},
    neighbours.length
      ? createNeighbourList(neighbours, windowing, signal)
      : createElement(
          "p.explanation",
          {},
          context === "slice" ? DELETED_NEIGHBOURS_MESSAGE : INTERPOLATED_SLICE_MESSAGE,
        ),
  );
  return createElement(
    "div.case",
    {},
    container,
    bodyFigure.element,
    createElement("div.details", {}, errorDetails, neighbourHeading, neighbourContainer, openLink),
  );
}
