// The Errors view's tables: positions, organs and phases of a run, and the corrections of the archive.

import { createElement, setChildren } from "../dom.js";
import { formatLandmarkName, formatNumber, formatPercent, formatPhase } from "../format.js";
import { serverInfo } from "../server-info.js";
import { createSelect, createTable } from "./layout.js";

const CONTEXT_LABELS = {
  slice: "One slice",
  "5-slices": "Five slices",
  "30-mm": "30 mm",
  "100-mm": "100 mm",
  volume: "Whole volume",
};
const CORRECTION_SUFFIXES = { organ_low: ", bottom", organ_high: ", top" };

export const formatContext = (context) => CONTEXT_LABELS[context] ?? context;
const formatApart = (row) => (row.apart ? " (reported apart)" : "");
const formatErrorMm = (value) => formatNumber(value, 1);
const formatInteger = (value) => value?.toLocaleString("en") ?? "–";
const createNumberColumn = (title, key, formatValue) => [title, (row) => formatValue(row[key]), "number"];

function createTableCard(title, detail, ...content) {
  const header = createElement("header", {}, createElement("h2", {}, title), detail);
  return createElement("section.card", { "aria-label": title }, header, content);
}

export function createSummaryCard(rows) {
  const vertebraColumns = [
    createNumberColumn("At vertebrae", "vertebra_mean_mm", formatErrorMm),
    createNumberColumn("Over 14 mm there", "vertebra_over_14_mm", formatPercent),
  ];
  const columns = [
    ["Context", (row) => formatContext(row.context) + formatApart(row)],
    ...(rows.some((row) => row.vertebrae) ? vertebraColumns : []),
    createNumberColumn("Mean", "mean_mm", formatErrorMm),
    createNumberColumn("Median", "median_mm", formatErrorMm),
    createNumberColumn("95th percentile", "p95_mm", formatErrorMm),
    createNumberColumn("Over 50 mm", "over_50_mm", formatPercent),
    createNumberColumn("In interval", "coverage", formatPercent),
    createNumberColumn("Refused", "refused", formatPercent),
    createNumberColumn("Slices", "slices", formatInteger),
  ];
  return createTableCard("Positions", null, createTable(columns, rows));
}

/** Shows one context at a time, at first the longest. */
export function createOrganCard(rows) {
  const columns = [
    ["Organ", (row) => formatLandmarkName(row.organ) + formatApart(row)],
    createNumberColumn("Ends", "ends", formatInteger),
    createNumberColumn("Mean, mm", "mean_mm", formatErrorMm),
    createNumberColumn("In interval", "coverage", formatPercent),
    createNumberColumn("Whole, called whole", "whole_called_whole", formatPercent),
    createNumberColumn("Cut, called whole", "partial_called_whole", formatPercent),
    createNumberColumn("Unsure", "unsure", formatPercent),
    createNumberColumn("Missed", "missed", formatPercent),
  ];
  const [contexts, container] = [[...new Set(rows.map((row) => row.context))], createElement("div")];
  const showContext = (context) =>
    setChildren(
      container,
      createTable(
        columns,
        rows.filter((row) => row.context === context),
      ),
    );
  const options = contexts.map((context) => [context, formatContext(context)]);
  showContext(contexts.at(-1));
  return createTableCard(
    "Organs",
    createSelect("Organs within", options, contexts.at(-1), showContext),
    container,
  );
}

/** `rows` are those of the view `phase_confusion`. */
export function createPhaseCard(rows) {
  const countVolumes = (truth, answer) =>
    rows.reduce(
      (sum, row) => sum + (row.true_phase === truth && row.predicted_phase === answer ? row.volumes : 0),
      0,
    );
  const renderCount = (truth, answer) =>
    createElement(truth === answer ? "strong" : "span", {}, countVolumes(truth, answer) || "–");
  const columns = [
    ["Labelled", formatPhase],
    ...serverInfo.phases.map((answer) => [
      formatPhase(answer),
      (truth) => renderCount(truth, answer),
      "number",
    ]),
  ];
  const truths = serverInfo.phases.filter((phase) => rows.some((row) => row.true_phase === phase));
  const hint = createElement("span.hint", {}, "Scans by their label and, across, by ctloc's answer");
  return createTableCard("Phases", hint, createTable(columns, truths));
}

export function createCorrectionCard({ reviewed, accepted, corrections }) {
  const formatName = ({ kind, name }) =>
    kind === "phase"
      ? `Phase: ${formatPhase(name).toLowerCase()}`
      : formatLandmarkName(name) + (CORRECTION_SUFFIXES[kind] ?? "");
  const columns = [
    ["Corrected", formatName],
    ["Model", (row) => row.model],
    createNumberColumn("Scans", "corrections", formatInteger),
    createNumberColumn("Mean error, mm", "mean_error_mm", formatErrorMm),
    createNumberColumn("Bias, mm", "bias_mm", formatErrorMm),
    createNumberColumn("Worst, mm", "max_error_mm", formatErrorMm),
  ];
  const getHeight = ({ kind, name }) => (kind === "landmark" ? serverInfo.landmarks[name] : -1);
  const sortedRows = corrections.toSorted((a, b) => getHeight(b) - getHeight(a));
  const text = `${accepted} of ${reviewed} reviewed scans were accepted. They are no random sample.`;
  const table =
    corrections.length > 0 && createElement("div.long-table", {}, createTable(columns, sortedRows));
  return createTableCard("Corrections", createElement("span.hint", {}, text), table);
}
