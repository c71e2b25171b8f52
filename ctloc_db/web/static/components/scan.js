// Loads scans from the API, and computes slice indices.

import { fetchJson, getScanPath } from "../api.js";
import { formatCount, joinFields } from "../format.js";
import { formatScanLabel } from "./scan-label.js";

export const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);

/** Returns the index of the non-null item of `numbers` nearest to `target`, or -1 if there is none. */
export function findNearestIndex(numbers, target) {
  let nearestIndex = -1;
  numbers.forEach((number, index) => {
    if (
      number != null &&
      (nearestIndex < 0 || Math.abs(number - target) < Math.abs(numbers[nearestIndex] - target))
    )
      nearestIndex = index;
  });
  return nearestIndex;
}

/** Fetches the uploads. In an upload with several scans, sets each scan's `part`, such as "1 of 2". */
export async function listUploads(signal) {
  const uploads = await fetchJson("uploads", { signal });
  for (const { scans } of uploads.filter((upload) => upload.scans.length > 1)) {
    scans.forEach((scan, i) => (scan.part = `${i + 1} of ${scans.length}`));
  }
  return uploads;
}

export async function loadScan(scanId, signal) {
  const scan = await fetchJson(getScanPath(scanId), { signal });
  const isSameScan = (candidate) => candidate.scan === scan.scan;
  const upload = scan.volume ? null : (await listUploads(signal)).find(({ scans }) => scans.some(isSameScan));
  const [z, heights] = ["z_mm", "height_mm"].map((key) => scan.slices.map((slice) => slice[key]));
  const part = upload?.scans.find(isSameScan).part;
  return { ...scan, upload, part, path: getScanPath(scanId), z, heights, lastIndex: z.length - 1 };
}

export function formatScanDetails(scan) {
  const model = scan.model && `model ${scan.model}@${scan.model_version}`;
  return joinFields(
    formatScanLabel(scan),
    formatCount(scan.slices.length, "slice"),
    scan.small_view && "small view",
    model,
  );
}

/** Returns the route parameters that open another scan at the level of slice `index`. */
export function getLevelParams(scan, index) {
  return { z: scan.z[index], frame: scan.frame_of_reference_uid, height: scan.heights[index] };
}

/**
 * Returns the slice index that the route parameters select, or the middle index by default. `z` takes
 * precedence over `height` if `frame` is the scan's frame of reference.
 */
export function getInitialSliceIndex(scan, { slice, z, frame, height }) {
  if (/^\d+$/.test(slice)) return clampValue(Number(slice), 0, scan.lastIndex);
  if (z && frame === scan.frame_of_reference_uid) return findNearestIndex(scan.z, Number(z));
  const levelIndex = height ? findNearestIndex(scan.heights, Number(height)) : -1;
  return levelIndex < 0 ? Math.floor(scan.z.length / 2) : levelIndex;
}
