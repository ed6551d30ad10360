// HTTP client for the daemon's API.

import { showDialog } from "./dom.js";

const DEFAULT_TIMEOUT_MS = 8000;
export const MODEL_LOAD_TIMEOUT_MS = 60_000; // for a command that may load a model

class ApiError extends Error {}

/** GET `path`, or POST `body` to it as JSON, and return the parsed response. Throws `ApiError` on an error status. */
export async function fetchJson(path, body, timeoutMs = DEFAULT_TIMEOUT_MS) {
  const postOptions = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, { ...postOptions, signal: AbortSignal.timeout(timeoutMs) });
  if (response.status === 401) location.reload(); // the server responds with the sign-in form
  const responseBody = await response.json();
  if (!response.ok) throw new ApiError(responseBody.error);
  return responseBody;
}

/** Run `action`, and show any error in a dialog. Resolves to true on success. */
export async function runWithErrorDialog(action) {
  try {
    await action();
    return true;
  } catch (error) {
    if (error instanceof ApiError) showDialog("That was not done", error.message);
    else showDialog("The sorter did not answer", "Check whether it was done before you try again.");
    return false;
  }
}

export const sendCommand = (path, body, timeoutMs) => runWithErrorDialog(() => fetchJson(path, body, timeoutMs));

/** Call `callback` every `intervalMs` while the page is visible. Calls never overlap, so a slow client polls less often. */
export async function startPolling(intervalMs, callback) {
  for (;;) {
    const intervalElapsed = new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (!document.hidden) await callback().catch(() => {}); // the staleness timer in main.js reports a lost connection
    await intervalElapsed;
  }
}
