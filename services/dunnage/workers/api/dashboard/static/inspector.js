// Finding a workload or a node, and the one that is chosen: a decision's funnel and scores, or a node's load.

import { choices, choose, onChoice, stepBack } from "./choices.js";
import { $, empty, fill, h, link, meter, pill, refocus, table } from "./dom.js";
import { clock, counted, number, portion, resourceName } from "./format.js";
import { moveRow, noteRow, showPager } from "./lists.js";

// Where the focus was before the inspector took it.
let opener = null;
let subject = "";

export function inspect(kind, name) {
  const from = document.activeElement;
  if (!$("inspector").contains(from))
    opener = { part: from.closest(".scroll") ?? from, key: from.dataset.key };
  choose({ node: "", workload: "", [kind]: name });
  $("detail").focus({ preventScroll: true });
  $("inspector").scrollIntoView({ block: "nearest" });
}

function close() {
  choose({ node: "", workload: "" });
  refocus(opener?.part ?? $("find"), opener?.key);
  opener = null;
}

export function showInspector(view) {
  const { node, workload, find, at } = view.asked;
  const absent = (kind, name) =>
    empty(`There ${at ? "was" : "is"} no ${kind} “${name}” ${at ? "at this time" : "now"}.`);
  if (workload)
    fill($("detail"), view.workload ? workloadDetail(view.workload) : absent("workload", workload));
  else if (node) fill($("detail"), view.node ? nodeDetail(view.node) : absent("node", node));
  else fill($("detail"), results(view.found, find.trim()));
  showPager("detail", workload ? undefined : node ? view.node?.residents : view.found);
  $("back").hidden = !(node || workload);
  if (subject !== (subject = JSON.stringify([node, workload, find]))) $("detail").scrollTop = 0;
}

const workloadRow = ({ name, state, requests }) =>
  h("li.line", h("span", link("workload", name), " ", h("span.muted", requests)), pill(state));

function results({ rows, total }, text) {
  if (!total) return empty(text ? "No name holds that text." : "The fleet has no workloads.");
  const row = (one) => (one.state ? workloadRow(one) : h("li.line", link("node", one.name), pill("node")));
  return [
    h("h3", text ? "Best matches first" : "Newest workloads: pick one to see its decision"),
    h("ul.rows", rows.map(row)),
  ];
}

function workloadDetail({
  workload,
  state,
  node,
  devices,
  requests,
  reason,
  decision,
  now,
  answer,
  ladder,
  eviction,
  earlierEviction,
  moves,
  notes,
}) {
  const numbers = Object.entries(devices).map(([name, used]) => `, ${name} ${used.join(" and ")}`);
  const decided = (one) => `${one.at ? `at ${clock(one.at)}, ` : ""}revision ${number(one.revision ?? 0)}`;
  const taker = (eviction ?? earlierEviction)?.for;
  const nowTitle = now?.winner && ladder.length ? "By the nodes alone" : "As the fleet stands";
  return [
    h("div.line", h("h2.name", workload), pill(eviction && node ? "evicting" : state)),
    h("p.muted", requests, node && [requests && " on ", link("node", node, "home"), numbers]),
    h("p.reason", reason),
    taker && h("p", "It was evicted for ", link("workload", taker, "taker")),
    ladder.length > 0 && [h("h3", "Ways to room"), h("ul.rows", ladder.map(rungRow))],
    now && now.reason !== decision?.reason && funnel(nowTitle, now),
    decision?.nodes > 0 && state !== "asked" && funnel(`Decided ${decided(decision)}`, decision),
    answer && funnel(`Answered another scheduler ${decided(answer)}`, answer),
    moves.length > 0 && [h("h3", "Moves"), h("ul.rows", moves.map(moveRow))],
    notes.length > 0 && [h("h3", "Notes"), h("ul.rows", notes.map(noteRow))],
  ];
}

const rungRow = ({ name, taken, reason }) =>
  h("li", h("div.line", h("span", name), pill(taken ? "taken" : "not taken")), h("p.muted", reason));

function funnel(title, { nodes, pipeline, filters = [], winner, runnerUp, nearestMiss }) {
  let left = nodes;
  const rows = filters.map(({ filter, removed }) => {
    left -= removed;
    return [
      filter,
      meter(left / nodes, removed / nodes),
      removed ? `−${number(removed)}` : "0",
      number(left),
    ];
  });
  const start = ["all nodes", meter(1), "", number(nodes)];
  return [
    h("h3", title),
    table(".bars.funnel", ["Filter", h("span.unseen", "Share"), "Removed", "Left"], [start, ...rows], [2, 3]),
    winner && [
      h("h3", "Scores, pipeline “", h("span.name", pipeline), "”"),
      scores([winner, runnerUp].filter(Boolean), title),
    ],
    nearestMiss && [h("h3", "Nearest miss"), miss(nearestMiss, title)],
  ];
}

function scores(ranked, place) {
  const parts = ranked.map((one) => new Map(Object.entries(one.scores ?? {})));
  const weighers = [...new Set(parts.flatMap((part) => [...part.keys()]))].sort();
  const lines = [
    ...weighers.map((weigher) => [weigher, parts.map((part) => part.get(weigher) ?? 0)]),
    [h("strong", "total"), ranked.map((one) => one.score)],
  ];
  const largest = Math.max(...lines.flatMap(([, values]) => values.map(Math.abs)));
  // A score below zero is drawn like the nodes that a filter removes.
  const cell = (value) => h("div.score", meter(value / largest, -value / largest), value.toFixed(4));
  const titles = ranked.map((one, rank) => [rank ? "Next: " : "Best: ", link("node", one.node, place)]);
  return table(
    ".bars.scores",
    ["Weigher", ...titles],
    lines.map(([title, values]) => [title, ...values.map(cell)]),
  );
}

function miss({ node, filter, short = {} }, place) {
  const lacks = Object.entries(short)
    .map(([name, amount]) => `${name} ${amount}`)
    .join(", ");
  return h("p", link("node", node, `${place}/miss`), lacks ? ` lacks ${lacks}` : ` was removed by ${filter}`);
}

function nodeDetail(node) {
  const tags = [
    ...Object.entries(node.labels).map(([key, value]) => `${key}=${value}`),
    ...node.traits,
    ...node.taints.map(({ key, value, effect }) => `taint ${key}=${value}:${effect}`),
    ...Object.entries(node.overcommit).map(([name, ratio]) => `${name} overcommit ×${ratio}`),
  ];
  const amounts = node.amounts.map((one) => [
    resourceName(one.name),
    meter(one.reserved / one.limit),
    portion(one),
  ]);
  const why = node.fault ?? (node.drain && `Closed by the ${node.drain.by}: ${node.drain.reason}`);
  return [
    h("h2.name", node.name),
    h(
      "div.pills",
      (!node.ready || !node.fault) && pill(node.ready ? "ready" : "not ready"),
      node.fault && pill("failed", "faulty"),
      node.cordoned && pill("closed"),
      node.overBudget && pill("over budget"),
      node.freeing && pill("waiting", "freeing room"),
      node.packLeft && pill(node.packLeft, `pack-left: ${node.packLeft}`),
      node.pool && pill("", `pool ${node.pool}`),
    ),
    why && h("p.reason", why),
    table(".bars", ["Resource", h("span.unseen", "Share"), "Reserved"], amounts, [2]),
    h(
      "div.pills",
      tags.map((tag) => pill("", tag)),
    ),
    h("h3", counted(node.residents.total, "workload")),
    h("ul.rows", node.residents.rows.map(workloadRow)),
  ];
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.kind) inspect(target.dataset.kind, target.dataset.name);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && (choices.node || choices.workload)) close();
  if (event.key === "/" && !event.target.matches("input:not([type=range])")) {
    event.preventDefault();
    $("find").focus();
  }
});

$("back").addEventListener("click", () => {
  if (stepBack()) $("detail").focus({ preventScroll: true });
  else close();
});
$("find").addEventListener("input", ({ target }) =>
  choose({ find: target.value, node: "", workload: "", detail: "" }),
);
$("find").value = choices.find;
onChoice(() => $("find").value === choices.find || ($("find").value = choices.find));
