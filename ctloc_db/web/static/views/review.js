// Review view: steps through the most doubtful volumes, and accepts or corrects each one's vertebra count.

import { fetchJson } from "../api.js";
import { isViewerShortcut } from "../components/keyboard.js";
import { createHeading, createSelect } from "../components/layout.js";
import { LinePane } from "../components/line-pane.js";
import { formatScanLocation, formatScanTitle } from "../components/scan-label.js";
import { formatReasonCode } from "../components/scan-warnings.js";
import { loadScan } from "../components/scan.js";
import {
  createEmptyState,
  createErrorState,
  createLoadingState,
  createNotice,
} from "../components/status.js";
import { Windowing } from "../components/windowing.js";
import { createElement, setAttributes, setChildren } from "../dom.js";
import { capitalizeText, formatLandmarkName, formatMm, formatSentence, joinFields } from "../format.js";
import { buildRouteHash, navigateTo } from "../router.js";
import { isVertebra, serverInfo } from "../server-info.js";

const PAGE_SIZE = 100;

/** Every route parameter except `window` is a filter of `ctloc review`. */
export async function renderReviewView(root, { window: _, ...filters }, signal) {
  const entries = await fetchJson("review", { params: { ...filters, limit: PAGE_SIZE }, signal });
  const heading = createHeading(
    "Review the doubtful scans",
    "Count from the last rib, which is on T12. The most doubtful scan comes first.",
    createCohortMenu(filters),
  );
  if (!entries.length)
    return setChildren(root, heading, createEmptyState("Nothing to review", "No such scan awaits review."));
  const windowing = new Windowing("Bone", signal);
  const [details, noticeContainer] = [createElement("div.case-details"), createElement("div")];
  const paneContainer = createElement("div.panes.equal-width");
  const rows = entries.map((entry, index) => createEntryRow(entry, () => enqueue(() => showEntry(index))));
  const casesByIndex = new Map(); // the current case, and the next one as a prefetch
  const changedIndices = []; // the undo stack
  let currentIndex;
  let lastAction = Promise.resolve();

  /** Runs the actions in order, so that a key press applies to the state that the previous one left. */
  function enqueue(action) {
    lastAction = lastAction.then(action).catch((error) => {
      if (!signal.aborted) setChildren(noticeContainer, createNotice("error", formatSentence(error.message)));
    });
  }

  function showEntry(index) {
    if (!entries[index]) return;
    currentIndex = index;
    for (const [caseIndex, reviewCase] of casesByIndex) {
      if (caseIndex === index || caseIndex === index + 1) continue;
      reviewCase.controller.abort();
      casesByIndex.delete(caseIndex);
    }
    for (const caseIndex of [index, index + 1])
      if (entries[caseIndex] && !casesByIndex.has(caseIndex))
        casesByIndex.set(caseIndex, new ReviewCase(entries[caseIndex].volume, windowing, signal));
    rows.forEach((row, rowIndex) =>
      setAttributes(row.firstChild, { "aria-current": rowIndex === index && "true" }),
    );
    rows[index].scrollIntoView({ block: "nearest" });
    setChildren(details, renderDetails(entries[index]));
    setChildren(noticeContainer);
    casesByIndex.get(index).attachTo(paneContainer);
  }

  async function sendCorrection(body) {
    const index = currentIndex;
    const path = `volumes/${entries[index].volume}/correction`;
    const result = await fetchJson(path, { method: "POST", body });
    const status = body.undo ? null : result.status;
    if (status && changedIndices.at(-1) !== index) changedIndices.push(index);
    entries[index].summary = result.summary;
    entries.forEach((entry, entryIndex) => {
      if (entryIndex === index) entry.status = status;
      else if (result.carried_to.includes(entry.volume)) entry.status = status && "corrected";
      rows[entryIndex].showStatus(entry.status);
    });
    setChildren(details, renderDetails(entries[index]));
    setChildren(
      noticeContainer,
      result.notes.length > 0 && createNotice("info", result.notes.map(formatSentence).join(" ")),
    );
    if (!body.accept) await casesByIndex.get(index).loadLines();
  }

  async function acceptEntry() {
    if (!entries[currentIndex].status) await sendCorrection({ accept: true });
    const isOpen = (entry) => !entry.status;
    const nextIndex = entries.findIndex((entry, index) => index > currentIndex && isOpen(entry));
    if (nextIndex >= 0) return showEntry(nextIndex);
    const loadButton = createElement(
      "button.borderless",
      { onclick: () => navigateTo("review", filters) },
      "Load what remains",
    );
    setChildren(noticeContainer, createNotice("done", "That was the last scan of this list.", loadButton));
  }

  /** Undoes the displayed scan's review, or else returns to the last reviewed scan and undoes that. */
  async function undoEntry() {
    while (changedIndices.length && !entries[changedIndices.at(-1)].status) changedIndices.pop();
    if (!entries[currentIndex].status) showEntry(changedIndices.at(-1));
    if (entries[currentIndex].status) await sendCorrection({ undo: true });
  }

  const commands = [
    { keys: ["Enter", "a"], text: "Accept", keyText: "Enter", needsImage: true, run: acceptEntry },
    {
      keys: ["ArrowUp"],
      text: "Names up",
      keyText: "↑",
      needsImage: true,
      run: () => sendCorrection({ shift: "up" }),
    },
    {
      keys: ["ArrowDown"],
      text: "Names down",
      keyText: "↓",
      needsImage: true,
      run: () => sendCorrection({ shift: "down" }),
    },
    { keys: ["u", "Backspace"], text: "Undo", keyText: "U", run: undoEntry },
    { keys: ["ArrowLeft"], text: "Back", keyText: "←", run: () => showEntry(currentIndex - 1) },
    { keys: ["ArrowRight"], text: "Skip", keyText: "→", run: () => showEntry(currentIndex + 1) },
  ];

  /** A verdict applies only to the scan that the user saw when giving it. */
  function runCommand({ needsImage, run }) {
    const seenIndex = casesByIndex.get(currentIndex).isShown ? currentIndex : null;
    enqueue(() => (!needsImage || seenIndex === currentIndex) && run());
  }

  function handleKeydown(event) {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const command = commands.find(({ keys }) => keys.includes(key));
    const isActivation = key === "Enter" && event.target.matches("a, button");
    if (!command || isActivation || !isViewerShortcut(event) || event.ctrlKey) return;
    event.preventDefault();
    if (!(event.repeat && command.needsImage)) runCommand(command);
  }
  addEventListener("keydown", handleKeydown, { signal });
  // A clicked link or button would keep the focus, and take Enter from Accept.
  document.activeElement.blur();
  root.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());

  const buttons = commands.map((command, index) =>
    createElement(
      "button",
      { class: !index && "primary", onclick: () => runCommand(command) },
      command.text,
      createElement("kbd", { "aria-hidden": "true" }, command.keyText),
    ),
  );
  setChildren(
    root,
    heading,
    createElement(
      "div.workspace",
      {},
      createElement(
        "div.card.queue",
        {},
        createElement("ol.scrolling", { "aria-label": "Scans to review" }, rows),
        noticeContainer,
      ),
      createElement(
        "div.image-area",
        {},
        details,
        paneContainer,
        createElement("div.toolbar", {}, createElement("div.actions", {}, buttons), windowing.control),
      ),
    ),
  );
  showEntry(0);
}

/** One volume's sections with its vertebrae named. It loads as soon as it is created. */
class ReviewCase extends EventTarget {
  controller = new AbortController();
  lines = [];
  rivalLines = [];
  #signal;
  #volumeId;
  #panes = [];
  #content = createLoadingState("Loading");
  #container = null;

  constructor(volumeId, windowing, viewSignal) {
    super();
    [this.#volumeId, this.#signal] = [volumeId, AbortSignal.any([viewSignal, this.controller.signal])];
    loadScan(volumeId, this.#signal).then(
      (scan) => {
        this.#panes = ["spine", "ribs"].map(
          (plane) => new LinePane(plane, scan, windowing, this.#signal, this),
        );
        this.#setContent(this.#panes.map((pane) => pane.element));
      },
      (error) => this.#setContent(createErrorState("No picture", error)),
    );
  }

  get isShown() {
    return this.#panes.length > 0 && this.#panes.every((pane) => pane.hasImage);
  }

  /** Reloads the lines, since a correction may have been carried over since the prefetch. */
  attachTo(container) {
    container.currentCase = this;
    this.#container = container;
    this.#setContent(this.#content);
    this.loadLines().catch(
      (error) => this.#signal.aborted || this.#setContent(createErrorState("No picture", error)),
    );
  }

  async loadLines() {
    const landmarks = await fetchJson(`scans/${this.#volumeId}/landmarks`, { signal: this.#signal });
    this.lines = landmarks
      .filter(({ landmark }) => isVertebra(landmark))
      .map(({ landmark, z_mm: z }) => ({
        key: landmark,
        z,
        text: formatLandmarkName(landmark),
        selected: landmark === "t12",
      }));
    this.dispatchEvent(new Event("change"));
  }

  #setContent(content) {
    this.#content = content;
    if (this.#container?.currentCase === this) setChildren(this.#container, content);
  }
}

function createCohortMenu(filters) {
  const names = [
    ...serverInfo.organs,
    ...Object.keys(serverInfo.regions),
    ...Object.keys(serverInfo.landmarks),
  ];
  const options = [...new Set([filters.touches ?? "", ...names, ""])].map((name) => [
    name,
    name
      ? `Scans that touch ${formatLandmarkName(name)}`
      : filters.covers
        ? `Scans that cover ${filters.covers}`
        : "All scans",
  ]);
  return createSelect(
    "Cohort",
    options.toSorted(([a], [b]) => Boolean(a) - Boolean(b)),
    filters.touches ?? "",
    (name) => navigateTo("review", { ...filters, covers: null, coverage: null, touches: name || null }),
  );
}

function formatReasons({ reasons, disagreement_mm: disagreementMm }) {
  return reasons.map((code) =>
    code === "disagreement"
      ? `${formatMm(disagreementMm)} from another series of its study`
      : formatReasonCode(code),
  );
}

function createEntryRow(entry, onclick) {
  const badge = createElement("span.badge", { hidden: true });
  const button = createElement(
    "button.entry",
    { onclick },
    createElement("strong", {}, formatScanTitle(entry)),
    createElement("span", {}, badge, formatReasons(entry).map(capitalizeText).join(". ")),
  );
  const showStatus = (status) => {
    setAttributes(badge, { hidden: !status, class: `badge ${status}` });
    badge.textContent = capitalizeText(status ?? "");
  };
  return Object.assign(createElement("li", {}, button), { showStatus });
}

function renderDetails(entry) {
  const reasons = formatReasons(entry).map((text) =>
    createElement("span.badge.partial", {}, capitalizeText(text)),
  );
  const annotateLink = createElement(
    "a",
    { href: buildRouteHash("annotate", { scan: entry.volume }) },
    "Annotate",
  );
  return [
    createElement("h2", {}, capitalizeText(entry.summary || "not placed")),
    reasons.length ? reasons : createElement("span.badge", {}, "No particular doubt"),
    entry.status && createElement(`span.badge.${entry.status}`, {}, capitalizeText(entry.status)),
    createElement(
      "p.hint.path",
      {},
      joinFields(formatScanTitle(entry), formatScanLocation(entry)),
      " · ",
      annotateLink,
    ),
  ];
}
