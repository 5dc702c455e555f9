// What the reader has chosen to see. It is kept after the # of the address, so that a link shows the same.

export const PAGES = ["waiting", "notes", "quotas", "gangs", "reservations", "cover", "detail"];
const NAMES = ["fleet", "at", "span", "by", "shade", "order", "node", "workload", "find", ...PAGES];
const VALID = {
  at: (text) => !Number.isNaN(Date.parse(text)),
  order: (text) => text === "name" || text === "load",
  span: (text) => /^\d{1,9}$/.test(text),
  ...Object.fromEntries(PAGES.map((list) => [list, (text) => /^\d{1,9}$/.test(text)])),
};
const listeners = [];
let recording;

/** Each is a text, and empty by default. */
export const choices = {};

export const onChoice = (listener) => listeners.push(listener);

/** Opening or closing a node or a workload is a step in the browser's history. */
export function choose(changes) {
  const differs = (name) => name in changes && changes[name] !== choices[name];
  if (differs("node") || differs("workload")) {
    record();
    const next = { ...choices, detail: "", ...changes };
    history.pushState({ steps: stepsTaken() + 1 }, "", `#${written(next)}`);
    adopt({ detail: "", ...changes });
  } else adopt(changes);
}

/** Goes one step back, and says whether this page had one. */
export function stepBack() {
  if (!stepsTaken()) return false;
  record();
  history.back();
  return true;
}

const stepsTaken = () => history.state?.steps ?? 0;

function record() {
  clearTimeout(recording);
  const address = `#${written(choices)}`;
  // Writing the address may cancel a step back or forward that the browser has begun.
  if (address !== (location.hash || "#")) history.replaceState(history.state, "", address);
}

function adopt(changes) {
  Object.assign(choices, changes);
  // Browsers limit how often the address may change, and a slider would exceed that.
  clearTimeout(recording);
  recording = setTimeout(record, 200);
  for (const listener of listeners) listener(changes);
}

export const written = (values) =>
  String(new URLSearchParams(Object.entries(values).filter(([, value]) => value)));

function fromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const valid = (name, text) => (text && (VALID[name]?.(text) ?? true) ? text : "");
  return Object.fromEntries(NAMES.map((name) => [name, valid(name, given.get(name))]));
}

Object.assign(choices, fromAddress());
// `hashchange` would come too late: a pending `record` could first overwrite the new address.
addEventListener("popstate", () => adopt(fromAddress()));
