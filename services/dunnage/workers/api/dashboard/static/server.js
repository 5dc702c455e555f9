// Asking the server, again and again. The token travels in a header and nowhere else.

import { written } from "./choices.js";

const TOKEN = "dunnage-token";
const INTERVAL_MS = 1500;
// A slow answer is followed by a rest this many times as long.
const REST_FACTOR = 3;
const MAX_REST_MS = 10_000;

export class Locked extends Error {}

/** A request's answer is of no use any more. It is also the reason with which to abort one. */
export class Unwanted extends Error {}

export function useToken(token) {
  // A header holds bytes.
  sessionStorage.setItem(TOKEN, String.fromCharCode(...new TextEncoder().encode(token.trim())));
}

export async function ask(path, parameters = {}, seconds = 10, request = new AbortController()) {
  const limit = setTimeout(() => request.abort(), seconds * 1000);
  const token = sessionStorage.getItem(TOKEN);
  let response, body;
  try {
    response = await fetch(`${path}?${written(parameters)}`, {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: request.signal,
    });
    body = await response.json();
  } catch {
    if (request.signal.reason instanceof Unwanted) throw request.signal.reason;
    throw new Error(
      response ? `the server answered with the status ${response.status}` : "the server does not answer",
    );
  } finally {
    clearTimeout(limit);
  }
  if (token !== sessionStorage.getItem(TOKEN)) throw new Unwanted();
  if (response.status === 401) throw new Locked();
  if (!response.ok) throw new Error(body.error);
  return body;
}

/** Runs a task for ever, one run at a time and only while the page is seen. Gives a way to run it at once. */
export function repeat(task, interval = INTERVAL_MS) {
  let due = false;
  let wake = () => {};
  const hurry = () => {
    due = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry);
  (async () => {
    for (;;) {
      const began = performance.now();
      due = false;
      if (!document.hidden) await task();
      const rest = Math.max(interval, Math.min(REST_FACTOR * (performance.now() - began), MAX_REST_MS));
      if (due) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, rest);
      });
    }
  })();
  return hurry;
}
