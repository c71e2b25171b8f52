// Pane that displays one image at its physical aspect ratio, with a caption and a layer for overlays.

import { createElement, setAttributes, setChildren } from "../dom.js";
import { formatSentence } from "../format.js";
import { consumeStepKey } from "./keyboard.js";

const WHEEL_DELTA_PER_STEP = 40; // a touchpad sends many small deltas, a mouse one large delta per notch
const DIM_DELAY_MS = 400;

export class Pane {
  #windowing;
  #image;
  #dimTimer = null;
  #canvas = createElement("canvas");
  #message = createElement("div.message", { role: "status" });
  #captionDetail = createElement("span.detail");

  /** `orientationLetters` labels the image's left and right edges, such as "RL". */
  constructor(title, orientationLetters, windowing) {
    this.#windowing = windowing;
    this.frame = createElement("div.frame", {}, this.#canvas);
    const orientationLabels = [...orientationLetters].map((letter) =>
      createElement("span.orientation", { "aria-hidden": "true" }, letter),
    );
    const caption = createElement("div.caption", {}, createElement("span", {}, title), this.#captionDetail);
    this.viewport = createElement("div.viewport", {}, this.frame);
    this.element = createElement(
      "div.pane",
      { role: "group", "aria-label": title },
      this.viewport,
      caption,
      orientationLabels,
      this.#message,
    );
    windowing.addEventListener("change", () => this.#image && windowing.drawImage(this.#canvas, this.#image));
    this.#showPlaceholder(createElement("span.spinner"));
    this.setBusy(true);
  }

  get hasImage() {
    return Boolean(this.#image);
  }

  showImage(image) {
    this.#image = image;
    this.#windowing.drawImage(this.#canvas, image);
    this.frame.style.setProperty("--aspect-ratio", image.widthMm / image.heightMm);
    this.element.classList.remove("no-image");
    setChildren(this.#message);
    this.setBusy(false);
  }

  /** Replaces the image with a message. */
  showMessage(title, text) {
    this.#showPlaceholder(createElement("strong", {}, title), createElement("p", {}, formatSentence(text)));
    this.setBusy(false);
  }

  /** While `isBusy`, the displayed image is stale, and is dimmed after `DIM_DELAY_MS`. */
  setBusy(isBusy) {
    setAttributes(this.element, { "aria-busy": `${isBusy}` });
    if (isBusy) {
      this.#dimTimer ??= setTimeout(() => this.element.classList.add("stale"), DIM_DELAY_MS);
    } else {
      clearTimeout(this.#dimTimer);
      this.#dimTimer = null;
      this.element.classList.remove("stale");
    }
  }

  setCaption(text) {
    this.#captionDetail.textContent = text;
  }

  /**
   * Calls `onStep(stepCount)` on wheel events, and on navigation keys while the pane has focus. If
   * `requiresShift` is true, keys apply only with Shift.
   */
  bindScrollInput(onStep, requiresShift = false) {
    let accumulatedDelta = 0;
    const onwheel = (event) => {
      if (event.ctrlKey) return;
      event.preventDefault();
      accumulatedDelta += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_DELTA_PER_STEP : event.deltaY;
      if (Math.abs(accumulatedDelta) < WHEEL_DELTA_PER_STEP) return;
      onStep(-Math.sign(accumulatedDelta));
      accumulatedDelta = 0;
    };
    const onkeydown = (event) => {
      const stepCount = (event.shiftKey || !requiresShift) && consumeStepKey(event);
      if (stepCount) onStep(stepCount);
    };
    setAttributes(this.element, { tabindex: 0, onwheel, onkeydown });
    return this;
  }

  #showPlaceholder(...content) {
    this.#image = null;
    this.element.classList.add("no-image");
    setChildren(this.#message, content);
  }
}
