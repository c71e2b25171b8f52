// Keyboard navigation through a scan's slices. The key bindings are the same for every focused element.

const STEPS_BY_KEY = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1, PageUp: 10, PageDown: -10 };
const END_STEPS_BY_KEY = { Home: Infinity, End: -Infinity };
const TEXT_CONTROLS = "select, input:not([type=checkbox], [type=range])";

/** Returns false if `event` is already handled, has the Alt or Meta modifier, or targets a menu or a field. */
export const isViewerShortcut = (event) =>
  !(event.defaultPrevented || event.altKey || event.metaKey || event.target.matches(TEXT_CONTROLS));

/** Returns the key's step count (positive is superior) and prevents its default; falsy for other keys. */
export function consumeStepKey(event) {
  const stepCount = isViewerShortcut(event) && (STEPS_BY_KEY[event.key] ?? END_STEPS_BY_KEY[event.key]);
  if (stepCount) event.preventDefault();
  return stepCount;
}

/** Calls `onStep(stepCount)` for each unhandled navigation key until `signal` aborts. */
export function addStepKeyListener(onStep, signal) {
  const handleKeydown = (event) => {
    const stepCount = consumeStepKey(event);
    if (stepCount) onStep(stepCount);
  };
  addEventListener("keydown", handleKeydown, { signal });
}
