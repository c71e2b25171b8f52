// Pane that displays a coronal or sagittal section, with overlay lines that mark levels.

import { fetchImage } from "../api.js";
import { capitalizeText } from "../format.js";
import { Pane } from "./pane.js";
import { clampValue } from "./scan.js";

const STEP_MM = 2.5;

export class SectionPane extends Pane {
  #scan;
  #plane;
  #signal;
  #params = {};
  #widthMm = null;
  #isLoading = false;

  /** `plane` is "coronal" or "sagittal", which can be moved, or "spine" or "ribs". */
  constructor(plane, scan, windowing, signal) {
    super(capitalizeText(plane), ["coronal", "ribs"].includes(plane) ? "RL" : "AP", windowing);
    [this.#scan, this.#plane, this.#signal] = [scan, plane, signal];
    if (["coronal", "sagittal"].includes(plane))
      this.bindScrollInput((stepCount) => this.#movePlane(stepCount), true);
    if (scan.lastIndex > 0) this.updateSection({});
    else this.showMessage("One slice", `A ${plane} view needs a series`);
  }

  /** The relative position of the plane (0 to 1), or undefined until the first image loads. */
  get planePosition() {
    return this.#params.at;
  }

  /** Reloads the image with new `params` (`at`, `slab_mm`). Updates during a request are coalesced. */
  async updateSection(params) {
    this.#params = { ...this.#params, ...params };
    if (this.#isLoading) return;
    this.#isLoading = true;
    this.setBusy(true);
    try {
      for (let sentParams; sentParams !== this.#params;) {
        sentParams = this.#params;
        const image = await fetchImage(`${this.#scan.path}/sections/${this.#plane}`, {
          params: sentParams,
          signal: this.#signal,
        });
        this.#params.at ??= image.planePosition;
        this.#widthMm = image.widthMm;
        this.showImage(image);
        this.setCaption(sentParams.slab_mm ? `${sentParams.slab_mm} mm slab` : "");
      }
    } catch (error) {
      this.showMessage("No picture", error.message);
    }
    this.#isLoading = false;
  }

  positionLine(line, z) {
    line.style.top = `${100 * this.getRelativeY(z)}%`;
  }

  /** Converts `z` to a vertical position, from 0 at the top of the image to 1 at the bottom. */
  getRelativeY(z) {
    const [bottomZ, topZ] = [this.#scan.z[0], this.#scan.z.at(-1)];
    return (topZ - z) / (topZ - bottomZ || 1);
  }

  /** Returns the z coordinate at the pointer, which may be outside the scan's range. */
  getPointerZ(event) {
    const frameRect = this.frame.getBoundingClientRect();
    const [bottomZ, topZ] = [this.#scan.z[0], this.#scan.z.at(-1)];
    return topZ - ((event.clientY - frameRect.top) / frameRect.height) * (topZ - bottomZ);
  }

  #movePlane(stepCount) {
    if (this.#widthMm)
      this.updateSection({ at: clampValue(this.#params.at - (stepCount * STEP_MM) / this.#widthMm, 0, 1) });
  }
}
