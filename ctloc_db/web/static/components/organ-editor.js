// Checkbox list of a scan's organs, with controls that set their ends, and the menu of its phase.

import { createElement } from "../dom.js";
import { formatNumber, formatPhase } from "../format.js";
import { serverInfo } from "../server-info.js";
import { consumeStepKey } from "./keyboard.js";
import { formatKey, getOrganKey } from "./label-model.js";
import { createSelect } from "./layout.js";

const NEW_ORGAN_RADIUS_MM = 20;

/** `getCurrentZ()` returns the z coordinate of the displayed slice. */
export function createOrganEditor(labelModel, getCurrentZ) {
  const list = createElement("ul.landmarks", { "aria-label": "Organs" });
  const rowsByKey = new Map(); // rows are reused, which keeps the keyboard focus
  const endButtons = ["Bottom here", "Top here"].map((text, end) =>
    createElement(
      "button",
      { onclick: () => labelModel.moveLine({ key: labelModel.selectedKey, end }, getCurrentZ()) },
      text,
    ),
  );
  labelModel.addEventListener("change", () => {
    const { organsByKey, unsavedKeys, selectedKey } = labelModel;
    for (const key of organsByKey.keys())
      if (!rowsByKey.has(key)) rowsByKey.set(key, list.appendChild(createOrganRow(key, labelModel)));
    for (const [key, row] of rowsByKey) row.updateRow(organsByKey.get(key), unsavedKeys.includes(key));
    for (const button of endButtons) button.disabled = !organsByKey.has(selectedKey);
  });
  return [list, createElement("div.actions.fill", {}, endButtons), createOrganForm(labelModel, getCurrentZ)];
}

export function formatOrganEnds(ends, labelModel) {
  return ends.map((z, end) => (labelModel.isAtEdge(z, end) ? "cut" : formatNumber(z))).join(" to ");
}

function createOrganRow(key, labelModel) {
  const getEnds = () => labelModel.organsByKey.get(key).ends;
  const checkbox = createElement("input", {
    type: "checkbox",
    "aria-label": formatKey(key),
    onchange: () => labelModel.setValue(key, checkbox.checked ? getEnds() : null),
    onkeydown: (event) => {
      const [stepCount, end] = [consumeStepKey(event), labelModel.selectedEnd];
      if (Number.isFinite(stepCount)) labelModel.moveLine({ key, end }, getEnds()[end] + stepCount);
    },
    onfocus: () => labelModel.selectLine({ key }),
  });
  const zLabel = createElement("span.z");
  const onclick = (event) => event.target === checkbox || checkbox.focus();
  const row = createElement(
    "li",
    { onclick },
    checkbox,
    createElement("span.name", {}, formatKey(key)),
    zLabel,
  );

  function updateRow(organ, isUnsaved) {
    row.hidden = !organ;
    if (!organ) return;
    checkbox.checked = Boolean(organ.confirmed);
    row.classList.toggle("confirmed", checkbox.checked);
    row.classList.toggle("selected", key === labelModel.selectedKey);
    row.classList.toggle("unsaved", isUnsaved);
    zLabel.textContent = formatOrganEnds(organ.ends, labelModel);
  }
  return Object.assign(row, { updateRow });
}

/** Accepts any name, since a label is what creates an organ. The server validates it on saving. */
function createOrganForm(labelModel, getCurrentZ) {
  const input = createElement("input", {
    list: "organ-names",
    maxlength: 40,
    required: true,
    placeholder: "Another organ…",
    "aria-label": "Another organ",
  });
  const options = serverInfo.organs.map((name) => createElement("option", { value: formatKey(name) }));
  function addOrgan(event) {
    event.preventDefault();
    const [key, z] = [getOrganKey(input.value.trim().toLowerCase().replace(/\s+/g, "_")), getCurrentZ()];
    if (labelModel.organsByKey.has(key)) labelModel.selectLine({ key });
    else labelModel.setOrganEnds(key, [z - NEW_ORGAN_RADIUS_MM, z + NEW_ORGAN_RADIUS_MM]);
    input.value = "";
  }
  const datalist = createElement("datalist", { id: "organ-names" }, options);
  return createElement(
    "form.actions",
    { onsubmit: addOrgan },
    input,
    datalist,
    createElement("button", {}, "Add"),
  );
}

/** Call it after `labelModel` has loaded. */
export function createPhaseMenu(labelModel, scan) {
  const options = [
    ["", labelModel.values.phase ? "As predicted" : `Predicted: ${formatPhase(scan.phase).toLowerCase()}`],
    ...serverInfo.phases.filter((phase) => phase !== "unknown").map((phase) => [phase, formatPhase(phase)]),
  ];
  const menu = createSelect("Phase", options, labelModel.values.phase ?? "", (phase) =>
    labelModel.setValue("phase", phase || null),
  );
  labelModel.addEventListener("change", () => (menu.value = labelModel.values.phase ?? ""));
  return createElement("label.actions", {}, "Phase", menu);
}
