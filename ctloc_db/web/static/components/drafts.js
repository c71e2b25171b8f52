// Unsaved label edits, stored in sessionStorage to persist across navigation, reload and sign-in.

import { createElement, setChildren } from "../dom.js";
import { buildRouteHash } from "../router.js";

const DRAFTS_STORAGE_KEY = "ctloc-drafts";
const loadDrafts = () => JSON.parse(sessionStorage.getItem(DRAFTS_STORAGE_KEY)) ?? [];
// Drafts are keyed by fingerprint, because a repeated upload gets a new scan id.
const getDraftKey = (scan) => scan.fingerprint ?? scan.scan;

/**
 * Returns the draft of `scan`. `edits` maps each edited label to its new value, or to null if it was removed.
 * `baseValues` maps it to the stored value that the user saw when editing it.
 */
export const loadDraft = (scan) => ({
  edits: {},
  baseValues: {},
  ...loadDrafts().find((draft) => draft.fingerprint === getDraftKey(scan)),
});

export function storeDraft(scan, edits, baseValues) {
  const newDraft = {
    scan: scan.scan,
    volume: scan.volume,
    fingerprint: getDraftKey(scan),
    edits,
    baseValues,
  };
  const otherDrafts = loadDrafts().filter((draft) => draft.fingerprint !== newDraft.fingerprint);
  sessionStorage.setItem(
    DRAFTS_STORAGE_KEY,
    JSON.stringify(Object.keys(edits).length ? [newDraft, ...otherDrafts] : otherDrafts),
  );
  dispatchEvent(new Event("drafts-change"));
}

/** Renders the latest draft in `container`, and prompts before the page unloads while a draft exists. */
export function watchDrafts(container) {
  function renderLatestDraft() {
    const [draft] = loadDrafts();
    const scanName = draft?.volume ? `volume ${draft.volume}` : "an upload";
    setChildren(
      container,
      draft && [
        createElement(
          "a",
          { href: buildRouteHash("annotate", { scan: draft.scan }) },
          `Unsaved labels of ${scanName}`,
        ),
        createElement("button.borderless", { onclick: () => storeDraft(draft, {}) }, "Discard"),
      ],
    );
  }
  addEventListener("drafts-change", renderLatestDraft);
  addEventListener("beforeunload", (event) => {
    if (loadDrafts().length) event.preventDefault();
  });
  renderLatestDraft();
}
