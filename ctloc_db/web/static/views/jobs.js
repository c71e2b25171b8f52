// Jobs view: polls and displays the job queue, and the deliveries of the workers' routes.

import { fetchJson } from "../api.js";
import { createHeading, createTable, createToggleGroup } from "../components/layout.js";
import { createScanName } from "../components/scan-label.js";
import { createCommandSnippet, createEmptyState, createNotice } from "../components/status.js";
import { createElement, setChildren } from "../dom.js";
import {
  capitalizeText,
  formatCount,
  formatDuration,
  formatSentence,
  formatTimestamp,
  joinFields,
  parseTimestamp,
} from "../format.js";
import { createRequestSequence } from "../requests.js";
import { buildRouteHash, navigateTo, updateRouteParams } from "../router.js";

const JOB_STATES = ["waiting", "running", "failed", "done"];
// Keyed by the API's path.
const LISTS = {
  jobs: { states: JOB_STATES, createListTable: createJobTable, createEmptyList: createNoJobsState },
  deliveries: {
    states: ["waiting", "failed", "sent", "skipped"],
    createListTable: createDeliveryTable,
    createEmptyList: createNoDeliveriesState,
  },
};
const POLL_INTERVAL_MS = 3000;
const MAX_JOBS = 100;
const MAX_LISTED_ITEMS = 3;

export async function renderJobsView(root, params, signal) {
  const [tileContainer, errorContainer, listContainer] = [
    createElement("div.tiles"),
    createElement("div"),
    createElement("div.card.scrolling"),
  ];
  const showError = (error) =>
    error.name === "AbortError" ||
    setChildren(errorContainer, createNotice("error", formatSentence(error.message)));
  const listName = params.list === "deliveries" ? "deliveries" : "jobs";
  const { states, createListTable, createEmptyList } = LISTS[listName];
  let state = states.includes(params.state) ? params.state : null;
  const startRequest = createRequestSequence(signal);
  let renderedSnapshot;

  async function refreshJobs() {
    const requestSignal = startRequest();
    const [summaries, jobs] = await Promise.all([
      fetchJson("jobs/summary", { signal: requestSignal }),
      fetchJson(listName, { params: { state, limit: MAX_JOBS }, signal: requestSignal }),
    ]);
    setChildren(errorContainer);
    setChildren(tileContainer, createStateTiles(summaries));
    // Skip rendering an unchanged list, because replacing its elements loses the keyboard focus.
    const snapshot = JSON.stringify([state, jobs]);
    if (snapshot !== renderedSnapshot)
      setChildren(listContainer, jobs.length ? createListTable(jobs, retryJob) : createEmptyList(state));
    renderedSnapshot = snapshot;
  }

  const retryJob = (jobId) =>
    fetchJson(`jobs/${jobId}/retry`, { method: "POST" }).then(refreshJobs).catch(showError);
  const stateToggle = createToggleGroup(
    "State",
    [[null, "All"], ...states.map((name) => [name, capitalizeText(name)])],
    state,
    (selectedState) => {
      state = selectedState;
      updateRouteParams({ state });
      refreshJobs().catch(showError);
    },
  );
  const listOptions = Object.keys(LISTS).map((name) => [name, capitalizeText(name)]);
  const listToggle = createToggleGroup("List", listOptions, listName, (list) => navigateTo("jobs", { list }));
  const schedulePoll = () =>
    signal.aborted ||
    setTimeout(
      () => (document.hidden ? schedulePoll() : refreshJobs().catch(showError).then(schedulePoll)),
      POLL_INTERVAL_MS,
    );
  await refreshJobs();
  setChildren(
    root,
    createHeading(
      "Jobs",
      `The queue, and the newest ${MAX_JOBS} ${listName}. This page keeps itself up to date.`,
      listToggle,
      stateToggle,
    ),
    tileContainer,
    errorContainer,
    listContainer,
  );
  schedulePoll();
}

function createStateTiles(summaries) {
  const sumField = (key) => summaries.reduce((total, summary) => total + summary[key], 0);
  // `longest_wait_s` is null if no job of that kind is due.
  const waitTimes = summaries.map((summary) => summary.longest_wait_s).filter((seconds) => seconds != null);
  const idleMessage = sumField("waiting") ? "None is due yet" : "Nothing to do";
  const details = {
    waiting: waitTimes.length ? `The longest for ${formatDuration(Math.max(...waitTimes))}` : idleMessage,
    running: waitTimes.length && !sumField("running") ? "Is ctloc worker running?" : "Now",
    failed: `${sumField("failed_last_hour")} in the last hour`,
    done: `${sumField("done_last_hour")} in the last hour`,
  };
  const renderTileContent = (state) => [
    createElement("h3", {}, state),
    createElement("strong", {}, sumField(state).toLocaleString("en")),
    createElement("span.hint", {}, details[state]),
  ];
  return JOB_STATES.map((state) =>
    createElement("div.card.tile", { "data-state": state }, renderTileContent(state)),
  );
}

function createNoJobsState(state) {
  if (state)
    return createEmptyState(
      `No job is ${state === "failed" ? "marked as failed" : state}`,
      "Choose another state to see the rest.",
    );
  return createEmptyState(
    "The queue is empty",
    "Queue a folder, and let workers index it.",
    createCommandSnippet("ctloc index --queue PATH && ctloc worker"),
  );
}

/** Lists the files that a job failed on, relative to its source. */
function formatFiles({ files, source }) {
  const names = files.map((file) => (file.startsWith(`${source}/`) ? file.slice(source.length + 1) : file));
  const hiddenCount = names.length - MAX_LISTED_ITEMS;
  return `${names.slice(0, MAX_LISTED_ITEMS).join(", ")}${hiddenCount > 0 ? ` and ${hiddenCount} more` : ""}`;
}

function createNoDeliveriesState(state) {
  if (state)
    return createEmptyState(`No delivery is marked as ${state}`, "Choose another state to see the rest.");
  const text = "A worker with routes delivers the scans that it indexes.";
  return createEmptyState("No deliveries yet", text, createCommandSnippet("ctloc worker --routes FILE.toml"));
}

const createVolumeLink = (volumeId) =>
  createElement(
    "a.name",
    { href: buildRouteHash("locate", { scan: volumeId }) },
    createScanName({ volume: volumeId }),
  );
const isBackingOff = (job) =>
  job.state === "waiting" && job.attempts > 0 && parseTimestamp(job.due_at) > Date.now();
const renderNextAttempt = (job) =>
  isBackingOff(job) && createElement("p.hint", {}, `Next attempt: ${formatTimestamp(job.due_at, "medium")}`);
const STATE_COLUMN = [
  "State",
  (job) => createElement(`span.badge.${job.state}`, {}, capitalizeText(job.state)),
];

/** Returns the last columns, which jobs and deliveries share. */
const listQueueColumns = (onRetry) => [
  ["Attempts", (job) => job.attempts, "number"],
  ["Queued", (job) => formatTimestamp(job.queued_at), "number"],
  [
    "",
    (job) =>
      job.job != null &&
      (job.state === "failed" || isBackingOff(job)) &&
      createElement("button.borderless", { onclick: () => onRetry(job.job) }, "Retry"),
    "buttons",
  ],
];

function createDeliveryTable(deliveries, onRetry) {
  const renderResult = (delivery) => [
    delivery.message && createElement("p", {}, formatSentence(delivery.message)),
    delivery.sent_at &&
      createElement(
        "p",
        {},
        joinFields(
          delivery.slice_count && formatCount(delivery.slice_count, "slice"),
          formatTimestamp(delivery.sent_at),
        ),
      ),
    delivery.resend && createElement("p.hint", {}, "Sent again, as the series has changed"),
    renderNextAttempt(delivery),
  ];
  const columns = [
    ["Route", ({ route, kind }) => [route, createElement("span.hint", {}, kind)], "stacked path"],
    STATE_COLUMN,
    ["Scan", ({ volume }) => volume != null && createVolumeLink(volume)],
    ["Result", renderResult],
  ];
  return createTable([...columns, ...listQueueColumns(onRetry)], deliveries);
}

function createJobTable(jobs, onRetry) {
  const renderResult = (job) => [
    job.message && createElement("p", {}, formatSentence(job.message)),
    job.files.length > 0 && createElement("p.hint.path", {}, formatFiles(job)),
    renderNextAttempt(job),
    job.volumes.slice(0, MAX_LISTED_ITEMS).map(createVolumeLink),
    job.volumes.length > MAX_LISTED_ITEMS && `and ${job.volumes.length - MAX_LISTED_ITEMS} more`,
  ];
  const columns = [
    ["Job", (job) => job.job],
    ["Kind", (job) => capitalizeText(job.kind)],
    STATE_COLUMN,
    ["Source", (job) => job.source, "path"],
    ["Result", renderResult],
  ];
  return createTable([...columns, ...listQueueColumns(onRetry)], jobs);
}
