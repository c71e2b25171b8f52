// Table of search results, with Open and Download actions for each scan.

import { downloadFile } from "../api.js";
import { createElement, setChildren } from "../dom.js";
import { capitalizeText, formatCount, formatMm, formatPhase, formatSentence, joinFields } from "../format.js";
import { buildRouteHash } from "../router.js";
import { serverInfo } from "../server-info.js";
import { createTable } from "./layout.js";
import { formatScanLocation, formatScanTitle } from "./scan-label.js";
import { createAnswerBadges } from "./scan-warnings.js";
import { createNotice } from "./status.js";

/**
 * Each match has an optional download `plan`. Download notices are rendered in `noticeContainer`, and name
 * `rangeTitle` because a download can outlast its search.
 */
export function createMatchTable(matches, range, rangeTitle, noticeContainer) {
  const getMatchHref = (match) =>
    buildRouteHash("locate", { scan: match.volume, slice: (match.first_slice + match.last_slice) >> 1 });
  const renderLabel = (match) => [
    createElement("a.name", { href: getMatchHref(match), title: match.location }, formatScanTitle(match)),
    createElement("span.name.hint", { title: match.location }, formatScanLocation(match)),
  ];
  const downloadMatch = async ({ target: button }, match) => {
    button.disabled = true;
    setChildren(noticeContainer);
    const notice = await downloadFile("fetch", { volume: match.volume, range }).then(
      (response) => createDownloadNotice(match, rangeTitle, response.headers),
      (error) =>
        createNotice(
          "error",
          `Volume ${match.volume} cannot be downloaded. ${formatSentence(error.message)}`,
        ),
    );
    setChildren(noticeContainer, notice);
    button.disabled = false;
  };
  const renderActions = (match) => [
    createElement("a.button.borderless", { href: getMatchHref(match) }, "Open"),
    createElement(
      "button.borderless",
      { onclick: (event) => downloadMatch(event, match), "aria-label": "Download range" },
      "Download",
    ),
  ];
  const columns = [
    ["Scan", renderLabel, "stacked"],
    ["Series", renderSeriesDetails, "stacked"],
    ["Shows", (match) => [capitalizeText(match.summary), createExtentBar(match), createAnswerBadges(match)]],
    ["Slices", renderSliceCounts, "stacked number"],
    ["", renderActions, "buttons"],
  ];
  return createTable(columns, matches);
}

function renderSeriesDetails(match) {
  const { slice_thickness_mm: thickness, body_part_examined: bodyPart } = match;
  const secondaryFields = [
    match.derived && "derived",
    match.small_view && "small view",
    bodyPart && `tagged ${bodyPart}`,
  ];
  return [
    match.phase !== "unknown" && createElement("p", {}, formatPhase(match.phase)),
    joinFields(thickness && `${Number(thickness.toFixed(3))} mm`, match.kernel, match.contrast_agent),
    createElement("span.hint", {}, joinFields(...secondaryFields)),
  ];
}

function createExtentBar(match) {
  const toCssPercent = (lengthMm) => `${(100 * lengthMm) / serverInfo.body_height_mm}%`;
  const createSpan = (className, ...endpoints) => {
    const [low, high] = [Math.min(...endpoints), Math.max(...endpoints)];
    return createElement(`span.${className}`, {
      style: { left: toCssPercent(serverInfo.body_height_mm - high), width: toCssPercent(high - low) },
    });
  };
  const requestedHeights = [match.first_height_mm, match.last_height_mm];
  return createElement(
    "div.extent",
    { title: "From head to foot" },
    createSpan("scan-span", match.lowest_mm, match.highest_mm),
    !requestedHeights.includes(null) && createSpan("requested-span", ...requestedHeights),
  );
}

/** A download adds an uncertainty margin, so `plan.slice_count` can exceed `inRangeCount`. */
function renderSliceCounts({ slice_count: inRangeCount, plan }) {
  if (!plan) return [`${inRangeCount} in range`, createElement("span.hint", {}, "more with the margin")];
  return [
    !plan.complete &&
      createElement("span.badge.partial", { title: "The scan holds only part of the range" }, "Partial"),
    ` ${inRangeCount} in range`,
    createElement(
      "span.hint",
      { title: `A margin of ${formatMm(plan.margin_mm)}, for the uncertainty` },
      `${plan.slice_count} with the margin`,
    ),
  ];
}

function createDownloadNotice({ volume }, rangeTitle, headers) {
  const sliceCount = formatCount(Number(headers.get("Ctloc-Slices")), "slice");
  const description = `${sliceCount} of volume ${volume}: ${rangeTitle}, with the margin`;
  return headers.get("Ctloc-Complete") === "true"
    ? createNotice("done", `Downloaded ${description}.`)
    : createNotice(
        "warning",
        `Downloaded ${description}. The scan holds only part of the range, or may cut it.`,
      );
}
