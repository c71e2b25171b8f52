// Scan picker: selects a new upload, a previous upload or a stored volume.

import { fetchJson, sendRequest } from "../api.js";
import { createElement, setChildren } from "../dom.js";
import { capitalizeText, formatCount, formatSentence } from "../format.js";
import { createRequestSequence, setStale } from "../requests.js";
import { attachDropZone } from "./drop-zone.js";
import { createToggleGroup } from "./layout.js";
import { formatScanLabel, formatScanLocation, formatScanTitle } from "./scan-label.js";
import { formatScanSummary } from "./scan-warnings.js";
import { listUploads } from "./scan.js";

const PAGE_SIZE = 50;
const FILTER_OPTIONS = [
  [null, "All"],
  ["unplaced", "Not placed"],
  ["atlas", "Atlas"],
];

const createErrorHint = (error) => createElement("p.hint", {}, formatSentence(error.message));

/** `zoneName` identifies the drop zone. `leadingContent` is rendered above the scan lists. */
export function createScanPicker(zoneName, onScan, signal, leadingContent) {
  const scanLists = createElement(
    "div.known",
    {},
    leadingContent,
    createUploadList(onScan, signal),
    createStoredScanList(onScan, signal),
  );
  return createElement("div.picker", {}, attachDropZone(zoneName, signal), scanLists);
}

export function createScanItem(scan, detail, onclick) {
  const text = [
    createElement("strong", {}, formatScanTitle(scan)),
    createElement("span", {}, capitalizeText(detail)),
    createElement("span", {}, formatScanLocation(scan)),
  ];
  return createElement(
    "li",
    {},
    createElement("button.entry", { title: scan.location ?? formatScanLabel(scan), onclick }, text),
  );
}

/** The files of an upload are stored together, so Delete removes all of its scans. */
function createUploadList(onScan, signal) {
  const container = createElement("div.uploads");
  const startRequest = createRequestSequence(signal);
  const renderUpload = ({ upload, scans }) => {
    const onclick = () =>
      sendRequest(`uploads/${upload}`, { method: "DELETE" }).then(refreshUploads, refreshUploads);
    const text = scans.length > 1 ? `Delete all ${formatCount(scans.length, "volume")}` : "Delete";
    const deleteButton = createElement(
      "button.borderless",
      { onclick, title: `Delete the upload ${scans[0].source}` },
      text,
    );
    return [
      createElement(
        "header",
        {},
        createElement("h3.name", {}, "Upload ", createElement("span", {}, scans[0].source)),
        deleteButton,
      ),
      createElement(
        "ul",
        {},
        scans.map((scan) => createScanItem(scan, formatScanSummary(scan), () => onScan(scan.scan))),
      ),
    ];
  };
  const refreshUploads = () =>
    listUploads(startRequest()).then(
      (uploads) => setChildren(container, uploads.map(renderUpload)),
      (error) => error.name === "AbortError" || setChildren(container, createErrorHint(error)),
    );
  refreshUploads();
  return container;
}

function createStoredScanList(onScan, signal) {
  const list = createElement("div.scrolling");
  const searchInput = createElement("input", {
    type: "search",
    maxlength: 200,
    placeholder: "Search",
    "aria-label": "Search the stored scans",
    oninput: () => searchScans(),
  });
  let scanFilter = null;
  const startRequest = createRequestSequence(signal);
  const filterToggle = createToggleGroup("Stored scans", FILTER_OPTIONS, scanFilter, (selectedValue) => {
    scanFilter = selectedValue;
    searchScans();
  });
  const container = createElement(
    "div.stored",
    { hidden: true },
    createElement("header", {}, createElement("h3", {}, "Stored"), searchInput, filterToggle),
    list,
  );

  async function searchScans(loadedScans = []) {
    const requestSignal = startRequest();
    setStale(list, true);
    try {
      const params = {
        only: scanFilter,
        text: searchInput.value,
        before: loadedScans.at(-1)?.volume,
        limit: PAGE_SIZE + 1,
      };
      const page = await fetchJson("scans", { params, signal: requestSignal });
      const scans = [...loadedScans, ...page.slice(0, PAGE_SIZE)];
      const moreButton =
        page.length > PAGE_SIZE &&
        createElement("button.load-more", { onclick: () => searchScans(scans) }, "Show more");
      const rows = scans.map((scan) =>
        createScanItem(scan, formatScanSummary(scan), () => onScan(`${scan.volume}`)),
      );
      setChildren(
        list,
        scans.length
          ? createElement("ul", { "aria-label": "Stored" }, rows)
          : createElement("p.hint", {}, "None."),
        moreButton,
      );
      container.hidden &&= !scans.length;
    } catch (error) {
      if (requestSignal.aborted) return;
      setChildren(list, createErrorHint(error));
      container.hidden = false;
    }
    setStale(list, false);
  }

  searchScans();
  return container;
}
