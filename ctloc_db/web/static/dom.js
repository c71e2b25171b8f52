// DOM construction helpers. Strings are always inserted as text nodes, never parsed as markup.

export function createElement(selector, attributes, ...children) {
  return buildElement((tag) => document.createElement(tag), selector, attributes, children);
}

export function createSvgElement(selector, attributes, ...children) {
  return buildElement(
    (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag),
    selector,
    attributes,
    children,
  );
}

/** Replaces the children of `element`. Flattens arrays, and omits null, undefined and false. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return element;
}

/** Splits `text` into nodes, wrapping backtick-delimited parts in <code> elements. */
export const renderInlineCode = (text = "") =>
  text.split("`").map((part, i) => (i % 2 ? createElement("code", {}, part) : part));

/** Calls `onMove` on pointerdown and on each pointermove, and `onEnd` when the pointer is released. */
export function addDragListener(element, onMove, onEnd) {
  element.addEventListener("pointerdown", (downEvent) => {
    if (downEvent.button !== 0) return;
    downEvent.stopPropagation();
    element.setPointerCapture(downEvent.pointerId);
    const handleMove = (event) => onMove(event, downEvent);
    const handleRelease = () => {
      element.removeEventListener("pointermove", handleMove);
      onEnd?.();
    };
    element.addEventListener("pointermove", handleMove);
    element.addEventListener("lostpointercapture", handleRelease, { once: true });
    handleMove(downEvent);
  });
}

/** `selector` is a tag name with optional classes, such as "p.hint.small". */
function buildElement(createByTag, selector, attributes, children) {
  const [tag, ...classes] = selector.split(".");
  const element = setAttributes(createByTag(tag), attributes);
  if (classes.length) element.classList.add(...classes);
  return setChildren(element, children);
}
