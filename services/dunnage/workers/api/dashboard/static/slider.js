// The time slider. Its right end is the live fleet.

import { choices, choose } from "./choices.js";
import { $, fill } from "./dom.js";
import { clock, number } from "./format.js";

const slider = $("slider");
const STEPS = Number(slider.max);
// In milliseconds. It stands still while the slider is dragged.
let period;
let dragging = false;
// How far the server's clock is ahead of ours, less the time that its answer took to arrive.
let skew = 0;
// When the view was read, by the server's clock. Freezing never goes back before that.
let readAt = 0;

export function showSlider(timeline, view, outdated) {
  const at = choices.at && Date.parse(choices.at);
  if (!dragging) {
    period = { start: 1000 * timeline.start, length: 1000 * (timeline.end - timeline.start) };
    slider.value = at
      ? Math.min(Math.round((STEPS * (at - period.start)) / period.length), STEPS - 1)
      : STEPS;
  }
  slider.setAttribute("aria-valuetext", at ? clock(at) : "live");
  $("span").value = choices.span;
  const reach = `log reaches back to ${clock(1000 * timeline.reach)}`;
  fill(
    $("reach"),
    timeline.start > timeline.reach ? `From ${clock(period.start)}; the ${reach}` : `The ${reach}`,
  );
  const reached = (at ? new Date(at).toISOString() : "") === view.asked.at;
  const when = at ? `As at ${clock(Math.max(at, 1000 * timeline.reach))}` : outdated ? "Not live" : "Live";
  fill(
    $("shown"),
    reached ? `${when}, revision ${number(view.revision)}` : `Going to ${at ? clock(at) : "the present"}…`,
  );
  fill($("live"), at ? "Back to live" : "Freeze");
  $("live").classList.toggle("primary", Boolean(at));
  document.body.classList.toggle("past", Boolean(at || view.asked.at));
  skew = timeline.skew;
  readAt = Math.ceil(1000 * view.readAt);
}

slider.addEventListener("pointerdown", () => (dragging = true));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (dragging = false));

slider.addEventListener("input", () => {
  const share = slider.valueAsNumber / STEPS;
  choose({ at: share < 1 ? new Date(period.start + share * period.length).toISOString() : "" });
});

$("live").addEventListener("click", () =>
  choose({ at: choices.at ? "" : new Date(Math.max(Date.now() + skew, readAt)).toISOString() }),
);

$("span").addEventListener("change", ({ target }) => choose({ span: target.value }));
