// Headings, tables, toggle groups, selects and dialogs shared by the views.

import { createElement, setAttributes } from "../dom.js";
import { navigateTo } from "../router.js";

export function createHeading(title, detail, ...actions) {
  const titles = createElement(
    "div.titles",
    {},
    createElement("h1", {}, title),
    createElement("p", { title: typeof detail === "string" && detail }, detail),
  );
  return createElement("header.heading", {}, titles, createElement("div.actions", {}, actions));
}

/** Each item of `columns` is `[title, renderCell(row), className]`. */
export function createTable(columns, rows) {
  const headerCells = columns.map(([title, , className]) =>
    createElement("th", { scope: "col", class: className }, title),
  );
  const createRow = (row) =>
    createElement(
      "tr",
      {},
      columns.map(([, renderCell, className]) => createElement("td", { class: className }, renderCell(row))),
    );
  return createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, headerCells)),
    createElement("tbody", {}, rows.map(createRow)),
  );
}

/** Creates a single-selection button group. Each item of `options` is `[value, text]`. */
export function createToggleGroup(label, options, selectedValue, onSelect) {
  const buttons = options.map(([value, text]) =>
    createElement("button", { onclick: () => selectOption(value) }, text),
  );
  const updatePressedState = (value) =>
    buttons.forEach((button, i) => setAttributes(button, { "aria-pressed": `${options[i][0] === value}` }));
  function selectOption(value) {
    updatePressedState(value);
    onSelect(value);
  }
  updatePressedState(selectedValue);
  return Object.assign(createElement("div.toggle-group", { role: "group", "aria-label": label }, buttons), {
    selectOption,
    showOption: updatePressedState,
  });
}

/** Creates a button that navigates to the `[view, params]` returned by `getRoute()` at click time. */
export const createNavigationButton = (text, getRoute, className) =>
  createElement("button", { class: className, onclick: () => navigateTo(...getRoute()) }, text);

export function createSelect(label, options, selectedValue, onSelect) {
  const optionElements = options.map(([value, text]) =>
    createElement("option", { value, selected: value === selectedValue }, text),
  );
  return createElement(
    "select",
    { "aria-label": label, onchange: (event) => onSelect(event.target.value) },
    optionElements,
  );
}

/**
 * Opens a modal dialog with the children from `renderContent(signal)`. That signal aborts when the dialog
 * closes or `viewSignal` aborts.
 */
export function openDialog(root, title, renderContent, viewSignal) {
  const dialogController = new AbortController();
  const closeButton = createElement("button", { onclick: () => dialog.close() }, "Close");
  const header = createElement("header", {}, createElement("h2", {}, title), closeButton);
  const dialog = createElement(
    "dialog",
    { "aria-label": title },
    header,
    renderContent(AbortSignal.any([viewSignal, dialogController.signal])),
  );
  dialog.addEventListener("close", () => {
    dialogController.abort();
    dialog.remove();
  });
  root.append(dialog);
  dialog.showModal();
  return dialog;
}
