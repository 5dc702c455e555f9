// The heat map's geometry and painting: where each node's cell is, and what it looks like.

import { counted, number, visible } from "./format.js";

export const PACK = { U: "Use", A: "Avoid", D: "Deny" };

const TITLE_HEIGHT = 22;
const GROUP_GAP = 8;
const MARGIN = 3;
// The first size at which the fleet fits is taken. The wide ones have room for a name.
const SIZES = [
  [132, 64],
  [108, 52],
  ...[40, 32, 26, 21, 17, 14, 12, 10, 9, 8, 7].map((side) => [side, side]),
];
const WANTED_HEIGHT = 340;

export const groupName = ({ name, merged }, by) =>
  name ?? (merged ? `${number(merged)} smaller groups` : `No ${by}`);

/** Each group is a band of rows. Gives the cells' size, the bands, and the height of it all. */
export function arrange(groups, width) {
  let arranged;
  for (const [across, down] of SIZES) {
    const columns = Math.max(1, Math.floor((width - 2 * MARGIN) / across));
    let [top, first] = [0, 0];
    const bands = groups.map((group) => {
      const band = { ...group, first, top: top + TITLE_HEIGHT };
      first += group.count;
      top = band.top + Math.ceil(group.count / columns) * down + GROUP_GAP;
      return band;
    });
    arranged = {
      across: across > down ? Math.floor((width - 2 * MARGIN) / columns) : across,
      down,
      columns,
      bands,
      width,
      height: top,
    };
    if (top <= WANTED_HEIGHT) break;
  }
  return arranged;
}

export const bandOf = ({ bands }, index) => bands.findLast((band) => band.first <= index);

export function boxOf(grid, index, band = bandOf(grid, index)) {
  const place = index - band.first;
  const gap = grid.down > 30 ? 4 : grid.down > 13 ? 2 : 1;
  const [column, row] = [place % grid.columns, Math.floor(place / grid.columns)];
  return [MARGIN + column * grid.across, band.top + row * grid.down, grid.across - gap, grid.down - gap];
}

/** The node at a point, or -1. */
export function indexAt(grid, x, y) {
  const band = grid.bands.findLast((one) => one.top <= y);
  const column = Math.floor((x - MARGIN) / grid.across);
  if (!band || column < 0 || column >= grid.columns) return -1;
  const place = Math.floor((y - band.top) / grid.down) * grid.columns + column;
  return place < band.count ? band.first + place : -1;
}

function palette() {
  const style = getComputedStyle(document.body);
  const named = (name) => style.getPropertyValue(`--${name}`).trim();
  const channels = (name) =>
    named(name)
      .match(/\w\w/g)
      .map((pair) => parseInt(pair, 16));
  // A fill, and the ink that can be read on it.
  const shade = ([red, green, blue]) => ({
    fill: `rgb(${red} ${green} ${blue})`,
    ink: 0.3 * red + 0.59 * green + 0.11 * blue > 125 ? "#0b1320" : "#fff",
  });
  const stops = ["heat-0", "heat-1", "heat-2"].map(channels);
  const heat = Array.from({ length: 101 }, (_, use) => {
    const [from, to, share] = use < 50 ? [stops[0], stops[1], use / 50] : [stops[1], stops[2], use / 50 - 1];
    return shade(from.map((value, channel) => Math.round(value + share * (to[channel] - value))));
  });
  const plain = (name) => shade(channels(name));
  const pack = { U: plain("pack-use"), A: plain("pack-avoid"), D: plain("pack-deny") };
  return {
    named,
    heat,
    pack,
    over: plain("alarm"),
    none: plain("unshaded"),
    hollow: plain("card"),
    font: style.fontFamily,
  };
}

/** Paints every cell. `by` is the grouping in words. */
export function paint(pen, grid, map, { by, byPack }) {
  const colours = palette();
  pen.textBaseline = "middle";
  for (const band of grid.bands) {
    pen.font = `600 12px ${colours.font}`;
    pen.fillStyle = colours.named("text");
    const title = shortened(pen, groupName(band, by), grid.width / 2);
    const after = MARGIN + pen.measureText(title).width + 8;
    pen.fillText(title, MARGIN, band.top - 12);
    pen.font = `12px ${colours.font}`;
    pen.fillStyle = colours.named("muted");
    pen.fillText(counted(band.count, "node"), after, band.top - 12);
    for (let index = band.first; index < band.first + band.count; index++) {
      const [use, pack, condition] = [map.use[index], map.pack[index], map.condition[index]];
      const shaded = byPack
        ? colours.pack[pack]
        : condition === "o"
          ? colours.over
          : colours.heat[Math.min(use, 100)];
      const shade = condition === "n" ? colours.hollow : (shaded ?? colours.none);
      paintCell(
        pen,
        boxOf(grid, index, band),
        { name: map.names[index], use, pack, condition },
        shade,
        colours,
      );
    }
  }
}

function paintCell(pen, [x, y, width, height], { name, use, pack, condition }, shade, colours) {
  pen.fillStyle = shade.fill;
  pen.beginPath();
  if (condition === "o") {
    const cut = height * 0.4;
    const corners = [
      [0, 0],
      [width - cut, 0],
      [width, cut],
      [width, height],
      [0, height],
    ];
    for (const [right, down] of corners) pen.lineTo(x + right, y + down);
  } else {
    pen.roundRect(x, y, width, height, condition === "c" ? height / 2 : Math.floor(height / 9));
  }
  pen.fill();
  pen.lineWidth = height > 16 ? 1.5 : height > 9 ? 1 : 0.75;
  if (condition === "n") {
    pen.strokeStyle = colours.named("alarm");
    pen.stroke();
  }
  pen.fillStyle = pen.strokeStyle = shade.ink;
  if (width === height) return paintMark(pen, pack, x + width / 2, y + height / 2, Math.max(height / 5, 1.5));
  const inset = condition === "c" ? 16 : 9;
  pen.font = `11px ${colours.font}`;
  pen.fillText(shortened(pen, name, width - 2 * inset), x + inset, y + height * 0.3);
  pen.font = `600 15px ${colours.font}`;
  pen.fillText(use < 0 ? "–" : `${use}%`, x + inset, y + height * 0.68);
  pen.font = `11px ${colours.font}`;
  const word = width > 120 && PACK[pack];
  if (word) pen.fillText(word, x + width - inset - 16 - pen.measureText(word).width, y + height * 0.68);
  paintMark(pen, pack, x + width - inset - 5, y + height * 0.68, 4.5);
}

/** A dot for Use, a stroke for Avoid and a cross for Deny. */
function paintMark(pen, pack, x, y, reach) {
  if (pack === "-") return;
  pen.beginPath();
  if (pack === "U") {
    pen.arc(x, y, reach * 0.65, 0, 2 * Math.PI);
    return pen.fill();
  }
  for (const side of pack === "D" ? [1, -1] : [1]) {
    pen.moveTo(x - side * reach, y + reach);
    pen.lineTo(x + side * reach, y - reach);
  }
  pen.stroke();
}

/** Keeps both ends, since names tend to differ at the last. */
function shortened(pen, name, width) {
  const text = visible(name);
  if (pen.measureText(text).width <= width) return text;
  const letters = [...text];
  const cut = (kept) => `${letters.slice(0, kept).join("")}…${letters.slice(-kept).join("")}`;
  let kept = Math.min(letters.length >> 1, Math.floor(width / 8));
  while (kept > 1 && pen.measureText(cut(kept)).width > width) kept--;
  return cut(kept);
}
