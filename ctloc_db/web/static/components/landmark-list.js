// Checkbox list of a scan's landmarks, and a menu that adds landmarks missing from the list.

import { createElement, setAttributes } from "../dom.js";
import { formatLandmarkName, formatMm } from "../format.js";
import { serverInfo } from "../server-info.js";
import { consumeStepKey } from "./keyboard.js";

const MIN_SUGGESTION_OFFSET_MM = 3;

export function createLandmarkList(labelModel) {
  const rows = Object.keys(serverInfo.landmarks).map((name) => createLandmarkRow(name, labelModel));
  const list = createElement("ul.landmarks", { "aria-label": "Landmarks" }, rows);
  let previousSelectedKey;
  labelModel.addEventListener("change", () => {
    const { landmarksByName, unsavedKeys, selectedKey } = labelModel;
    for (const row of rows) row.updateRow(landmarksByName, unsavedKeys);
    if (selectedKey !== previousSelectedKey)
      list.querySelector(".selected")?.scrollIntoView({ block: "nearest" });
    previousSelectedKey = selectedKey;
    list.ariaBusy = `${labelModel.isPreviewing}`;
  });
  return list;
}

/** `getCurrentZ()` returns the z coordinate for a newly added landmark. */
export function createLandmarkMenu(labelModel, getCurrentZ) {
  const options = Object.keys(serverInfo.landmarks).map((name) =>
    createElement("option", { value: name }, formatLandmarkName(name)),
  );
  const placeholderOption = createElement("option", { value: "" }, "Another landmark…");
  const menu = createElement(
    "select",
    { "aria-label": "Another landmark", onchange: updateMenu },
    placeholderOption,
    options,
  );
  const addButton = createElement(
    "button",
    { onclick: () => labelModel.moveLine({ key: menu.value }, getCurrentZ()) },
    "Add here",
  );
  function updateMenu() {
    const { landmarksByName } = labelModel;
    if (landmarksByName.has(menu.value)) menu.value = "";
    for (const option of options) option.hidden = option.disabled = landmarksByName.has(option.value);
    addButton.disabled = !menu.value;
  }
  labelModel.addEventListener("change", updateMenu);
  return createElement("div.actions", {}, menu, addButton);
}

function createLandmarkRow(name, labelModel) {
  let landmark;
  const checkbox = createElement("input", {
    type: "checkbox",
    "aria-label": formatLandmarkName(name),
    onchange: () =>
      checkbox.checked ? labelModel.moveLine({ key: name }, landmark.z) : labelModel.setValue(name, null),
    onkeydown: (event) => {
      const stepCount = consumeStepKey(event);
      if (Number.isFinite(stepCount)) labelModel.moveLine({ key: name }, landmark.z + stepCount);
    },
    onfocus: () => labelModel.selectedKey === name || labelModel.selectLine({ key: name }),
  });
  const handleAction = () =>
    landmark.confirmed
      ? labelModel.setValue(name, null)
      : labelModel.moveLine({ key: name }, landmark.suggestedZ);
  const [zLabel, actionButton] = [
    createElement("span.z"),
    createElement("button.borderless", { onclick: handleAction }),
  ];
  const onclick = (event) => event.target === checkbox || checkbox.focus();
  const row = createElement(
    "li",
    { onclick },
    checkbox,
    createElement("span", {}, formatLandmarkName(name)),
    zLabel,
    actionButton,
  );

  function updateRow(landmarksByName, unsavedKeys) {
    landmark = landmarksByName.get(name);
    row.hidden = !landmark;
    if (!landmark) return;
    checkbox.checked = Boolean(landmark.confirmed);
    row.classList.toggle("confirmed", checkbox.checked);
    row.classList.toggle("selected", name === labelModel.selectedKey);
    row.classList.toggle("unsaved", unsavedKeys.includes(name));
    zLabel.textContent = formatMm(landmark.z, 1);
    const [text, title] = landmark.confirmed
      ? ["Remove", `Remove ${formatLandmarkName(name)}`]
      : formatSuggestion(name, landmark);
    setAttributes(actionButton, { title, "aria-label": title });
    // Replacing the text node cancels a click in progress, so assign only on change.
    if (actionButton.textContent !== text) actionButton.textContent = text;
  }
  return Object.assign(row, { updateRow });
}

function formatSuggestion(name, { z, suggestedZ }) {
  const offsetMm = Math.abs((suggestedZ ?? z) - z);
  if (offsetMm < MIN_SUGGESTION_OFFSET_MM) return [""];
  const [arrow, direction] = suggestedZ > z ? ["↑", "higher"] : ["↓", "lower"];
  return [
    `${arrow} ${formatMm(offsetMm)}`,
    `Confirm ${formatLandmarkName(name)} ${formatMm(offsetMm)} ${direction}, where the model sees it`,
  ];
}
