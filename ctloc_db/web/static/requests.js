// Ties each response to the request that asked for it.

/**
 * Returns a function that starts a request and returns its signal. That signal aborts when the next request
 * starts or `viewSignal` aborts, so a response can never be rendered in place of a later one.
 */
export function createRequestSequence(viewSignal) {
  let controller = new AbortController();
  return () => {
    controller.abort();
    controller = new AbortController();
    return AbortSignal.any([viewSignal, controller.signal]);
  };
}

/** While `isStale`, `element` shows the previous response: it is dimmed and ignores input. */
export function setStale(element, isStale) {
  element.ariaBusy = `${isStale}`;
  for (const child of element.children) child.inert = isStale;
}
