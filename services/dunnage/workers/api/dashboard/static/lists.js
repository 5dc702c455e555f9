// The headline figures, and the lists of waiting workloads, notes, quotas, gangs, reservations, lost cover and moves.

import { choices, choose, PAGES } from "./choices.js";
import { $, empty, fill, h, link, pill, table } from "./dom.js";
import { counted, number, percent, portion, resourceName } from "./format.js";

const MAX_RESOURCE_FIGURES = 3;

export function showLists(view) {
  showFigures(view);
  showPage("waiting", view.waiting, waitingRow, "Every workload has a node.");
  showPage("notes", view.notes, noteRow, "Nothing is proposed, and nothing stands in a worker’s way.");
  $("tenancy").hidden = !(view.quotas.total || view.gangs.total);
  showPage("quotas", view.quotas, quotaRow, "The fleet has no quotas.");
  showPage("gangs", view.gangs, gangRow, "No workload is in a gang.");
  const { keys } = view.cover;
  const covered = `Every protected workload has room to restart, by ${keys.join(" and by ")}.`;
  $("set-aside").hidden = !(view.reservations.total || keys.length);
  showPage("reservations", view.reservations, reservationRow, "The fleet has no reservations.");
  showPage("cover", view.cover, coverRow, keys.length ? covered : "The policy keeps no failover room.");
  fill(
    $("moves"),
    view.moves.length ? h("ul.rows", view.moves.map(moveRow)) : empty("There are no recent moves."),
  );
}

function showFigures({ activity, map }) {
  const figure = (title, value, note, tone = "plain") =>
    h("div.card", h("dt", title), h(`dd.value.${tone}`, value), h("dd.note", note));
  const waiting = activity.pending + activity.unschedulable;
  const having = (condition) => map.condition.split(condition).length - 1;
  const ailing = [
    [having("n"), "not ready"],
    [having("o"), "over budget"],
    [having("c"), "closed"],
  ]
    .filter(([count]) => count)
    .map(([count, words]) => `${number(count)} ${words}`);
  fill(
    $("figures"),
    figure("Nodes", number(activity.nodes), ailing.join(", ") || (activity.nodes ? "all ready" : "none yet")),
    figure("Workloads", number(activity.workloads), `${number(activity.workloads - waiting)} on nodes`),
    figure(
      "Waiting",
      number(waiting),
      `${number(activity.unschedulable)} unschedulable`,
      activity.unschedulable ? "bad" : "plain",
    ),
    figure(
      "Moving",
      number(activity.moving),
      activity.paused ? "paused" : "planned or running",
    ),
    map.totals
      .slice(0, MAX_RESOURCE_FIGURES)
      .map((total) => figure(`${resourceName(total.name)} reserved`, percent(total), portion(total))),
  );
}

function showPage(list, page, row, otherwise) {
  fill($(list), page.rows.length ? h("ul.rows", page.rows.map(row)) : empty(otherwise));
  showPager(list, page);
}

export function showPager(list, { rows = [], page = 0, start = 0, total = 0 } = {}) {
  const turn = (to, label, sign, possible) =>
    h(
      "button",
      { type: "button", "aria-label": label, "aria-disabled": !possible, "data-key": label, "data-page": to },
      sign,
    );
  const pages = [
    `${number(start + 1)}–${number(start + rows.length)} of ${number(total)}`,
    turn(page - 1, "Previous page", "‹", page > 0),
    turn(page + 1, "Next page", "›", start + rows.length < total),
  ];
  fill($(`${list}-pages`), rows.length < total && pages);
}

for (const list of PAGES) {
  $(`${list}-pages`).addEventListener("click", ({ target }) => {
    if (target.getAttribute("aria-disabled") !== "false") return;
    choose({ [list]: target.dataset.page });
    if (list !== "detail" || !choices.node) $(list).scrollTop = 0;
  });
}

const waitingRow = ({ name, state, requests, reason }) =>
  h(
    "li",
    h("div.line", h("span", link("workload", name), " ", h("span.muted", requests)), pill(state)),
    h("p.muted", reason),
  );

function quotaRow({ name, projects, guaranteed, max, used, borrowed, waiting, waitingWorkloads }) {
  const named = Object.keys({ ...guaranteed, ...max });
  const rows = (named.length ? named : Object.keys({ ...used, ...waiting })).map((resource) => [
    resourceName(resource),
    ...[guaranteed, max, used, borrowed, waiting].map((amounts) => String(amounts[resource] ?? "–")),
  ]);
  const titles = ["Resource", "Guaranteed", "Max", "Used", "Borrowed", "Waiting"];
  return h(
    "li",
    h(
      "div.line",
      h("span", h("span.name", name), " ", h("span.muted", projects.join(", "))),
      waitingWorkloads > 0 && pill("waiting", `${number(waitingWorkloads)} waiting`),
    ),
    rows.length > 0 && table(".bars", titles, rows, [1, 2, 3, 4, 5]),
  );
}

function gangRow({ name, project, state, min, members, started, topologyKey, reason, member }) {
  const counts = `${number(started)} of ${number(members)} started, at least ${number(min)} needed`;
  return h(
    "li",
    h("div.line", h("span", h("span.name", name), " ", h("span.muted", project)), pill(state)),
    h("p.muted", counts, topologyKey && ` in one ${topologyKey}`, "; see ", link("workload", member)),
    reason && h("p.muted", reason),
  );
}

function reservationRow({ name, project, state, slots, count, size, workloads, reason }) {
  const counts = `${number(slots)} of ${counted(count, "slot")} of ${size}`;
  return h(
    "li",
    h("div.line", h("span", h("span.name", name), " ", h("span.muted", project)), pill(state)),
    h("p.muted", counts, `, used by ${counted(workloads, "workload")}`),
    reason && h("p.muted", reason),
  );
}

const coverRow = ({ domain, workloads, first }) =>
  h(
    "li",
    h("div.line", h("span.name", domain), pill("uncovered")),
    h(
      "p.muted",
      `If it fails, ${counted(workloads, "workload")} cannot restart; see `,
      link("workload", first, domain),
    ),
  );

export function noteRow({ worker, about, name, text, proposed }) {
  const subject = about === "node" || about === "workload" ? link(about, name, text) : h("span.name", name);
  const head = h(
    "div.line",
    h("span", subject, " ", h("span.muted", worker)),
    pill(proposed ? "proposed" : "obstacle"),
  );
  return h("li", head, h("p.muted", text));
}

export function moveRow({ id, workload, from, to, state, reason, detail }) {
  const way = h("span.muted", link("node", from, id), " to ", link("node", to, id));
  return h(
    "li",
    h("div.line", h("span", link("workload", workload, id), " ", way), pill(state)),
    h("p.muted", detail ? `${reason}; ${detail}` : reason),
  );
}
