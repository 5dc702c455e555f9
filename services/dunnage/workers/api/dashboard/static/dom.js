// Building the page. Text only ever becomes text nodes and attribute values, never markup.

import { visible } from "./format.js";

export const $ = (id) => document.getElementById(id);

function made(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...present(children).map((child) => (typeof child === "string" ? visible(child) : child)));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("p.muted", {title: "…"}, "text", child)`. The attributes may be left out, and so are absent children. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return made(document.createElement(tag), { class: classes.join(" ") || undefined, ...attributes }, rest);
}

export const svg = (tag, attributes, ...children) =>
  made(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Gives a container these children. Focus stays on the control with the same `data-key`. */
export function fill(container, ...children) {
  const focused = container.contains(document.activeElement) ? document.activeElement : null;
  mend(container, h("div", children));
  if (focused && !focused.isConnected) refocus(container, focused.dataset.key);
}

/** Replaces only what differs, since a click or a selection is lost with the nodes that it began on. */
function mend(parent, model) {
  const [old, fresh] = [[...parent.childNodes], [...model.childNodes]];
  for (const extra of old.slice(fresh.length)) extra.remove();
  for (const [index, node] of fresh.entries()) {
    if (index >= old.length) parent.append(node);
    else if (node.isEqualNode(old[index])) continue;
    else if (node.cloneNode().isEqualNode(old[index].cloneNode())) mend(old[index], node);
    else old[index].replaceWith(node);
  }
}

export function refocus(container, key) {
  const same = [...container.querySelectorAll("[data-key]")].find((one) => one.dataset.key === key);
  (same ?? container).focus({ preventScroll: true });
}

/** `options` are pairs of value and text. */
export function offer(select, options, chosen) {
  fill(
    select,
    options.map(([value, text]) => h("option", { value }, text)),
  );
  if (select.value !== chosen) select.value = chosen;
}

/** A button that shows a node or a workload in the inspector. `place` tells it from a twin in its list. */
export const link = (kind, name, place = "") =>
  h(
    "button.name",
    { type: "button", "data-kind": kind, "data-name": name, "data-key": `${place}/${kind}/${name}` },
    name,
  );

const TONES = new Map([
  ...["running", "succeeded", "leading", "taken", "held", "Use"].map((word) => [word, "good"]),
  ...["pending", "planned", "closed", "obstacle", "waiting", "Avoid"].map((word) => [word, "warn"]),
  ...["unschedulable", "failed", "missing", "not ready", "over budget"].map((word) => [word, "bad"]),
  ...["evicting", "evicted", "unmet", "short", "uncovered"].map((word) => [word, "bad"]),
]);

export const pill = (word, text = word) => h(`span.pill.${TONES.get(word) ?? "plain"}`, text);

export const empty = (text) => h("p.empty", text);

/** A bar of one or two shares. The numbers stand beside it, so it is hidden from screen readers. */
export function meter(...shares) {
  const parts = shares.map((share) => {
    const part = h("i");
    part.style.width = `${(100 * Math.min(Math.max(share || 0, 0), 1)).toFixed(1)}%`;
    return part;
  });
  return h("div.meter", { "aria-hidden": "true" }, parts);
}

/** Each row starts with its heading. `numeric` lists the columns that are aligned right. */
export function table(classes, titles, rows, numeric = []) {
  // A narrow screen shows each cell with its title.
  const titleOf = (column, scope) => (!scope && typeof titles[column] === "string" ? titles[column] : undefined);
  const cell = (tag, content, column, scope) =>
    h(tag + (numeric.includes(column) ? ".number" : ""), { scope, "data-title": titleOf(column, scope) }, content);
  const body = (content, column) =>
    column ? cell("td", content, column) : cell("th", content, column, "row");
  return h(
    `table${classes}`,
    h(
      "thead",
      h(
        "tr",
        titles.map((title, column) => cell("th", title, column, "col")),
      ),
    ),
    h(
      "tbody",
      rows.map((row) => h("tr", row.map(body))),
    ),
  );
}
