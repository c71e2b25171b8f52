// List and menu for selecting one of a scan's priors for comparison.

import { fetchJson } from "../api.js";
import { createElement, setChildren } from "../dom.js";
import { formatMm, formatSentence } from "../format.js";
import { createSelect } from "./layout.js";
import { formatScanLabel } from "./scan-label.js";
import { createScanItem } from "./scan-picker.js";

/**
 * Creates a container that receives `renderContent(priors)` if `scan` has priors. HTTP 404 is ignored,
 * because a scan without a patient id has no priors. So is the refusal that `scan` already shows.
 */
function createPriorContainer(scan, signal, renderContent) {
  const container = createElement("div.priors");
  const showError = (error) =>
    error.status === 404 ||
    error.reason === scan.reason ||
    setChildren(
      container,
      createElement("p.hint", {}, `No priors can be listed. ${formatSentence(error.message)}`),
    );
  fetchJson("priors", { params: { scan: scan.scan, undated: true }, signal }).then(
    (priors) => priors.length && setChildren(container, renderContent(priors)),
    showError,
  );
  return container;
}

export function createPriorList(scan, onSelect, signal) {
  const formatOverlap = (prior) =>
    `${formatMm(prior.overlap_mm)} in common${prior.earlier ? "" : " · perhaps not earlier"}`;
  const createItem = (prior) => createScanItem(prior, formatOverlap(prior), () => onSelect(prior.volume));
  return createPriorContainer(scan, signal, (priors) => [
    createElement("h3", {}, "Priors of this patient"),
    createElement("ul", { "aria-label": "Priors" }, priors.map(createItem)),
  ]);
}

export function createPriorMenu(scan, selectedValue, onSelect, signal) {
  const toOption = (prior) => [`${prior.volume}`, formatScanLabel(prior)];
  return createPriorContainer(scan, signal, (priors) =>
    createSelect(
      "Priors of A",
      [["", `Priors of A (${priors.length})`], ...priors.map(toOption)],
      selectedValue,
      (volume) => volume && onSelect(volume),
    ),
  );
}
