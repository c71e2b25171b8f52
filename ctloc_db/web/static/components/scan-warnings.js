// Supplementary information for an open scan: notes, skipped files, and the other volumes of its upload.

import { createElement } from "../dom.js";
import { capitalizeText, formatCount, formatSentence } from "../format.js";
import { createSelect } from "./layout.js";
import { formatScanLabel } from "./scan-label.js";
import { createNotice } from "./status.js";

const MAX_VISIBLE_ITEMS = 3;
const TEXTS_BY_CODE = {
  "rival-count": "could be counted one vertebra off",
  "spacing-corrected": "the header's spacing is wrong",
  "rotation-corrected": "the header's rotation is wrong",
  "wide-interval": "wide interval",
  "organ-at-edge": "an organ ends at the scan's edge",
  "not-located": "not placed",
  "out-of-order": "slices out of order",
  gap: "slices are missing",
  padding: "empty slices",
};

/** Formats a warning's code, or a reason of `ctloc review`. */
export const formatReasonCode = (code) => TEXTS_BY_CODE[code] ?? code.replaceAll("-", " ");

/** Creates a badge for the correction of a scan or a match, and one for each of its warnings. */
export const createAnswerBadges = ({ corrected, warnings }) => [
  corrected && createElement("span.badge.corrected", {}, "Corrected"),
  warnings.map((code) => createElement("span.badge.partial", {}, capitalizeText(formatReasonCode(code)))),
];

/** `prefix` identifies the scan in the Compare view, such as "A: ". */
export function renderScanWarnings({ notes, files, upload }, prefix = "") {
  const damagedFileList =
    files.length > 0 && createSkippedFileList([{ files, message: "The file is damaged or truncated" }]);
  return [
    (notes.length > 0 || damagedFileList) &&
      createNotice("warning", prefix, notes.map(formatSentence).join(" "), damagedFileList),
    upload?.skipped.length > 0 &&
      createNotice(
        "info",
        createElement("strong", {}, `${prefix}Skipped`),
        createSkippedFileList(upload.skipped),
      ),
  ];
}

/** Returns null unless `upload` contains more than one volume. */
export function createVolumeMenu({ scan, upload }, onSelect) {
  if (!(upload?.scans.length > 1)) return null;
  const toOption = (uploadedScan) => [
    uploadedScan.scan,
    `Volume ${uploadedScan.part}: ${formatScanLabel({ ...uploadedScan, part: null })} · ${formatScanSummary(uploadedScan)}`,
  ];
  return createSelect("Volume", upload.scans.map(toOption), scan, onSelect);
}

export const formatScanSummary = (scan) =>
  `${scan.status === "refused" ? "not placed" : scan.summary} · ${formatCount(scan.slice_count, "slice")}`;

/** Lists all `skipped` entries, and collapses those after the first `MAX_VISIBLE_ITEMS`. */
export function createSkippedFileList(skipped) {
  const createCollapsedList = (summary, items) =>
    createElement("details", {}, createElement("summary", {}, summary), createElement("ul", {}, items));
  const createItem = ({ message, files }) => {
    const countSuffix = files.length > 1 ? ` and ${files.length - 1} more` : "";
    const text = `${files.length ? `${files[0]}${countSuffix}: ` : ""}${formatSentence(message)}`;
    return createElement(
      "li",
      {},
      countSuffix
        ? createCollapsedList(
            text,
            files.map((file) => createElement("li", {}, file)),
          )
        : text,
    );
  };
  const overflowItems = skipped.slice(MAX_VISIBLE_ITEMS).map(createItem);
  const overflowList =
    overflowItems.length > 0 &&
    createElement("li", {}, createCollapsedList(`And ${overflowItems.length} more`, overflowItems));
  return createElement("ul", {}, skipped.slice(0, MAX_VISIBLE_ITEMS).map(createItem), overflowList);
}
