// Questions about capacity. They can be costly, so one is sent only when the reader asks it.

import { choices, onChoice } from "./choices.js";
import { $, empty, fill, h, link, table } from "./dom.js";
import { clock, number } from "./format.js";
import { Unwanted, ask } from "./server.js";

// A little more than the server allows itself.
const SECONDS = 130;
const MOST_ROWS = 25;
const EXAMPLES = { fit: "cpu=4,memory=16Gi", lose: "rack=b", loseEach: "rack, or @name for each node" };
const HINT = "Ask how many more of a size fit, or what the loss of some nodes would strand.";

let asking;

const listed = (titles, rows, numeric) => rows.length > 0 && table("", titles, rows.slice(0, MOST_ROWS), numeric);

const limits = (found) =>
  listed(
    ["Limit", "Nodes", "Room for"],
    found.limits.map(({ cause, nodes, fit }) => [cause, number(nodes), number(fit)]),
    [1, 2],
  );

const domains = (found) =>
  listed(
    ["Domain", "Nodes", "Displaced", "Stranded"],
    found.domains
      .toSorted((a, b) => b.stranded.length - a.stranded.length || b.displaced.length - a.displaced.length)
      .map((lost) => [
        h("span.name", lost.value),
        ...[lost.nodes, lost.displaced.length, lost.stranded.length].map(number),
      ]),
    [1, 2, 3],
  );

const reasons = (losses) =>
  listed(
    ["Stranded", "Reason"],
    losses
      .flatMap((lost) => Object.entries(lost.reasons))
      .map(([name, reason]) => [link("workload", name, "capacity"), reason]),
  );

function showForm() {
  const question = $("question").value;
  $("asked").placeholder = EXAMPLES[question];
  for (const field of document.querySelectorAll("#capacity-form .for-fit")) field.hidden = question !== "fit";
}

function forget() {
  asking?.abort(new Unwanted());
  fill($("capacity"), empty(HINT));
}

async function submit(event) {
  event.preventDefault();
  if (asking) return;
  const { fleet, at } = choices;
  const question = $("question").value;
  const narrowing = ["selector", "trait", "project"].map((name) => [name, $(`fit-${name}`).value.trim()]);
  const parameters = {
    fleet,
    at: at && new Date(at).toISOString(),
    [question]: $("asked").value.trim(),
    ...Object.fromEntries(question === "fit" ? narrowing : []),
  };
  fill($("capacity"), empty("Counting…"));
  try {
    const found = await ask("v1/capacity", parameters, SECONDS, (asking = new AbortController()));
    const [headline, ...more] = found.summary;
    fill(
      $("capacity"),
      h("p.reason", headline),
      [...more, `As of ${clock(at || Date.now())}.`].map((sentence) => h("p.muted", sentence)),
      found.limits ? limits(found) : [found.domains && domains(found), reasons(found.domains ?? [found])],
    );
  } catch (error) {
    if (!(error instanceof Unwanted)) fill($("capacity"), h("p.bad", error.message || "Give the token again."));
  } finally {
    asking = undefined;
  }
}

export function watchCapacity() {
  $("question").addEventListener("change", showForm);
  $("capacity-form").addEventListener("submit", submit);
  onChoice((changes) => ("fleet" in changes || "at" in changes) && forget());
  showForm();
  forget();
}
