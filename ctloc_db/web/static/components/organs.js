// The organs detected in a scan.

import { createElement } from "../dom.js";
import { formatLandmarkName, formatMm, formatNumber, joinFields } from "../format.js";
import { serverInfo } from "../server-info.js";
import { findNearestIndex } from "./scan.js";

const COVERAGE_LABELS = { partial: "cut off", unsure: "perhaps cut" };

/** Returns the organs of `scan` with their bounds as standard-body heights, for `BodyFigure.renderOrgans`. */
export function getOrganExtents(scan) {
  const locatedZ = scan.z.map((z, index) => (scan.heights[index] == null ? null : z));
  return Object.entries(scan.organs).map(([name, organ]) => {
    const [low, high] = ["low", "high"]
      .map((end) => ({
        height: scan.heights[findNearestIndex(locatedZ, organ[`${end}_z_mm`])],
        isTruncated: !organ[`${end}_interval_mm`],
      }))
      .sort((a, b) => a.height - b.height); // height may decrease with z
    const { coverage } = organ;
    return {
      name,
      coverage,
      low: low.height,
      high: high.height,
      isLowTruncated: low.isTruncated,
      isHighTruncated: high.isTruncated,
    };
  });
}

/**
 * Lists the organs from the top down. Clicking one calls `goToSlice` with the index of its middle slice.
 * `onHighlight` receives the name of the organ that has the pointer or the focus, or null.
 */
export function createOrganList(scan, goToSlice, onHighlight) {
  const organs = Object.entries(scan.organs).toSorted(([, a], [, b]) => b.high_z_mm - a.high_z_mm);
  const createButton = ([name, { low_z_mm: low, high_z_mm: high, coverage }]) => {
    const [highlight, clearHighlight] = [() => onHighlight(name), () => onHighlight(null)];
    // ctloc reports the level of an organ that not everybody has, whether it is there or not.
    const hint = joinFields(
      serverInfo.optional_organs.includes(name) && "if present",
      COVERAGE_LABELS[coverage],
    );
    return createElement(
      "button.borderless",
      {
        "data-organ": name,
        title: `z ${formatNumber(low)} to ${formatMm(high)}, ${COVERAGE_LABELS[coverage] ?? coverage}`,
        onclick: () => goToSlice(findNearestIndex(scan.z, (low + high) / 2)),
        onpointerenter: highlight,
        onfocus: highlight,
        onpointerleave: clearHighlight,
        onblur: clearHighlight,
      },
      formatLandmarkName(name),
      hint && createElement("span.hint", {}, hint),
    );
  };
  const buttons = organs.map(createButton);
  const items = buttons.map((button) => createElement("li", {}, button));
  /** Marks the organs that the slice at `z` shows. */
  const markOrgansAt = (z) =>
    organs.forEach(([, organ], i) =>
      buttons[i].classList.toggle("in-slice", organ.low_z_mm <= z && z <= organ.high_z_mm),
    );
  return Object.assign(createElement("ul.organs", { "aria-label": "Organs" }, items), { markOrgansAt });
}
