// The heat map of the nodes: its controls, its cursor for mouse and keyboard, and the same in words.

import { PACK, arrange, bandOf, boxOf, groupName, indexAt, paint } from "./cells.js";
import { choices, choose } from "./choices.js";
import { $, fill, offer, table } from "./dom.js";
import { number, resourceName } from "./format.js";
import { inspect } from "./inspector.js";

// More cells than this are only noise in the order of their names.
const MOST_BY_NAME = 200;
const CONDITIONS = { n: "not ready", o: "over budget", c: "closed" };

const canvas = $("map");
// The cells are painted here once for each change, so that moving the cursor costs only a copy.
const picture = document.createElement("canvas");
let map, grid;
// A name, so that it stays on its node when others come and go.
let cursor = null;

const grouping = () => choices.by.replace(/^label:/, "") || "pool";

export function showMap(fresh) {
  $("order").value = choices.order || (fresh.names.length > MOST_BY_NAME ? "load" : "name");
  map = $("order").value === "load" ? byLoad(fresh) : fresh;
  const including = (options, value, text) =>
    options.some(([one]) => one === value) ? options : [...options, [value, text]];
  const labels = map.labels.map((key) => [`label:${key}`, `label ${key}`]);
  offer($("by"), including([["", "pool"], ["zone", "zone"], ...labels], choices.by, grouping()), choices.by);
  const resources = map.totals.map(({ name }) => [`resource:${name}`, resourceName(name)]);
  const shades = [["", "fullest resource"], ...resources, ["pack", "pack-left state"]];
  offer($("shade"), including(shades, choices.shade, choices.shade), choices.shade);
  redrawMap();
  showGroups();
}

/** In each group, nodes in trouble come first, and then each pack-left state from full to empty. */
function byLoad({ names, use, pack, condition, ...rest }) {
  const groupOf = rest.groups.flatMap((group, place) => Array(group.count).fill(place));
  const rank = names.map((_, index) => 4 * "noc-".indexOf(condition[index]) + "UAD-".indexOf(pack[index]));
  const order = [...names.keys()].sort(
    (a, b) => groupOf[a] - groupOf[b] || rank[a] - rank[b] || use[b] - use[a],
  );
  const ordered = (values) => order.map((index) => values[index]);
  return {
    ...rest,
    names: ordered(names),
    use: ordered(use),
    pack: ordered(pack).join(""),
    condition: ordered(condition).join(""),
  };
}

export function redrawMap() {
  const width = $("map-frame").clientWidth;
  if (!map || !width) return;
  const byPack = choices.shade === "pack";
  canvas.closest("section").classList.toggle("by-pack", byPack);
  grid = arrange(map.groups, width);
  // The page does not jump up and down as a small fleet grows and shrinks.
  const height = Math.max(grid.height, 200);
  canvas.style.height = `${height}px`;
  for (const one of [canvas, picture]) {
    [one.width, one.height] = [width, height].map((length) => Math.round(length * devicePixelRatio));
    one.getContext("2d").scale(devicePixelRatio, devicePixelRatio);
  }
  paint(picture.getContext("2d"), grid, map, { by: grouping(), byPack });
  showCursor();
}

function showCursor() {
  const pen = canvas.getContext("2d");
  const size = [canvas.width / devicePixelRatio, canvas.height / devicePixelRatio];
  pen.clearRect(0, 0, ...size);
  pen.drawImage(picture, 0, 0, ...size);
  pen.strokeStyle = getComputedStyle(canvas).color;
  pen.lineWidth = 2;
  const [at, chosen] = [cursor, choices.node].map((name) => map.names.indexOf(name));
  for (const index of [at, chosen].filter((one) => one >= 0)) {
    const [x, y, width, height] = boxOf(grid, index);
    pen.beginPath();
    pen.roundRect(x - 2, y - 2, width + 4, height + 4, height / 7);
    pen.stroke();
  }
  const hint = map.names.length
    ? "Point at a node, or use the arrow keys. Click or Enter shows it."
    : "The fleet has no nodes.";
  fill($("readout"), at < 0 ? hint : inWords(at));
}

function inWords(index) {
  const [use, pack] = [map.use[index], PACK[map.pack[index]]];
  const facts = [
    use >= 0 && `${use}% reserved`,
    pack && `pack-left ${pack}`,
    CONDITIONS[map.condition[index]],
  ];
  return [map.names[index], groupName(bandOf(grid, index), grouping()), ...facts].filter(Boolean).join(" · ");
}

function showGroups() {
  let first = 0;
  const rows = map.groups.map((group) => {
    const part = (values) => values.slice(first, first + group.count);
    const counts = (values, signs) =>
      Object.keys(signs).map((sign) => number(part(values).split(sign).length - 1));
    const uses = part(map.use).filter((use) => use >= 0);
    const mean = uses.length ? `${Math.round(uses.reduce((total, use) => total + use) / uses.length)}%` : "–";
    const row = [
      groupName(group, grouping()),
      number(group.count),
      mean,
      ...counts(map.pack, PACK),
      ...counts(map.condition, CONDITIONS),
    ];
    first += group.count;
    return row;
  });
  const titles = [
    "Group",
    "Nodes",
    "Mean reserved",
    ...Object.values(PACK),
    "Not ready",
    "Over budget",
    "Closed",
  ];
  fill($("groups"), table(".groups", titles, rows, [...titles.keys()].slice(1)));
}

/** The node that a key leads to, or undefined for any other key. */
function stepFrom(index, key) {
  const band = bandOf(grid, index);
  const [above, below] = [-1, 1].map((offset) => grid.bands[grid.bands.indexOf(band) + offset]);
  const column = (index - band.first) % grid.columns;
  const last = (one) => one.first + one.count - 1;
  const lastRow = (one) => last(one) - ((one.count - 1) % grid.columns);
  const within = (one, wanted) => (one ? Math.min(wanted(one), last(one)) : index);
  return {
    ArrowLeft: Math.max(index - 1, 0),
    ArrowRight: Math.min(index + 1, map.names.length - 1),
    ArrowUp:
      index - grid.columns >= band.first
        ? index - grid.columns
        : within(above, (one) => lastRow(one) + column),
    ArrowDown:
      index < lastRow(band)
        ? within(band, () => index + grid.columns)
        : within(below, (one) => one.first + column),
    PageUp: (above ?? band).first,
    PageDown: below?.first ?? last(band),
    Home: 0,
    End: map.names.length - 1,
  }[key];
}

function moveTo(index) {
  cursor = map.names[index] ?? null;
  showCursor();
}

function announce(index) {
  moveTo(index);
  fill($("spoken"), inWords(index));
  const [, y, , height] = boxOf(grid, index);
  const top = canvas.getBoundingClientRect().top + y;
  const ceiling = Math.max(document.querySelector("header").getBoundingClientRect().bottom, 0);
  scrollBy(0, Math.min(top - ceiling - 30, 0) + Math.max(top + height + 40 - innerHeight, 0));
}

const cursorIndex = () => Math.max(map.names.indexOf(cursor), 0);

canvas.addEventListener("keydown", (event) => {
  if (!map.names.length || event.altKey || event.ctrlKey || event.metaKey) return;
  const next = stepFrom(cursorIndex(), event.key);
  if (event.key === "Enter" || event.key === " ") inspect("node", map.names[cursorIndex()]);
  else if (next === undefined) return;
  else announce(next);
  event.preventDefault();
});

canvas.addEventListener(
  "focus",
  () => map.names.length && canvas.matches(":focus-visible") && announce(cursorIndex()),
);
canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => moveTo(indexAt(grid, offsetX, offsetY)));
canvas.addEventListener("pointerleave", () => moveTo(-1));
canvas.addEventListener("click", ({ offsetX, offsetY }) => {
  const index = indexAt(grid, offsetX, offsetY);
  if (index >= 0) inspect("node", map.names[index]);
});

for (const choice of ["by", "shade", "order"]) {
  $(choice).addEventListener("change", ({ target }) => choose({ [choice]: target.value }));
}
addEventListener("resize", redrawMap);
// Drawing changes the frame's height, which an observer's own call may not do.
new ResizeObserver(() => {
  if ($("map-frame").clientWidth !== grid?.width) requestAnimationFrame(redrawMap);
}).observe($("map-frame"));
