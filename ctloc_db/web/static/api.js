// HTTP API client. Every request sends the bearer token stored in sessionStorage.

const TOKEN_STORAGE_KEY = "ctloc-token";
const UNREACHABLE_MESSAGE = "The server does not answer. Is ctloc serve still running?";

export class ApiError extends Error {
  constructor(status, reason, message) {
    super(message);
    Object.assign(this, { status, reason });
  }
}

export const getToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY);
export const storeToken = (token) =>
  sessionStorage.setItem(TOKEN_STORAGE_KEY, token.replace(/[^\x21-\x7e]/g, ""));
export const getScanPath = (scanId) => `scans/${encodeURIComponent(scanId)}`;

/** Builds a query string from `params`. Omits null values, and repeats the key for each item of an array. */
export function buildQueryString(params) {
  const pairs = Object.entries(params ?? {}).flatMap(([name, value]) =>
    [value].flat().map((item) => [name, item]),
  );
  const queryString = new URLSearchParams(pairs.filter(([, value]) => value != null)).toString();
  return queryString && `?${queryString}`;
}

export async function sendRequest(path, { method = "GET", params, body, headers, signal } = {}) {
  const contentTypeHeader = body && { "Content-Type": "application/json" };
  let response;
  try {
    response = await fetch(`api/${path}${buildQueryString(params)}`, {
      method,
      headers: { Authorization: `Bearer ${getToken()}`, ...contentTypeHeader, ...headers },
      signal,
      body: JSON.stringify(body),
    });
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(0, "unavailable", UNREACHABLE_MESSAGE);
  }
  if (!response.ok) throw createApiError(response.status, await response.json().catch(() => null));
  return response;
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

/** Fetches a slice or section image, with pixel values in HU. */
export async function fetchImage(path, options) {
  const response = await sendRequest(path, options);
  const [rows, columns, widthMm, heightMm, planePosition] = [
    "Rows",
    "Columns",
    "Width-Mm",
    "Height-Mm",
    "At",
  ].map((name) => Number(response.headers.get(`X-${name}`)));
  return {
    rows,
    columns,
    widthMm,
    heightMm,
    planePosition,
    hu: new Int16Array(await response.arrayBuffer()),
  };
}

export async function downloadFile(path, params) {
  const response = await sendRequest(path, { params });
  const link = document.createElement("a");
  link.download = /filename="(.+)"/.exec(response.headers.get("Content-Disposition"))?.[1] ?? path;
  link.href = URL.createObjectURL(await response.blob());
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  return response;
}

/** Uploads `files`, an array of [path, File]. Uses XMLHttpRequest because fetch has no upload progress. */
export function uploadFiles(files, onProgress, signal) {
  const formData = new FormData();
  for (const [path, file] of files) formData.append("file", file, path);
  return new Promise((resolve, reject) => {
    const xhr = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    xhr.open("POST", "api/uploads");
    xhr.setRequestHeader("Authorization", `Bearer ${getToken()}`);
    xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    xhr.onload = () =>
      xhr.status < 300 ? resolve(xhr.response) : reject(createApiError(xhr.status, xhr.response));
    xhr.onerror = () => reject(new ApiError(0, "unavailable", UNREACHABLE_MESSAGE));
    xhr.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => xhr.abort());
    xhr.send(formData);
  });
}

function createApiError(status, body) {
  if (status === 401) dispatchEvent(new Event("unauthorized"));
  return new ApiError(status, body?.reason, body?.message ?? `The server answered with status ${status}.`);
}
