// Drop zone that uploads files, directories and zip archives, from drag and drop or a file input.

import { uploadFiles } from "../api.js";
import { createElement, setAttributes, setChildren } from "../dom.js";
import { formatByteSize, formatCount, formatDuration, formatSentence } from "../format.js";
import { getCurrentRoute, navigateTo, replaceScanParam } from "../router.js";
import { serverInfo } from "../server-info.js";
import { createSkippedFileList } from "./scan-warnings.js";
import { createIcon, createNotice } from "./status.js";

const NON_CT_REASONS = ["not-a-scan", "not-ct"];
const zonesByName = new Map(); // zones persist across views, so re-rendering does not lose an upload

const getOrCreateZone = (name) =>
  zonesByName.get(name) ?? zonesByName.set(name, new DropZone(name)).get(name);

/** Returns the element of zone `name`, which is "VIEW/PARAM": the route parameter that its uploads fill. */
export const attachDropZone = (name, signal) => getOrCreateZone(name).attachToView(signal);

/** Uploads the files in `dataTransfer` through zone `name`. Returns whether that zone is in the document. */
export function uploadDroppedFiles(name, dataTransfer) {
  getOrCreateZone(name).startUpload(collectDroppedFiles(dataTransfer));
  return getOrCreateZone(name).element.isConnected;
}

class DropZone {
  element = createElement("div.drop", {
    ondragover: () => this.element.classList.add("drag-over"),
    ondragleave: () => this.element.classList.remove("drag-over"),
    ondrop: () => this.element.classList.remove("drag-over"),
  });
  #view;
  #param;
  #uploadController = null; // non-null only during an upload

  constructor(name) {
    [this.#view, this.#param] = name.split("/");
  }

  attachToView(signal) {
    if (!this.element.firstChild) this.#renderPrompt();
    signal.addEventListener("abort", () => {
      // Clear any error message when the user leaves the view.
      if (!this.#uploadController && getCurrentRoute().view !== this.#view) this.#renderPrompt();
    });
    return this.element;
  }

  /** Cancels the zone's running upload, if any. */
  async startUpload(filesPromise) {
    this.#uploadController?.abort();
    const uploadController = (this.#uploadController = new AbortController());
    const title = createElement("h2", { role: "status" }, "Reading the files…");
    const [progressBar, detail] = [createElement("progress", { "aria-label": "Upload" }), createElement("p")];
    const cancelButton = createElement("button", { onclick: () => uploadController.abort() }, "Cancel");
    setChildren(this.element, title, progressBar, detail, cancelButton);
    const onProgress = (fraction) => {
      title.textContent = fraction < 1 ? "Uploading…" : "Locating…";
      setAttributes(progressBar, { value: fraction < 1 && fraction });
    };
    try {
      const files = await filesPromise;
      const byteCount = files.reduce((sum, [, file]) => sum + file.size, 0);
      detail.textContent = `${formatCount(files.length, "file")}, ${formatByteSize(byteCount)}`;
      validateUploadLimits(files.length, byteCount);
      uploadController.signal.throwIfAborted();
      onProgress(0);
      const { scans, skipped } = await uploadFiles(files, onProgress, uploadController.signal);
      this.#renderPrompt(!scans.length && renderNoScanError(skipped));
      if (scans.length) this.#openScan(selectBestScan(scans).scan);
    } catch (error) {
      if (uploadController === this.#uploadController)
        this.#renderPrompt(!uploadController.signal.aborted && formatSentence(error.message));
    }
  }

  /** If the user has opened another view or scan meanwhile, the upload is only listed. */
  #openScan(scanId) {
    const { view, params } = getCurrentRoute();
    if (view === this.#view && !params[this.#param])
      navigateTo(view, replaceScanParam(params, this.#param, scanId));
  }

  #renderPrompt(errorContent) {
    this.#uploadController = null;
    const createFileInput = (text, attributes) => {
      const input = createElement("input", { type: "file", multiple: true, hidden: true, ...attributes });
      input.onchange = () =>
        this.startUpload([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      return [
        createElement("button", { class: !attributes && "primary", onclick: () => input.click() }, text),
        input,
      ];
    };
    setChildren(
      this.element,
      createIcon("upload"),
      createElement("h2", {}, "Drop a slice, a folder or a zip"),
      createElement("p", {}, "DICOM, NIfTI, NRRD or MetaImage"),
      createElement(
        "div.actions",
        {},
        createFileInput("Choose files"),
        createFileInput("Choose a folder", { webkitdirectory: true }),
      ),
      createElement(
        "p.hint",
        {},
        `The server deletes an upload after ${formatDuration(serverInfo.limits.idle_s)} without use.`,
      ),
      errorContent && createNotice("error", errorContent),
    );
  }
}

/** Returns the scan with the most slices, preferring scans with status "located". */
function selectBestScan(scans) {
  const locatedScans = scans.filter((scan) => scan.status === "located");
  return (locatedScans.length ? locatedScans : scans).toSorted(
    (a, b) => b.slices.length - a.slices.length,
  )[0];
}

function renderNoScanError(skipped) {
  const hasNoCt = skipped.every(({ reason }) => NON_CT_REASONS.includes(reason));
  return [
    createElement("strong", {}, hasNoCt ? "No CT scan was found" : "No scan could be used"),
    createSkippedFileList(skipped),
  ];
}

function validateUploadLimits(fileCount, byteCount) {
  const { upload_files: maxFileCount, upload_bytes: maxByteCount } = serverInfo.limits;
  if (!fileCount) throw new Error("There are no files in that");
  if (fileCount > maxFileCount || byteCount > maxByteCount) {
    throw new Error(
      `An upload holds at most ${formatCount(maxFileCount, "file")} and ${formatByteSize(maxByteCount)}. For more, use ctloc index`,
    );
  }
}

async function collectDroppedFiles(dataTransfer) {
  const items = [...dataTransfer.items].filter((item) => item.kind === "file");
  const fileLists = items.map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? listFilesRecursively(entry) : [[file.name, file]];
  });
  return (await Promise.all(fileLists)).flat();
}

async function listFilesRecursively(entry) {
  if (entry.isFile) return [[entry.fullPath, await new Promise((...callbacks) => entry.file(...callbacks))]];
  const [reader, files] = [entry.createReader(), []];
  // `readEntries` returns about 100 entries per call, and an empty batch at the end.
  for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length;) {
    files.push(await Promise.all(batch.map(listFilesRecursively)));
  }
  return files.flat(2);
}
