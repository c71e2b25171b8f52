// Entry point: renders the view for the current hash route. A view is `async (root, params, signal)`;
// `signal` aborts when the view is replaced.

import { getToken, storeToken } from "./api.js";
import { watchDrafts } from "./components/drafts.js";
import { uploadDroppedFiles } from "./components/drop-zone.js";
import { createErrorState, createLoadingState } from "./components/status.js";
import { createElement, setAttributes, setChildren } from "./dom.js";
import { activateRoute, getCurrentRoute, navigateTo, replaceScanParam } from "./router.js";
import { loadServerInfo, serverInfo } from "./server-info.js";
import { renderAnnotateView } from "./views/annotate.js";
import { renderApiReferenceView } from "./views/api-reference.js";
import { renderArchiveView } from "./views/archive.js";
import { renderCompareView } from "./views/compare.js";
import { renderErrorsView } from "./views/errors.js";
import { renderJobsView } from "./views/jobs.js";
import { renderLocateView } from "./views/locate.js";
import { renderReviewView } from "./views/review.js";
import { renderSignInView } from "./views/sign-in.js";

const VIEWS = new Map(
  Object.entries({
    locate: renderLocateView,
    compare: renderCompareView,
    archive: renderArchiveView,
    review: renderReviewView,
    annotate: renderAnnotateView,
    errors: renderErrorsView,
    jobs: renderJobsView,
    api: renderApiReferenceView,
  }),
);
const mainElement = document.querySelector("main");
let viewController = new AbortController();
let lastClickedControl;

function resetView() {
  viewController.abort();
  viewController = new AbortController();
  return setChildren(mainElement, createElement("div.view")).firstChild;
}

async function renderRoute() {
  if (location.hash.startsWith("#token=")) {
    storeToken(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/locate");
  }
  const root = resetView();
  const { signal } = viewController;
  const { view, params } = activateRoute();
  const viewName = VIEWS.has(view) ? view : "locate";
  for (const link of document.querySelectorAll("nav a")) {
    const isCurrent = link.hash === `#/${viewName}`;
    setAttributes(link, { "aria-current": isCurrent && "page" });
    if (isCurrent) document.title = `${link.textContent} · ctloc`;
  }
  if (!getToken()) return renderSignInView(root, renderRoute);
  try {
    setChildren(root, createLoadingState("Loading"));
    await loadServerInfo();
    await VIEWS.get(viewName)(root, params, signal);
  } catch (error) {
    if (signal.aborted) return;
    const retryButton = createElement("button", { onclick: renderRoute }, "Try again");
    const resetLink =
      Object.keys(params).length > 0 && createElement("a.button", { href: `#/${viewName}` }, "Start over");
    setChildren(root, createErrorState("This cannot be shown", error, retryButton, resetLink));
  }
}

/** Handles a file drop anywhere on the page. In the Compare view, the nearer side receives the files. */
function handleDrop(event) {
  event.preventDefault();
  if (!serverInfo.limits || !event.dataTransfer.types.includes("Files")) return;
  const { view, params } = getCurrentRoute();
  if (view === "compare") {
    const side = event.clientX < innerWidth / 2 ? "a" : "b";
    if (!uploadDroppedFiles(`compare/${side}`, event.dataTransfer))
      navigateTo(view, replaceScanParam(params, side, null));
  } else {
    const targetView = view === "annotate" ? view : "locate";
    if (!uploadDroppedFiles(`${targetView}/scan`, event.dataTransfer)) navigateTo(targetView);
  }
}

/** Ignores the second click of a double click if the first one moved another control under the pointer. */
function ignoreMisdirectedClick(event) {
  const control = event.target.closest("button, a");
  if (event.detail < 2) lastClickedControl = control;
  else if (control && control !== lastClickedControl) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", ignoreMisdirectedClick, { capture: true });
addEventListener("hashchange", renderRoute);
addEventListener("scan-not-found", renderRoute);
addEventListener("unauthorized", () => renderSignInView(resetView(), renderRoute, true));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", handleDrop);
watchDrafts(document.querySelector(".drafts"));
renderRoute();
