// The Annotate view's choice between a correction and an atlas label, with its Save and Discard buttons.

import { createElement, setChildren } from "../dom.js";
import { formatCount, formatMm, formatPhase, formatSentence } from "../format.js";
import { buildRouteHash } from "../router.js";
import { formatKey } from "./label-model.js";
import { createToggleGroup } from "./layout.js";
import { formatOrganEnds } from "./organ-editor.js";
import { createNotice } from "./status.js";

const TARGET_OPTIONS = [
  ["correction", "A correction"],
  ["atlas", "A label for the atlas"],
];
const CORRECTION_HINT =
  "Changes this scan's answer. It does not vote. Landmarks carry over within its study.";
const ATLAS_HINTS_BY_ROLE = {
  archive: "The scan joins the atlas and votes on all later scans.",
  atlas: "The scan is in the atlas, so its labels vote on all later scans.",
  null: "The scan joins the atlas and votes on all later scans. Only an indexed scan can be corrected.",
};
const SAVE_MESSAGES = {
  added: "Added to the atlas as ",
  updated: "Updated in the atlas as ",
  unchanged: "Already in the atlas as ",
  corrected: "Corrected ",
  undone: "Restored the prediction of ",
};
const CONFLICT_MESSAGE =
  "Not saved yet: someone has changed this scan's labels meanwhile. You now see theirs with yours. Check them, and save again.";

/** Returns the bar, and the container of its notices. Call it after `labelModel` has loaded. */
export function createSaveBar(labelModel) {
  const [noticeContainer, statusText] = [createElement("div"), createElement("span.hint.saved")];
  const targetHint = createElement("p.hint");
  const targetToggle = createToggleGroup("Save as", TARGET_OPTIONS, labelModel.target, (target) =>
    labelModel.updateState({ target }),
  );
  const saveButton = createElement("button.primary", { onclick: handleSave });
  const discardButton = createElement(
    "button.borderless",
    { onclick: () => labelModel.discardEdits() },
    "Discard",
  );
  let lastSave; // the notice and the values of the last save; cleared by the next edit

  function updateControls() {
    const { conflicts, validationError, target, storedRole, isSaving, values } = labelModel;
    const [valueCount, unsavedCount] = [Object.keys(values).length, labelModel.unsavedKeys.length];
    const isCorrection = target === "correction";
    const hasChanges = unsavedCount > 0 || (!isCorrection && storedRole !== "atlas" && valueCount > 0);
    if (lastSave?.snapshot !== JSON.stringify(values)) lastSave = null;
    const notice =
      (conflicts.length > 0 && createConflictNotice(conflicts, labelModel)) ||
      (validationError && createNotice("error", formatSentence(validationError))) ||
      lastSave?.notice;
    if (notice?.textContent !== noticeContainer.firstChild?.textContent) setChildren(noticeContainer, notice);
    targetToggle.showOption(target);
    targetToggle.firstChild.disabled = storedRole !== "archive";
    targetHint.textContent = isCorrection ? CORRECTION_HINT : ATLAS_HINTS_BY_ROLE[storedRole];
    statusText.textContent = unsavedCount ? formatCount(unsavedCount, "unsaved change") : "";
    if (isSaving) saveButton.textContent = "Saving…";
    else if (!hasChanges) saveButton.textContent = valueCount ? "Saved" : "Nothing is confirmed";
    else if (isCorrection) saveButton.textContent = "Save the correction";
    else saveButton.textContent = `Add to the atlas with ${formatCount(valueCount, "label")}`;
    saveButton.disabled = isSaving || !hasChanges || conflicts.length > 0 || !(valueCount || isCorrection);
    discardButton.hidden = isSaving || !unsavedCount;
  }

  async function handleSave() {
    const notice = await labelModel.saveLabels().then(
      (result) => {
        if (result) return createSavedNotice(result, labelModel.unsavedKeys.length);
        return labelModel.unsavedKeys.length
          ? createNotice("warning", CONFLICT_MESSAGE)
          : createNotice("done", "Saved.");
      },
      (error) =>
        error.status === 0
          ? createNotice("warning", formatSentence(error.message))
          : createNotice("error", `Not saved. ${formatSentence(error.message)}`),
    );
    lastSave = { notice, snapshot: JSON.stringify(labelModel.values) };
    updateControls();
  }

  labelModel.addEventListener("change", updateControls);
  updateControls();
  const content = [
    createElement("strong", {}, "Save as"),
    targetToggle,
    targetHint,
    statusText,
    discardButton,
  ];
  return [createElement("div.card.save-bar", {}, content, saveButton), noticeContainer];
}

function createConflictNotice(conflicts, labelModel) {
  const formatValue = (value) => {
    if (Array.isArray(value)) return formatOrganEnds(value, labelModel);
    return typeof value === "string" ? formatPhase(value) : formatMm(value, 1);
  };
  const createChoice = (text, key, value) =>
    createElement(
      "button.borderless",
      { onclick: () => labelModel.resolveConflict(key, value) },
      `${text}: ${value == null ? "removed" : formatValue(value)}`,
    );
  const createItem = ({ key, value, storedValue }) => [
    createElement("p", {}, `Someone has changed ${formatKey(key)} meanwhile. Which is right?`),
    createChoice("Theirs", key, storedValue),
    createChoice("Mine", key, value),
  ];
  return createNotice("warning", conflicts.map(createItem));
}

function createSavedNotice({ status, volume, notes }, unsavedCount) {
  const link = createElement("a", { href: buildRouteHash("locate", { scan: volume }) }, `volume ${volume}`);
  const unsavedNotes = unsavedCount ? ["What you changed meanwhile is not saved yet"] : [];
  return createNotice(
    unsavedCount ? "warning" : "done",
    SAVE_MESSAGES[status],
    link,
    ". ",
    [...unsavedNotes, ...notes].map(formatSentence).join(" "),
  );
}
