// Worker health and lag.

import { $, fill, h, pill, table } from "./dom.js";
import { counted, number } from "./format.js";

export function showHealth(health, unknown) {
  const [tone, text] = verdict(health, unknown);
  $("health").className = `pill ${tone}`;
  fill($("health"), text);
  if (!health.activity) return;
  const { inbox, redisBehind, deadLetters } = health;
  const replicas = health.workers.map((one) => [
    one.worker,
    one.mode,
    pill(one.fault ? "failed" : one.ready ? one.role : "not ready"),
    one.behind === null ? "–" : number(one.behind),
    h("span", { title: one.process }, one.process),
  ]);
  const missing = health.missing.map((worker) => [worker, "", pill("missing"), "", ""]);
  fill(
    $("workers"),
    h(
      "div.pills",
      pill("", `Inbox: ${number(inbox.waiting)} waiting`),
      redisBehind === null
        ? pill("failed", "Redis: not read")
        : pill("", `Redis: ${number(redisBehind)} behind`),
      pill(deadLetters ? "obstacle" : "", counted(deadLetters, "dead letter")),
    ),
    h(
      "ul.small",
      health.problems.map((text) => h("li.bad", `Problem: ${text}`)),
      health.warnings.map((text) => h("li.warn", `Warning: ${text}`)),
    ),
    table(".workers", ["Worker", "Mode", "Role", "Behind", "Process"], [...missing, ...replicas], [3]),
  );
}

function verdict(health, unknown) {
  if (unknown) return ["bad", "? Out of reach"];
  if (!health.healthy) return ["bad", "✕ Not healthy"];
  return health.warnings.length
    ? ["warn", `! Healthy, ${counted(health.warnings.length, "warning")}`]
    : ["good", "✓ Healthy"];
}
