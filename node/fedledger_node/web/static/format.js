// Formatting of values as text. Times are in UTC, as on the ledger.

/** The placeholder for a missing value. */
export const MISSING_VALUE = "–";

/** Wraps `format` so that it returns `MISSING_VALUE` for `null` and `undefined`. */
const allowMissing = (format) => (value) => (value == null ? MISSING_VALUE : format(value));

/** Formats a number with thousands separators. */
export const formatCount = allowMissing((value) => value.toLocaleString("en-US"));

/** Formats a number with three decimals. */
export const formatDecimal = allowMissing((value) => value.toFixed(3));

/** Formats a fraction as a percentage with one decimal. */
export const formatPercent = allowMissing((value) => `${(100 * value).toFixed(1)}%`);

/** Formats a number with its sign and three decimals. */
export const formatSigned = allowMissing(
  (value) => (value < 0 ? "−" : "+") + formatDecimal(Math.abs(value)),
);

/** Formats an ISO 8601 time as `YYYY-MM-DD hh:mm:ss UTC`. */
export const formatTime = allowMissing(
  (time) => `${new Date(time).toISOString().slice(0, 19).replace("T", " ")} UTC`,
);

/** Formats an ISO 8601 time as its UTC date. */
export const formatDate = (time) => formatTime(time).slice(0, 10);

/** Replaces the underscores in `name` with spaces. */
export const toWords = (name) => String(name).replaceAll("_", " ");

/** Converts the snake_case `name` to words with an initial capital. */
export const toSentenceCase = (name) =>
  toWords(name).replace(/^./, (initial) => initial.toUpperCase());

/** Joins `names` with commas, or returns `MISSING_VALUE` if there are none. */
export const formatList = (names) => names.join(", ") || MISSING_VALUE;

/** Formats `number` followed by `noun`, in the plural unless `number` is 1. */
export const formatQuantity = (number, noun) =>
  `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Formats a version number. 0 and `null` give "None". */
export const formatVersion = (number) => (number ? `Version ${number}` : "None");

/** Formats the bounds of a confidence interval, each with `format`. */
export const formatInterval = ({ low, high }, format = formatDecimal) =>
  `${format(low)} to ${format(high)}`;

/** Formats any JSON value, for fields whose type another member controls. */
export const formatJsonValue = (value) =>
  typeof value === "string" ? value : JSON.stringify(value);

/** Joins `segments` into a URL path, percent-encoding each. */
export const encodePath = (segments) => segments.map(encodeURIComponent).join("/");
