// CT window presets. Images contain HU values, so a preset is applied without a server request.

import { getCurrentRoute, updateRouteParams } from "../router.js";
import { isViewerShortcut } from "./keyboard.js";
import { createToggleGroup } from "./layout.js";

// [level, width] in HU
const PRESETS = { "Soft tissue": [40, 400], Lung: [-600, 1500], Bone: [450, 1600], Brain: [40, 80] };
const MIN_HU = -1024;

export class Windowing extends EventTarget {
  #lookupTable = new Uint32Array(4096);

  /**
   * Applies the route's `window` parameter, or else `defaultPreset`. Keys 1 to 4 select a preset until
   * `signal` aborts.
   */
  constructor(defaultPreset, signal) {
    super();
    const [presetNames, { window: requestedPreset }] = [Object.keys(PRESETS), getCurrentRoute().params];
    const preset = presetNames.includes(requestedPreset) ? requestedPreset : defaultPreset;
    this.control = createToggleGroup(
      "Window",
      presetNames.map((name) => [name, name]),
      preset,
      (name) => {
        this.#applyPreset(name);
        updateRouteParams({ window: name });
      },
    );
    this.#applyPreset(preset);
    const handleKeydown = (event) =>
      isViewerShortcut(event) &&
      !event.ctrlKey &&
      presetNames[event.key - 1] &&
      this.control.selectOption(presetNames[event.key - 1]);
    addEventListener("keydown", handleKeydown, { signal });
  }

  drawImage(canvas, { hu, rows, columns }) {
    const imageData = new ImageData(columns, rows);
    const [pixels, lookupTable] = [new Uint32Array(imageData.data.buffer), this.#lookupTable];
    for (let i = 0; i < hu.length; i++) pixels[i] = lookupTable[hu[i] - MIN_HU];
    if (canvas.width !== columns || canvas.height !== rows)
      Object.assign(canvas, { width: columns, height: rows });
    canvas.getContext("2d").putImageData(imageData, 0, 0);
  }

  #applyPreset(name) {
    const [level, width] = PRESETS[name];
    const bytes = new Uint8ClampedArray(this.#lookupTable.buffer).fill(255);
    for (let i = 0; i < this.#lookupTable.length; i++) {
      bytes.fill(255 * ((i + MIN_HU - level) / width + 0.5), 4 * i, 4 * i + 3);
    }
    this.dispatchEvent(new Event("change"));
  }
}
