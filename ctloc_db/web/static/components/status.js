// Loading, empty and error states, and notices.

import { createElement, createSvgElement, renderInlineCode } from "../dom.js";
import { formatSentence } from "../format.js";

const ICON_PATHS = {
  upload: "M12 16V4m0 0L7.5 8.5M12 4l4.5 4.5M4 15v3a2 2 0 0 0 2 2h12a2 2 0 0 0 2-2v-3",
  empty: "M4 13l2.5-8h11l2.5 8v5a1 1 0 0 1-1 1H5a1 1 0 0 1-1-1zm0 0h5l1 2.5h4l1-2.5h5",
  failed: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zm0 4.5V13m0 3.3v.2",
  done: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zm-4 9.3l2.8 2.8L16 9.5",
  key: "M6 11h12v9H6zm2.5 0V7.5a3.5 3.5 0 0 1 7 0V11",
};

export function createIcon(name) {
  return createSvgElement(
    `svg.icon.${name}`,
    { viewBox: "0 0 24 24", "aria-hidden": "true" },
    createSvgElement("path", { d: ICON_PATHS[name] }),
  );
}

export function createLoadingState(text) {
  return createElement(
    "div.state.loading",
    { role: "status" },
    createElement("span.spinner"),
    createElement("p", {}, `${text}…`),
  );
}

export function createEmptyState(title, text, ...children) {
  return createElement(
    "div.state",
    {},
    createIcon("empty"),
    createElement("h2", {}, title),
    createElement("p", {}, text),
    children,
  );
}

export function createErrorState(title, error, ...actions) {
  const message = createElement("p", {}, renderInlineCode(formatSentence(error.message)));
  const actionRow = createElement("div.actions", {}, actions);
  return createElement(
    "div.state",
    { role: "alert" },
    createIcon("failed"),
    createElement("h2", {}, title),
    message,
    actionRow,
  );
}

export const createCommandSnippet = (text) => createElement("code.command", {}, text);

/** `kind` is "info", "done", "warning" or "error". */
export function createNotice(kind, ...content) {
  return createElement(`div.notice.${kind}`, { role: kind === "error" ? "alert" : "status" }, content);
}
