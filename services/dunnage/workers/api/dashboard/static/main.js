// Keeps the page in step with the server and the reader's choices, and says so when it is not.

import { watchCapacity } from "./capacity.js";
import { showCharts } from "./charts.js";
import { choices, choose, onChoice, written, PAGES } from "./choices.js";
import { $, fill, offer } from "./dom.js";
import { clock } from "./format.js";
import { showHealth } from "./health.js";
import { redrawMap, showMap } from "./heatmap.js";
import { showInspector } from "./inspector.js";
import { showLists } from "./lists.js";
import { Locked, Unwanted, ask, repeat, useToken } from "./server.js";
import { showSlider } from "./slider.js";
import { watchTheme } from "./theme.js";

const VIEW_SECONDS = 30;
// A large fleet may take this long to rewind.
const REWIND_SECONDS = 300;
const TIMELINE_MS = 4000;

// `fleets` is null until the server has let us in. `view.asked` holds the choices that the view answers.
let fleets, health, view, timeline;
// When the view was last known to be up to date.
let heardAt;
// Lets the reader return to the present without waiting for the past.
let rewinding;
// Why the last request of each kind failed.
const troubles = new Map();

const guarded = (kind, task) => async () => {
  const fleet = choices.fleet;
  try {
    if (fleets || kind === "session") await task(() => fleet === choices.fleet);
    troubles.delete(kind);
  } catch (error) {
    if (error instanceof Locked) lock();
    else if (!(error instanceof Unwanted)) troubles.set(kind, error.message);
  }
  showStanding();
};

function lock() {
  fleets = null;
  troubles.clear();
  $("login").hidden = false;
  $("token").focus();
}

async function enter() {
  if (!$("login").hidden) return;
  const answer = await ask("dashboard/data/session");
  if (!answer.fleets || !$("login").hidden) throw new Locked();
  const inside = Boolean(fleets);
  fleets = answer.fleets;
  if (inside) return;
  $("token").value = "";
  fill($("refused"));
  choose({ fleet: choices.fleet || fleets[0] });
}

async function readHealth(stillWanted) {
  const began = Date.now();
  const answer = await ask("v1/status", { fleet: choices.fleet });
  if (!stillWanted()) return;
  health = answer;
  if (!health.activity) throw new Error(health.problems[0]);
  if (health.revision === view?.revision) heardAt = began;
}

function viewChoices() {
  const { fleet, at, by, shade, node, workload, find } = choices;
  const resource = shade.startsWith("resource:") ? shade.slice("resource:".length) : "";
  const pages = Object.fromEntries(PAGES.map((list) => [list, choices[list]]));
  return { fleet, at: at && new Date(at).toISOString(), by, resource, node, workload, find, ...pages };
}

// What of a view the charts show too.
const charted = ({ moves, pools }) =>
  JSON.stringify([moves.map((move) => move.state), pools.rows.map((pool) => pool.target)]);

async function readView(stillWanted) {
  const asked = viewChoices();
  const unchanged =
    view && written(asked) === written(view.asked) && (asked.at || view.revision === health?.revision);
  if (unchanged && !troubles.has("view")) return;
  rewinding = asked.at ? new AbortController() : undefined;
  const known = view?.map;
  const answer = await ask(
    "dashboard/data/view",
    { ...asked, layout: String(known?.layout ?? "") },
    asked.at ? REWIND_SECONDS : VIEW_SECONDS,
    rewinding,
  );
  if (!stillWanted()) return;
  answer.map.names ??= known.names;
  if (view && charted(view) !== charted(answer)) refresh.timeline();
  view = { ...answer, asked };
  heardAt = Date.now();
  document.querySelector("main").hidden = false;
  showLists(view);
  showMap(view.map);
  showInspector(view);
  showCharts(timeline, view);
}

async function readTimeline(stillWanted) {
  const answer = await ask("dashboard/data/timeline", { fleet: choices.fleet, span: choices.span }, 60);
  if (!stillWanted()) return;
  timeline = { ...answer, skew: 1000 * answer.end - Date.now() };
  if (view) showCharts(timeline, view);
}

function showStanding() {
  const failure =
    troubles.get("session") ?? troubles.get("health") ?? troubles.get("view") ?? troubles.get("timeline");
  const since = view && heardAt ? ` What you see was read at ${clock(heardAt)}.` : "";
  const problems = fleets && health?.problems.length ? `Not healthy: ${health.problems.join("; ")}.` : "";
  fill($("trouble"), failure ? `Not live: ${failure}.${since} Trying again…` : problems);
  $("trouble").hidden = !$("trouble").textContent;
  document.body.classList.toggle("outdated", Boolean(failure));
  document.querySelector("main").hidden = !(fleets && view);
  $("fleet").hidden = !fleets;
  $("time").hidden = !(fleets && view && timeline);
  $("health").hidden = !(fleets && health);
  if (!fleets) return;
  document.title = `${choices.fleet} · Dunnage`;
  offer(
    $("fleet"),
    fleets.map((name) => [name, name]),
    choices.fleet,
  );
  if (health) showHealth(health, troubles.has("health"));
  if (view && timeline) showSlider(timeline, view, Boolean(failure));
}

const refresh = {
  session: repeat(guarded("session", enter)),
  health: repeat(guarded("health", readHealth)),
  view: repeat(guarded("view", readView)),
  timeline: repeat(guarded("timeline", readTimeline), TIMELINE_MS),
};

function forgetFleet() {
  health = view = timeline = undefined;
  // The view may come before the answers that fill these.
  for (const part of ["workers", "moves-chart", "pools"]) fill($(part));
}

onChoice((changes) => {
  if ("fleet" in changes) {
    if (changes.fleet !== view?.asked.fleet) forgetFleet();
    if (fleets && !choices.fleet) choices.fleet = fleets[0];
    refresh.health();
  }
  if ("fleet" in changes || "span" in changes) refresh.timeline();
  if (view && ("shade" in changes || "order" in changes)) showMap(view.map);
  if (!choices.at) rewinding?.abort(new Unwanted());
  refresh.view();
  showStanding();
});

$("fleet").addEventListener("change", ({ target }) => {
  const pages = Object.fromEntries(PAGES.map((list) => [list, ""]));
  choose({ fleet: target.value, at: "", node: "", workload: "", ...pages });
});

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken($("token").value);
  $("login").hidden = true;
  fill($("refused"), "That is not the token.");
  refresh.session();
});

watchTheme(redrawMap);
watchCapacity();
