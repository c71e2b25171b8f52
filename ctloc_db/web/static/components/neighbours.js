// List of neighbouring atlas slices, with a thumbnail for each slice whose pixel data is available.

import { fetchImage, getScanPath } from "../api.js";
import { createElement } from "../dom.js";
import { formatMm, formatNumber } from "../format.js";
import { buildRouteHash } from "../router.js";
import { isVertebra } from "../server-info.js";
import { createScanName } from "./scan-label.js";

/**
 * Each neighbour has the API fields `volume`, `slice_index`, `name`, `height_mm`, `distance`, `picture`
 * (whether pixel data is available) and optionally `level` and `scan_id`.
 */
export function createNeighbourList(neighbours, windowing, signal) {
  const createItem = (neighbour, rank) => {
    const scanId = neighbour.scan_id ?? neighbour.volume;
    const href = scanId != null && buildRouteHash("locate", { scan: scanId, slice: neighbour.slice_index });
    const link = createElement("a.name", { href }, createScanName(neighbour));
    const vertebraPrefix = isVertebra(neighbour.level?.toLowerCase()) && `${neighbour.level} · `;
    const text = createElement(
      "span.description",
      {},
      createElement("span", {}, vertebraPrefix, formatMm(neighbour.height_mm)),
      link,
    );
    const distance = createElement(
      "span.distance",
      { title: "Cosine distance" },
      formatNumber(neighbour.distance, 3),
    );
    return createElement(
      "li",
      {},
      createElement("span.rank", {}, rank + 1),
      text,
      neighbour.picture && createThumbnail(scanId, neighbour.slice_index, windowing, signal),
      distance,
    );
  };
  return createElement("ol.neighbours", { "aria-label": "Neighbours" }, neighbours.map(createItem));
}

function createThumbnail(scanId, index, windowing, signal) {
  const canvas = createElement("canvas.thumbnail", {
    role: "img",
    "aria-label": `Slice ${index + 1} of scan ${scanId}`,
  });
  fetchImage(`${getScanPath(scanId)}/slices/${index}`, { params: { coarse: true }, signal }).then(
    (image) => {
      windowing.drawImage(canvas, image);
      windowing.addEventListener("change", () => windowing.drawImage(canvas, image), { signal });
    },
    () => canvas.remove(),
  );
  return canvas;
}
