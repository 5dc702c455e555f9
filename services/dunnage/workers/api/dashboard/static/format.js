// Numbers and times for people.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };

export const number = (value) => NUMBER.format(value < 1000 ? value : Math.round(value));

/** Spells out control characters and those that turn the text around, so that no name passes for another. */
export const visible = (text) =>
  text.replace(
    /[\p{Cc}\p{Bidi_Control}]/gu,
    (sign) => `\\u${sign.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = ({ reserved, limit }) => `${limit ? Math.floor((100 * reserved) / limit) : 0}%`;

export const resourceName = (name) =>
  name === "memory" ? "Memory" : /^[cg]pu$/.test(name) ? name.toUpperCase() : name;

/** "12 of 64 GiB" */
export function portion({ name, bytes, reserved, limit }) {
  if (!bytes) return `${number(reserved)} of ${number(limit)}${name === "cpu" ? " cores" : ""}`;
  const power = Math.min(Math.floor(Math.log2(limit || 1) / 10), BYTE_UNITS.length - 1);
  return `${number(reserved / 1024 ** power)} of ${number(limit / 1024 ** power)} ${BYTE_UNITS[power]}`;
}

/** In the reader's time zone, and with its date unless that is today. */
export function clock(moment) {
  const date = new Date(moment);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString("en-GB", today ? CLOCK : { day: "numeric", month: "short", ...CLOCK });
}
