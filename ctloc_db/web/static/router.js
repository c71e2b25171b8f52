// Hash routing. A route has the form #/view?name=value.

import { buildQueryString } from "./api.js";

const THROTTLE_MS = 110; // browsers rate-limit history.replaceState
let renderedHash, pendingParams, throttleTimer;

export const buildRouteHash = (view, params) => `#/${view}${buildQueryString(params)}`;

export function navigateTo(view, params) {
  flushPendingParams();
  if (location.hash === buildRouteHash(view, params)) dispatchEvent(new Event("hashchange"));
  else location.hash = buildRouteHash(view, params);
}

/** Returns `params` with `scanId` as parameter `name`, without the previous scan's slice index. */
export const replaceScanParam = (params, name, scanId) => ({
  ...params,
  [name]: scanId,
  [name === "scan" ? "slice" : `slice_${name}`]: null,
  lead: null,
});

export function getCurrentRoute() {
  const [, view, search] = /^(?:#\/(\w*)\??(.*))?/.exec(location.hash);
  return {
    view: view || "locate",
    params: { ...Object.fromEntries(new URLSearchParams(search)), ...pendingParams },
  };
}

/** Records the current hash as the rendered one, and returns its route. */
export function activateRoute() {
  flushPendingParams();
  renderedHash = location.hash;
  return getCurrentRoute();
}

/** Merges `params` into the hash (throttled), so that Back and Reload restore the view's state. */
export function updateRouteParams(params) {
  pendingParams = { ...pendingParams, ...params };
  if (throttleTimer) return;
  flushPendingParams();
  throttleTimer = setTimeout(() => {
    throttleTimer = null;
    if (pendingParams) updateRouteParams();
  }, THROTTLE_MS);
}

function flushPendingParams() {
  // On Back, the hash changes before `hashchange` fires. Discard `pendingParams` in that case.
  if (pendingParams && location.hash === renderedHash) {
    const { view, params } = getCurrentRoute();
    history.replaceState(null, "", buildRouteHash(view, params));
    renderedHash = location.hash;
  }
  pendingParams = null;
}

addEventListener("click", flushPendingParams, { capture: true });
