// Formats numbers, names and timestamps for display.

import { isVertebra } from "./server-info.js";

export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatLandmarkName = (name) =>
  isVertebra(name) ? name.toUpperCase() : capitalizeText(name.replaceAll("_", " "));
export const formatPhase = (phase) =>
  ({ non_contrast: "Without contrast", enhanced: "With contrast" })[phase] ?? formatLandmarkName(phase);
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatNumber = (value, digits = 0) =>
  value == null ? "–" : value.toFixed(digits).replace("-", "−");
export const formatMm = (value, digits = 0) => `${formatNumber(value, digits)} mm`;
export const formatPercent = (fraction) => (fraction == null ? "–" : `${(100 * fraction).toFixed(1)}%`);
export const joinFields = (...fields) => fields.filter(Boolean).join(" · ");
export const formatSentence = (text) => (/[.?!]$/.test(text) ? text : `${text}.`);

export function formatByteSize(byteCount) {
  return byteCount < 2 ** 30
    ? `${formatNumber(byteCount / 2 ** 20, 1)} MiB`
    : `${formatNumber(byteCount / 2 ** 30, 1)} GiB`;
}

export const parseTimestamp = (timestamp) => new Date(timestamp.replace(" ", "T"));

export function formatTimestamp(timestamp, timeStyle = "short") {
  return parseTimestamp(timestamp).toLocaleString("en-GB", {
    dateStyle: "medium",
    timeStyle,
  });
}

export function formatDuration(seconds) {
  if (seconds < 90) return `${seconds} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}
