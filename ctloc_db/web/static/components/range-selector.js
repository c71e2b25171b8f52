// Selects a range in the syntax of `ctloc find`, by dragging on the body figure or with menus.

import { addDragListener, createElement, setChildren } from "../dom.js";
import { formatLandmarkName, formatMm } from "../format.js";
import { serverInfo } from "../server-info.js";
import { sortOrgansByLayer } from "./anatomy.js";
import { BodyFigure } from "./body-figure.js";
import { findNearestIndex } from "./scan.js";

const SNAP_DISTANCE_MM = 8; // a dragged endpoint within this distance snaps to a landmark
const GRAB_DISTANCE_MM = 20; // a pointerdown within this distance of an endpoint drags that endpoint

// An endpoint is a name or a numeric position. Only the server can resolve every name.
const isPosition = (endpoint) => /^[\d.]+$/.test(endpoint);
const getEndpointHeight = (endpoint) =>
  isPosition(endpoint) ? Number(endpoint) * serverInfo.body_height_mm : serverInfo.landmarks[endpoint];
const formatEndpoint = (endpoint) =>
  isPosition(endpoint) ? formatMm(getEndpointHeight(endpoint)) : formatLandmarkName(endpoint);
const sortByHeightDescending = (endpoints) =>
  endpoints.toSorted((a, b) => getEndpointHeight(b) - getEndpointHeight(a));

function snapToEndpoint(height) {
  const name = Object.keys(serverInfo.landmarks)[
    findNearestIndex(Object.values(serverInfo.landmarks), height)
  ];
  return Math.abs(serverInfo.landmarks[name] - height) <= SNAP_DISTANCE_MM
    ? name
    : (height / serverInfo.body_height_mm).toFixed(4);
}

export class RangeSelector {
  title = createElement("span");
  #bodyFigure = new BodyFigure();
  #endpoints; // in selection order, not sorted by height
  #endpointHeights = [];
  #needsFrame = false;

  /** `onSelect` is called with the range as a string, such as "t12:l3". */
  constructor(onSelect) {
    const emitRange = (endpoints) => onSelect([...new Set(endpoints)].join(":"));
    const createMenu = (label, onChange) =>
      createElement("select", {
        "aria-label": label,
        onchange: ({ target }) => target.value && onChange(target.value),
      });
    this.menus = {
      bodyPart: createMenu("Organ or region", (name) => emitRange([name])),
      from: createMenu("From", (endpoint) => emitRange(this.#endpoints.with(0, endpoint))),
      to: createMenu("To", (endpoint) => emitRange(this.#endpoints.with(1, endpoint))),
    };
    let anchor;
    const handleDrag = (event, downEvent) => {
      const height = this.#bodyFigure.getPointerHeight(event);
      const nearestIndex = findNearestIndex(this.#endpointHeights, height);
      if (event === downEvent)
        anchor = snapToEndpoint(
          Math.abs(this.#endpointHeights[nearestIndex] - height) <= GRAB_DISTANCE_MM
            ? this.#endpointHeights[1 - nearestIndex]
            : height,
        );
      this.setRange(sortByHeightDescending([anchor, snapToEndpoint(height)]).join(":"));
      this.renderResolvedRange({ heights_mm: this.#endpoints.map(getEndpointHeight).reverse() });
    };
    addDragListener(this.#bodyFigure.element, handleDrag, () => emitRange(this.#endpoints));
    const hint = createElement("p.hint", {}, "Drag over the body to choose a range");
    this.element = createElement("aside.card.range", {}, this.#bodyFigure.element, hint);
  }

  /** Updates the title and the menus to display `range`. */
  setRange(range) {
    const endpoints = range.split(":").map((endpoint) => endpoint.trim().toLowerCase());
    this.#endpoints = [endpoints[0], endpoints.at(-1)];
    this.title.textContent = [...new Set(sortByHeightDescending(endpoints).map(formatEndpoint))].join(" to ");
    const bodyParts = [...serverInfo.organs, ...Object.keys(serverInfo.regions)];
    const selectedBodyPart = endpoints.length === 1 && bodyParts.includes(endpoints[0]) ? endpoints[0] : "";
    const createOption = (value, selectedValue) =>
      createElement(
        "option",
        { value, selected: value === selectedValue },
        value ? formatEndpoint(value) : "Organ or region…",
      );
    setChildren(
      this.menus.bodyPart,
      createOption("", selectedBodyPart),
      Object.entries({ Organs: serverInfo.organs, Regions: Object.keys(serverInfo.regions) }).map(
        ([label, names]) =>
          createElement(
            "optgroup",
            { label },
            names.map((name) => createOption(name, selectedBodyPart)),
          ),
      ),
    );
    [this.menus.from, this.menus.to].forEach((menu, endpointIndex) => {
      const endpoint = this.#endpoints[endpointIndex];
      const names = [...new Set([...Object.keys(serverInfo.landmarks), endpoint])];
      setChildren(
        menu,
        sortByHeightDescending(names).map((name) => createOption(name, endpoint)),
      );
    });
  }

  /** Renders the heights and organs of a `GET range` response on the body figure. */
  renderResolvedRange({ heights_mm: heights, organs = [], regions_organs: regionOrgans = [] }) {
    this.#endpointHeights = heights ?? [];
    this.#bodyFigure.renderCoverage(heights ? [heights] : []);
    this.#bodyFigure.renderMarkers(...this.#endpointHeights.map((height) => ({ height, kind: "edge" })));
    this.#bodyFigure.highlightOrgan(null);
    this.#needsFrame = !heights && !sortOrgansByLayer(organs.map((name) => ({ name }))).length;
    this.#bodyFigure.renderOrgans([...new Set([...organs, ...regionOrgans])].map((name) => ({ name })));
  }

  /** Frames the median heights of `matches`, if the range is an organ that has no shape on the figure. */
  renderMatches(matches) {
    if (!this.#needsFrame || !matches.length) return;
    const [low, high] = [Math.min, Math.max].map((pickEnd) =>
      matches
        .map((match) => pickEnd(match.first_height_mm, match.last_height_mm))
        .sort((a, b) => a - b)
        .at(matches.length >> 1),
    );
    this.#bodyFigure.highlightOrgan({ low, high });
  }
}
