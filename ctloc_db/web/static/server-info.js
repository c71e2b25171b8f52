// The standard body, the atlas's organs and the server's limits. Each view reloads them, as organs are added.

import { fetchJson } from "./api.js";

export const serverInfo = {};

export async function loadServerInfo() {
  Object.assign(serverInfo, await fetchJson("about"));
}

export const isVertebra = (name) => /^[ctl]\d+$/.test(name);
