// Requests to the server, with the API key. Paths are relative, so the page also works under a proxy's prefix.

import { byId } from "./dom.js";

const KEY_ITEM = "ninfer-api-key";
const PATIENCE_MS = 10_000; // for a request that the user cannot stop

let asking = null;

export async function getJson(path) {
  return (await request(path, {})).json();
}

/** Yields each event of a stream as an object. Throws if one is an error, or if the stream is cut short. */
export async function* postForEvents(path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let whole = false;
  for (let text; (text = (await reader.read().catch(() => ({}))).value) !== undefined; ) {
    const lines = (unfinished + text).split("\n");
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      whole = data === "[DONE]";
      if (whole) break;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  if (!whole) throw new Error("The connection to the server was lost.");
}

async function request(path, options) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${asBytes(key)}` }) };
  const signal = options.signal ?? AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(path, { ...options, headers, signal }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (response.status !== 401) {
    throw new Error(`${body?.error?.message ?? response.statusText} (HTTP ${response.status})`);
  }
  if (key === sessionStorage.getItem(KEY_ITEM)) await (asking ??= askForKey(key !== null));
  return request(path, options);
}

/** A header holds bytes, and the server compares those of the key's UTF-8. */
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function askForKey(refused) {
  const [dialog, input] = [byId("key-dialog"), byId("key")];
  byId("key-refusal").hidden = !refused;
  do {
    dialog.showModal();
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  } while (!input.value);
  sessionStorage.setItem(KEY_ITEM, input.value);
  input.value = "";
  asking = null;
}
