// Scan labels shared by all views: patient, date, series and phase, followed by the storage location.

import { fetchJson } from "../api.js";
import { createElement } from "../dom.js";
import { joinFields } from "../format.js";

const [HASH_PREFIX_LENGTH, UID_SUFFIX_LENGTH, MAX_PATH_SEGMENTS] = [6, 8, 4];

/** Splits a path into segments, or a series URL into host and UID. Shortens each UID to its suffix. */
function splitLocation({ location }) {
  const segments =
    /^\w+:\/\/([^/]+).*\/series\/([^/]+)/.exec(location)?.slice(1) ?? location?.split(/[\\/]/) ?? [];
  return segments
    .filter(Boolean)
    .map((segment) => (/^[\d.]{20,}$/.test(segment) ? `…${segment.slice(-UID_SUFFIX_LENGTH)}` : segment));
}

export function formatScanTitle(scan) {
  const {
    series_number: seriesNumber,
    series_description: description,
    acquisition_number: acquisitionNumber,
  } = scan;
  const patientHash = scan.patient?.startsWith("starter:")
    ? scan.patient.slice("starter:".length) // a public name, not a hash
    : scan.patient?.split(":").at(-1).slice(0, HASH_PREFIX_LENGTH);
  const name = description || (seriesNumber == null && splitLocation(scan).at(-1));
  const title = joinFields(
    patientHash,
    scan.study_date,
    seriesNumber != null && `series ${seriesNumber}`,
    acquisitionNumber != null && `acq. ${acquisitionNumber}`,
    name,
  );
  return title || scan.source || `Volume ${scan.volume}`;
}

export function formatScanLocation(scan) {
  const segments = splitLocation(scan);
  const path = (
    segments.length > MAX_PATH_SEGMENTS ? ["…", ...segments.slice(-MAX_PATH_SEGMENTS)] : segments
  ).join("/");
  const volumeLabel = scan.volume != null && `${scan.role === "atlas" ? "atlas " : ""}volume ${scan.volume}`;
  return joinFields(
    volumeLabel,
    scan.part && `upload ${scan.part}`,
    !formatScanTitle(scan).includes(path) && path,
  );
}

export const formatScanLabel = (scan) => joinFields(formatScanTitle(scan), formatScanLocation(scan));

let pendingLabels = null; // [volumeId, element] pairs, batched into one request

/**
 * Creates the name element for a neighbour, a job result or an evaluated scan. For a stored volume, the title
 * is appended to the id asynchronously.
 */
export function createScanName({ name, volume, scan, location }) {
  if (location)
    return createElement("span", { title: location }, splitLocation({ location }).slice(-2).join("/"));
  if (name || volume == null) return createElement("span", { title: name }, name ?? `Scan ${scan}`);
  const element = createElement("span", {}, `Volume ${volume}`);
  if (!pendingLabels) queueMicrotask(fetchPendingLabels);
  (pendingLabels ??= []).push([volume, element]);
  return element;
}

async function fetchPendingLabels() {
  const batch = pendingLabels;
  pendingLabels = null;
  const volumeIds = [...new Set(batch.map(([volumeId]) => volumeId))];
  const scans = await fetchJson("scans", { params: { volume: volumeIds, limit: volumeIds.length } }).catch(
    () => [],
  );
  for (const [volumeId, element] of batch) {
    const scan = scans.find((candidate) => candidate.volume === volumeId);
    if (scan) Object.assign(element, { title: formatScanLabel(scan) }).append(` · ${formatScanTitle(scan)}`);
  }
}
