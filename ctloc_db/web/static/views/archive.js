// Archive view: selects a range, and lists the scans that cover it.

import { fetchJson, sendRequest } from "../api.js";
import {
  createHeading,
  createNavigationButton,
  createSelect,
  createToggleGroup,
} from "../components/layout.js";
import { createMatchTable } from "../components/match-table.js";
import { RangeSelector } from "../components/range-selector.js";
import {
  createCommandSnippet,
  createEmptyState,
  createErrorState,
  createLoadingState,
  createNotice,
} from "../components/status.js";
import { createElement, renderInlineCode, setChildren } from "../dom.js";
import { formatCount, formatPhase } from "../format.js";
import { createRequestSequence, setStale } from "../requests.js";
import { updateRouteParams } from "../router.js";
import { serverInfo } from "../server-info.js";

const PAGE_SIZE = 50;
const FILTER_NAMES = [
  "phase",
  "max_thickness_mm",
  "since",
  "until",
  "best_per_study",
  "small_view",
  "coverage",
];
const MODE_OPTIONS = [
  ["covers", "Covers all of it"],
  ["touches", "Touches it"],
];
const FIELD_OF_VIEW_OPTIONS = [
  ["", "Any field of view"],
  ["false", "No small views"],
  ["true", "Only small views"],
];
const COVERAGE_OPTIONS = [
  ["", "Organs whole"],
  ["unsure", "Organs perhaps cut"],
  ["partial", "Organs cut off"],
  ["unexamined", "Organs not sought yet"],
];
// Keyed by the suffix of the `Ctloc-*` response header that contains the scan count.
const EXCLUSION_FORMATTERS = {
  Unsure: (countText) => `Left out: ${countText} that may or may not show the whole organ.`,
  Unexamined: (countText) =>
    `Left out: ${countText} that the current model has not examined. Run \`ctloc model apply\`.`,
  Unknown: (countText) => `Left out: ${countText} whose phase is not known.`,
  Untagged: (countText) => `Left out: ${countText} of unknown date or thickness.`,
  Unranked: (countText) => `Ranked without kernel and image type: ${countText}. Run \`ctloc index\` again.`,
};

export async function renderArchiveView(root, params, signal) {
  const searchParams = {
    ...params,
    range: params.range || "t12:l3",
    mode: params.mode === "touches" ? "touches" : "covers",
  };
  const getFilters = () => Object.fromEntries(FILTER_NAMES.map((name) => [name, searchParams[name]]));
  const getFindParams = () => ({ [searchParams.mode]: searchParams.range, ...getFilters() });
  const updateSearch = (changes) => {
    Object.assign(searchParams, changes);
    searchArchive();
  };
  const rangeSelector = new RangeSelector((range) => updateSearch({ range, coverage: null }));
  const coverageSelect = createSelect("Coverage", COVERAGE_OPTIONS, null, (selectedValue) =>
    updateSearch({ coverage: selectedValue || null }),
  );
  const [totalLabel, exclusionContainer, noticeContainer] = [
    createElement("span", { role: "status" }),
    createElement("div"),
    createElement("div"),
  ];
  const resultContainer = createElement("div.card.scrolling", {}, createLoadingState("Searching"));
  const startRequest = createRequestSequence(signal);

  async function searchArchive(loadedMatches = []) {
    const [{ range, mode }, requestSignal] = [searchParams, startRequest()];
    const filters = getFilters();
    let resolvedRange = {};
    updateRouteParams(searchParams);
    rangeSelector.setRange(range);
    setChildren(noticeContainer);
    if (!loadedMatches.length) for (const element of [totalLabel, exclusionContainer]) setChildren(element);
    setStale(resultContainer, true);
    try {
      resolvedRange = await fetchJson("range", { params: { range }, signal: requestSignal });
      rangeSelector.renderResolvedRange(resolvedRange);
      coverageSelect.hidden = !(searchParams.coverage || (resolvedRange.organs.length && mode === "covers"));
      coverageSelect.value = searchParams.coverage ?? "";
      const findParams = { ...getFindParams(), after: loadedMatches.at(-1)?.volume, limit: PAGE_SIZE + 1 };
      const response = await sendRequest("find", { params: findParams, signal: requestSignal });
      const page = await response.json();
      const matches = [
        ...loadedMatches,
        ...(await addDownloadPlans(page.slice(0, PAGE_SIZE), range, requestSignal)),
      ];
      rangeSelector.renderMatches(matches);
      const moreButton =
        page.length > PAGE_SIZE &&
        createElement("button.load-more", { onclick: () => searchArchive(matches) }, "Show more");
      setChildren(
        resultContainer,
        matches.length
          ? createMatchTable(matches, range, rangeSelector.title.textContent, noticeContainer)
          : await createNoMatchState(mode, filters, requestSignal),
        moreButton,
      );
      totalLabel.textContent = `${moreButton ? "More than " : ""}${formatCount(matches.length, "scan")}`;
      if (!loadedMatches.length)
        setChildren(
          exclusionContainer,
          createExclusionNotice(response.headers, () => updateSearch({ coverage: "unsure" })),
        );
    } catch (error) {
      if (requestSignal.aborted) return;
      rangeSelector.renderResolvedRange(resolvedRange);
      for (const staleElement of [totalLabel, exclusionContainer]) setChildren(staleElement);
      setChildren(
        resultContainer,
        createErrorState(
          "The search failed",
          error,
          createElement("button", { onclick: () => searchArchive() }, "Try again"),
        ),
      );
    }
    setStale(resultContainer, false);
  }

  const { bodyPart: bodyPartMenu, from: fromMenu, to: toMenu } = rangeSelector.menus;
  const modeToggle = createToggleGroup("A scan", MODE_OPTIONS, searchParams.mode, (mode) =>
    updateSearch({ mode, coverage: null }),
  );
  const heading = createHeading(
    rangeSelector.title,
    totalLabel,
    createElement("div.actions", {}, bodyPartMenu, "From", fromMenu, "to", toMenu),
  );
  const filterBar = createElement(
    "div.filters",
    {},
    modeToggle,
    coverageSelect,
    createFilterControls(searchParams, updateSearch),
    createNavigationButton("Review these", () => ["review", getFindParams()], "borderless"),
  );
  coverageSelect.hidden = true;
  setChildren(
    root,
    createElement(
      "div.workspace",
      {},
      rangeSelector.element,
      createElement(
        "div.listing",
        {},
        heading,
        filterBar,
        exclusionContainer,
        noticeContainer,
        resultContainer,
      ),
    ),
  );
  await searchArchive();
}

function createFilterControls(searchParams, onChange) {
  const createField = (text, name, attributes) => {
    const onchange = ({ target }) => onChange({ [name]: target.value || null });
    return createElement(
      "label",
      {},
      text,
      createElement("input", { ...attributes, value: searchParams[name], onchange }),
    );
  };
  const bestPerStudyCheckbox = createElement("input", {
    type: "checkbox",
    checked: searchParams.best_per_study === "true",
    onchange: () => onChange({ best_per_study: bestPerStudyCheckbox.checked || null }),
  });
  const phaseOptions = [["", "Any phase"], ...serverInfo.phases.map((phase) => [phase, formatPhase(phase)])];
  return [
    createSelect("Phase", phaseOptions, searchParams.phase, (phase) => onChange({ phase: phase || null })),
    createSelect("Field of view", FIELD_OF_VIEW_OPTIONS, searchParams.small_view, (selectedValue) =>
      onChange({ small_view: selectedValue || null }),
    ),
    createElement("label", {}, bestPerStudyCheckbox, "Best of each study"),
    createField("Thickest, mm", "max_thickness_mm", { type: "number", min: 0, step: "any" }),
    createElement(
      "div.actions",
      {},
      createField("Since", "since", { type: "date" }),
      createField("until", "until", { type: "date" }),
    ),
  ];
}

async function addDownloadPlans(matches, range, signal) {
  if (!matches.length) return [];
  const plans = await fetchJson("fetch/plan", {
    params: { volume: matches.map(({ volume }) => volume), range },
    signal,
  });
  return matches.map((match) => ({ ...match, plan: plans.find(({ volume }) => volume === match.volume) }));
}

function createExclusionNotice(headers, onShowUnsure) {
  const lines = Object.entries(EXCLUSION_FORMATTERS).flatMap(([name, formatMessage]) => {
    const scanCount = Number(headers.get(`Ctloc-${name}`));
    const showButton =
      name === "Unsure" && createElement("button.borderless", { onclick: onShowUnsure }, "Show them");
    return scanCount
      ? [createElement("p", {}, renderInlineCode(formatMessage(formatCount(scanCount, "scan"))), showButton)]
      : [];
  });
  return lines.length > 0 && createNotice("warning", lines);
}

async function createNoMatchState(mode, filters, signal) {
  if (!(await fetchJson("scans", { params: { limit: 1 }, signal })).length) {
    const text = "Index a folder or a PACS, and its scans appear here.";
    return createEmptyState("The archive is empty", text, createCommandSnippet("ctloc index PATH_OR_URL"));
  }
  if (Object.values(filters).some(Boolean))
    return createEmptyState("No scan passes these filters", "Try fewer of them.");
  if (mode === "touches")
    return createEmptyState("No scan touches this range", "Try another part of the body.");
  return createEmptyState(
    "No scan covers this range",
    "Try a shorter range, or list the scans that touch it.",
  );
}
