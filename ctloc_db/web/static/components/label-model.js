// Annotation state of a scan: its stored labels or correction, overridden by this tab's unsaved edits.
// A value's key is a landmark's name (a z), "organ:NAME" (the z of both ends) or "phase".

import { ApiError, fetchJson, sendRequest } from "../api.js";
import { formatLandmarkName } from "../format.js";
import { loadDraft, storeDraft } from "./drafts.js";
import { clampValue } from "./scan.js";

const ORGAN_PREFIX = "organ:";
const END_NAMES = ["bottom", "top"];
const MIN_ORGAN_LENGTH_MM = 1;
const UNKNOWN_OUTCOME_MESSAGE =
  "The server does not answer, so it may or may not have saved. Save again later";

export const getOrganKey = (organ) => ORGAN_PREFIX + organ;
export const formatKey = (key) => formatLandmarkName(key.replace(ORGAN_PREFIX, ""));
const isOrganKey = (key) => key.startsWith(ORGAN_PREFIX);
const isEqual = (a, b) => JSON.stringify(a ?? null) === JSON.stringify(b ?? null);

/** Dispatches a "change" event whenever its state changes. */
export class LabelModel extends EventTarget {
  #scan;
  #signal;
  #storedValues = {};
  #etag;
  #previewedLandmarks = [];
  storedRole = null; // "atlas", "archive", or null if the images are not stored
  target = "correction"; // what a save writes: "atlas", or by default a correction if the scan allows one
  tab = "landmarks"; // whose lines are drawn: "landmarks" or "organs"
  selectedKey = null;
  selectedEnd = 1; // of an organ: 0 for its bottom, 1 for its top
  isSaving = false;
  isPreviewing = false;
  validationError = null; // the server's error message if the preview of the confirmed landmarks failed

  constructor(scan, signal) {
    super();
    [this.#scan, this.#signal] = [scan, signal];
    addEventListener("drafts-change", () => this.#refreshPreview(), { signal });
  }

  /** The confirmed values, by key. */
  get values() {
    const entries = Object.entries({ ...this.#storedValues, ...loadDraft(this.#scan).edits });
    return Object.fromEntries(entries.filter(([, value]) => value != null));
  }

  /** The confirmed values in the format of the HTTP API. An end on the scan's last slice becomes null. */
  get labels() {
    const { phase = null, ...values } = this.values;
    const entries = Object.entries(values);
    const toOrganEntry = ([key, ends]) => [
      key.slice(ORGAN_PREFIX.length),
      ends.map((z, end) => (this.isAtEdge(z, end) ? null : z)),
    ];
    return {
      landmarks: Object.fromEntries(entries.filter(([key]) => !isOrganKey(key))),
      organs: Object.fromEntries(entries.filter(([key]) => isOrganKey(key)).map(toOrganEntry)),
      phase,
    };
  }

  get unsavedKeys() {
    return Object.keys(this.#filterChangedEdits(loadDraft(this.#scan).edits));
  }

  /** The unsaved edits whose stored value has changed since they were made. */
  get conflicts() {
    const { edits, baseValues } = loadDraft(this.#scan);
    return this.unsavedKeys
      .map((key) => ({ key, value: edits[key], storedValue: this.#storedValues[key] ?? null }))
      .filter(({ key, storedValue }) => !isEqual(storedValue, baseValues[key]));
  }

  /** A Map from name to `{ z, confirmed }`, or for an unconfirmed landmark to `{ z, suggestedZ }`. */
  get landmarksByName() {
    // A correction keeps the predicted map's shape, which is what the suggestions show.
    const toLandmark = ({ z_mm: z, suggested_z_mm: suggestedZ }) =>
      this.target === "correction" ? { z: suggestedZ ?? z } : { z, suggestedZ };
    return new Map([
      ...this.#previewedLandmarks.map((record) => [record.landmark, toLandmark(record)]),
      ...Object.entries(this.labels.landmarks).map(([name, z]) => [name, { z, confirmed: true }]),
    ]);
  }

  /** A Map from key to `{ ends, confirmed }`, for the predicted and the confirmed organs. */
  get organsByKey() {
    return new Map([
      ...Object.entries(this.#scan.organs).map(([name, organ]) => [
        getOrganKey(name),
        {
          ends: this.#fillEnds(
            ["low", "high"].map((end) => organ[`${end}_interval_mm`] && organ[`${end}_z_mm`]),
          ),
        },
      ]),
      ...Object.entries(this.values)
        .filter(([key]) => isOrganKey(key))
        .map(([key, ends]) => [key, { ends, confirmed: true }]),
    ]);
  }

  /** The lines for a `LinePane`: all landmarks, or the two ends of the selected organ. */
  get lines() {
    const { selectedKey, selectedEnd } = this;
    if (this.tab === "landmarks")
      return [...this.landmarksByName].map(([key, landmark]) => ({
        ...landmark,
        key,
        text: formatKey(key),
        selected: key === selectedKey,
      }));
    const { ends = [], confirmed } = this.organsByKey.get(selectedKey) ?? {};
    return ends.map((z, end) => ({
      z,
      confirmed,
      key: selectedKey,
      end,
      text: `${formatKey(selectedKey)}, ${END_NAMES[end]}`,
      selected: end === selectedEnd,
    }));
  }

  /** The stored levels that conflict with an edit. */
  get rivalLines() {
    return this.conflicts.flatMap(({ key, storedValue }) =>
      [storedValue]
        .flat()
        .filter(Number.isFinite)
        .map((z) => ({ z, text: `Their ${formatKey(key)}` })),
    );
  }

  isAtEdge(z, end) {
    return end ? z >= this.#clampZ(Infinity) : z <= this.#clampZ(-Infinity);
  }

  async loadLabels() {
    this.#readResponse(...(await this.#requestLabels()));
    this.#storeDraft();
  }

  /** Sets any of `target`, `tab`, `selectedKey` and `selectedEnd`. */
  updateState(changes) {
    Object.assign(this, changes);
    this.#emitChange();
  }

  selectLine({ key, end = this.selectedEnd }) {
    this.updateState({ selectedKey: key, selectedEnd: end });
  }

  /** Confirms a landmark, or an organ with its `end`, at `z`. An end pushes the other end ahead of it. */
  moveLine({ key, end }, z) {
    if (end == null) return this.setValue(key, this.#clampZ(z));
    const [low, high] = this.organsByKey.get(key).ends;
    const ends = end
      ? [Math.min(low, z - MIN_ORGAN_LENGTH_MM), z]
      : [z, Math.max(high, z + MIN_ORGAN_LENGTH_MM)];
    this.selectedEnd = end;
    this.setOrganEnds(key, ends);
  }

  setOrganEnds(key, ends) {
    this.setValue(key, this.#fillEnds(ends));
  }

  /** A `value` of null removes the label. */
  setValue(key, value) {
    if (key !== "phase") this.selectedKey = key;
    const isEdited = key in loadDraft(this.#scan).edits;
    this.#storeDraft({ [key]: value }, isEdited ? {} : { [key]: this.#storedValues[key] });
  }

  /** Settles the conflict on `key` with `value`, which is the edited or the stored one. */
  resolveConflict(key, value) {
    this.#storeDraft({ [key]: value }, { [key]: this.#storedValues[key] });
  }

  discardEdits() {
    storeDraft(this.#scan, {});
  }

  /**
   * Saves the confirmed values, and is not aborted by navigation. Returns the server's result, or null if the
   * stored values were loaded instead: after a concurrent modification (HTTP 412), or a lost response.
   */
  async saveLabels() {
    const savedEdits = loadDraft(this.#scan).edits;
    const headers = { "If-Match": this.#etag };
    const options = { method: "PUT", params: { target: this.target }, body: this.labels, headers };
    this.isSaving = true;
    this.#emitChange();
    try {
      const [result, etag] = await this.#requestLabels(options);
      this.#readResponse(result, etag);
      // The server may have normalised what it saved, such as an organ's spelling.
      const { edits } = loadDraft(this.#scan);
      const laterEdits = Object.entries(edits).filter(
        ([key, value]) => !(key in savedEdits && isEqual(value, savedEdits[key])),
      );
      storeDraft(this.#scan, Object.fromEntries(laterEdits), this.#storedValues);
      return result;
    } catch (error) {
      if (error.status > 0 && error.status !== 412) throw error;
      await this.loadLabels().catch(() => {
        throw error.status ? error : new ApiError(0, "unavailable", UNKNOWN_OUTCOME_MESSAGE);
      });
      if (error.status !== 412 && this.unsavedKeys.length) throw new Error("The connection was lost");
      return null;
    } finally {
      this.isSaving = false;
      this.#storeDraft();
    }
  }

  async #requestLabels(options) {
    const response = await sendRequest(`${this.#scan.path}/labels`, options);
    return [await response.json(), response.headers.get("ETag")];
  }

  #readResponse({ role, landmarks, organs, phase }, etag) {
    const organEntries = Object.entries(organs).map(([name, ends]) => [
      getOrganKey(name),
      this.#fillEnds(ends),
    ]);
    this.#storedValues = { ...landmarks, ...Object.fromEntries(organEntries), phase };
    [this.storedRole, this.#etag] = [role, etag];
    if (role !== "archive") this.target = "atlas";
  }

  #clampZ(z) {
    return Math.round(10 * clampValue(z, this.#scan.z[0], this.#scan.z.at(-1))) / 10;
  }

  /** Puts an end that lies outside the scan, or is null, on the scan's last slice. */
  #fillEnds([low, high]) {
    return [this.#clampZ(low ?? -Infinity), this.#clampZ(high ?? Infinity)];
  }

  /** Merges into the draft. While `isSaving`, the stored state is unknown, so no edit is filtered out. */
  #storeDraft(newEdits, newBaseValues) {
    const draft = loadDraft(this.#scan);
    const edits = { ...draft.edits, ...newEdits };
    const baseValues = { ...draft.baseValues, ...newBaseValues };
    storeDraft(this.#scan, this.isSaving ? edits : this.#filterChangedEdits(edits), baseValues);
  }

  #filterChangedEdits(edits) {
    return Object.fromEntries(
      Object.entries(edits).filter(([key, value]) => !isEqual(value, this.#storedValues[key])),
    );
  }

  /** Fetches the unconfirmed landmarks, which the server positions by the rule that labels the slices. */
  async #refreshPreview() {
    const isAlreadyRunning = this.isPreviewing;
    this.isPreviewing = true;
    this.#emitChange();
    if (isAlreadyRunning) return;
    for (let body; !isEqual(body, this.labels.landmarks);) {
      body = this.labels.landmarks;
      try {
        const options = { method: "POST", body, signal: this.#signal };
        this.#previewedLandmarks = await fetchJson(`${this.#scan.path}/landmarks/preview`, options);
        this.validationError = null;
      } catch (error) {
        this.validationError = error.message;
      }
      this.#emitChange();
    }
    this.isPreviewing = false;
    this.#emitChange();
  }

  #emitChange() {
    if (!this.#signal.aborted) this.dispatchEvent(new Event("change"));
  }
}
