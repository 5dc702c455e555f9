// Moves and pool sizes over time. A chart is one unit wide for each bucket, and is stretched to fit.

import { $, empty, fill, h, pill, svg } from "./dom.js";
import { clock, counted, number } from "./format.js";

const OUTCOMES = ["succeeded", "failed", "cancelled"];
const sum = (values) => values.reduce((total, value) => total + value, 0);

export function showCharts(timeline, view) {
  if (!timeline) return;
  const at =
    view.asked.at && (Date.parse(view.asked.at) / 1000 - timeline.start) / (timeline.end - timeline.start);
  const chart = (label, caption, width, height, shapes) => [
    svg(
      "svg",
      {
        class: "chart",
        role: "img",
        "aria-label": label,
        viewBox: `0 ${-height} ${width} ${height}`,
        preserveAspectRatio: "none",
      },
      svg("path", { class: "grid", d: `M0 ${-height}H${width}M0 ${-height / 2}H${width}` }),
      shapes,
      at && at >= 0 && at <= 1 ? svg("path", { class: "cursor", d: `M${at * width} 0V${-height}` }) : null,
    ),
    h(
      "div.ends",
      h("span", clock(1000 * timeline.start)),
      h("span", timeline.whole ? caption : "reading the log…"),
      h("span", "now"),
    ),
  ];
  fill($("moves-chart"), movesChart(timeline.moves, chart));

  const sizes = new Map(timeline.pools.map((pool) => [pool.name, pool.sizes]));
  const { rows, total } = view.pools;
  fill(
    $("pools"),
    total
      ? h(
          "ul.rows",
          rows.map((pool) => poolRow(pool, sizes.get(pool.name) ?? [], chart)),
        )
      : empty("The fleet has no pools."),
    total > rows.length && h("p.muted", `and ${number(total - rows.length)} more`),
  );
}

function movesChart(moves, chart) {
  const totals = moves.succeeded.map((_, bucket) => sum(OUTCOMES.map((outcome) => moves[outcome][bucket])));
  const bars = totals.map((_, bucket) => {
    let top = 0;
    return OUTCOMES.map((outcome) => {
      const height = moves[outcome][bucket];
      top += height;
      const title = svg("title", {}, `${number(height)} ${outcome}`);
      return height
        ? svg("rect", { class: outcome, x: bucket + 0.1, y: -top, width: 0.8, height }, title)
        : null;
    });
  });
  const counts = OUTCOMES.map((outcome) => `${number(sum(moves[outcome]))} ${outcome}`).join(", ");
  const most = Math.max(...totals);
  const caption = `${number(sum(totals))} ended${most ? `, up to ${number(most)} a bar` : ""}`;
  return chart(`Moves over time: ${counts}`, caption, totals.length, most || 1, bars);
}

function poolRow(pool, sizes, chart) {
  const known = sizes.filter((size) => size !== null);
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const range = least === most ? counted(most, "node") : `${number(least)} to ${counted(most, "node")}`;
  const first = sizes.findIndex((size) => size !== null);
  const steps = sizes.map((size, bucket) => (size === null ? "" : `V${-size}H${bucket + 1}`)).join("");
  const shapes = known.length > 0 && [
    svg("path", { class: "area", d: `M${first} 0${steps}V0Z` }),
    svg("path", { class: "edge", d: `M${first} ${-sizes[first]}${steps}` }),
  ];
  const caption = known.length ? range : "no change is logged";
  const coming = pool.target === pool.size ? "" : `, going to ${number(pool.target)}`;
  return h(
    "li",
    h(
      "div.line",
      h("strong.name", pool.name),
      pill("", `${counted(pool.size, "node")}${coming} · ${pool.min} to ${pool.max} allowed`),
    ),
    pool.error && h("p.bad.small", pool.error),
    chart(
      `Size of ${pool.name} over time: ${caption}`,
      caption,
      sizes.length || 1,
      1.1 * Math.max(most, 1),
      shapes,
    ),
  );
}
