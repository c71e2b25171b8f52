// Pane that displays a scan's transverse slices, and loads them on demand.

import { fetchImage, fetchJson } from "../api.js";
import { formatMm } from "../format.js";
import { Pane } from "./pane.js";

const MAX_CACHE_BYTES = 128 * 2 ** 20;
const MAX_CONCURRENT_REQUESTS = 4; // fast scrolling skips slices instead of queueing requests

export class SlicePane extends Pane {
  #scan;
  #signal;
  #prefetchCount;
  #requestedIndex = null;
  #displayedIndex = null;
  #direction = 1;
  #imageCache = new Map(); // in LRU order: the most recently displayed image is last
  #errorsByIndex = new Map();
  #loadingIndices = new Set();
  #version;
  #isRevalidating = false;

  /** `prefetchCount` slices are prefetched on each side of the requested slice. */
  constructor(title, scan, windowing, signal, prefetchCount = 0) {
    super(title, "RL", windowing);
    [this.#scan, this.#signal, this.#prefetchCount] = [scan, signal, prefetchCount];
    this.#version = scan.version;
  }

  goToSlice(index) {
    this.#direction = index < this.#requestedIndex ? -1 : 1;
    this.#requestedIndex = index;
    this.#errorsByIndex.delete(index);
    this.setCaption(`Slice ${index + 1} of ${this.#scan.z.length} · z ${formatMm(this.#scan.z[index], 1)}`);
    this.#updateDisplay();
  }

  /** Replaces the slice with a message. */
  clearSlice(title, text) {
    this.#requestedIndex = this.#displayedIndex = null;
    this.setCaption("");
    this.showMessage(title, text);
  }

  #updateDisplay() {
    const requestedIndex = this.#requestedIndex;
    if (requestedIndex == null || this.#signal.aborted) return;
    if (this.#errorsByIndex.has(requestedIndex)) {
      this.#displayedIndex = null;
      return this.showMessage("No picture", this.#errorsByIndex.get(requestedIndex));
    }
    if (this.#imageCache.has(requestedIndex) && this.#displayedIndex !== requestedIndex)
      this.#revalidateAndDisplay();
    this.setBusy(this.#displayedIndex !== requestedIndex);
    for (const direction of [this.#direction, -this.#direction]) {
      for (let distance = 0; distance <= this.#prefetchCount; distance++)
        this.#loadSlice(requestedIndex + direction * distance);
    }
  }

  /** Displays a cached image only after the server confirms that the scan was not deleted or replaced. */
  async #revalidateAndDisplay() {
    if (this.#isRevalidating) return;
    this.#isRevalidating = true;
    try {
      const version = await fetchJson(`${this.#scan.path}/version`, { signal: this.#signal });
      if (version !== this.#version) this.#imageCache.clear();
      this.#version = version;
      if (this.#imageCache.has(this.#requestedIndex)) this.#displaySlice(this.#requestedIndex);
    } catch (error) {
      this.#imageCache.clear();
      if (error.status === 404) dispatchEvent(new Event("scan-not-found"));
    }
    this.#isRevalidating = false;
    this.#updateDisplay();
  }

  #displaySlice(index) {
    const image = this.#imageCache.get(index);
    this.#imageCache.delete(index);
    this.#imageCache.set(index, image);
    this.#displayedIndex = index;
    this.showImage(image);
  }

  async #loadSlice(index) {
    const isAlreadyRequested = [this.#imageCache, this.#errorsByIndex, this.#loadingIndices].some(
      (collection) => collection.has(index),
    );
    if (
      isAlreadyRequested ||
      index < 0 ||
      index > this.#scan.lastIndex ||
      this.#loadingIndices.size >= MAX_CONCURRENT_REQUESTS
    )
      return;
    this.#loadingIndices.add(index);
    try {
      const image = await fetchImage(`${this.#scan.path}/slices/${index}`, { signal: this.#signal });
      this.#imageCache.set(index, image);
      if (this.#imageCache.size * image.hu.byteLength > MAX_CACHE_BYTES) {
        this.#imageCache.delete(this.#imageCache.keys().next().value);
      }
      // During fast scrolling, display any slice that is nearer to the requested index than the current one.
      const getDistance = (sliceIndex) => Math.abs(sliceIndex - this.#requestedIndex);
      const isNearer = this.#displayedIndex != null && getDistance(index) < getDistance(this.#displayedIndex);
      if (isNearer || index === this.#requestedIndex) this.#displaySlice(index);
    } catch (error) {
      this.#errorsByIndex.set(index, error.message);
    }
    this.#loadingIndices.delete(index);
    this.#updateDisplay();
  }
}
