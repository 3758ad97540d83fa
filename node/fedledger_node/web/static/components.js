// The UI components that all pages share.
import { createElement } from "./dom.js";
import {
  encodePath,
  formatJsonValue,
  formatVersion,
  MISSING_VALUE,
  toSentenceCase,
} from "./format.js";

const STATUSES_BY_STYLE = {
  success: [
    "active",
    "in_force",
    "published",
    "champion",
    "stable",
    "signed",
    "passed",
    "promoted",
  ],
  info: ["joining", "training", "candidate", "served", "pinned"],
  warning: ["proposed", "awaited", "suspended", "moderate", "rolled_back", "refused"],
  error: ["aborted", "revoked", "removed", "large", "failed", "withdrawn"],
};

/** Returns the URL fragment of the page whose route is `segments`. */
export const buildHref = (...segments) => `#/${encodePath(segments)}`;

/** Renders a link with `text` to the page whose route is `segments`. */
export const renderLink = (text, ...segments) =>
  createElement("a", { href: buildHref(...segments) }, text);

/** Renders a link to agreement `id`, or the placeholder if `id` is unset. */
export const renderAgreementLink = (id) =>
  id ? renderLink(`Agreement ${id}`, "agreements", id) : MISSING_VALUE;

/** Renders a link to round `id`, or the placeholder if `id` is unset. */
export const renderRoundLink = (id) =>
  id ? renderLink(`Round ${id}`, "rounds", id) : MISSING_VALUE;

/** Renders a link to the page of `model`. */
export const renderModelLink = (model) => renderLink(model, "models", model);

/** Renders a link to version `number` of `model`, or the placeholder if it is unset. */
export const renderVersionLink = (model, number) =>
  number ? renderLink(formatVersion(number), "models", model, number) : MISSING_VALUE;

/** Renders `text` in the muted colour. */
export const renderMuted = (...text) => createElement("span.muted", text);

/** Renders `text` in a monospace font, or the placeholder if it is empty. */
export const renderCode = (text) => (text ? createElement("code", text) : MISSING_VALUE);

/** Renders the first 12 characters of `text`, with all of it as a tooltip. */
export const renderShortHash = (text) =>
  text ? createElement("code", { title: text }, text.slice(0, 12)) : MISSING_VALUE;

/** Renders `cards` in a two-column grid. */
export const renderColumns = (...cards) => createElement("div.columns", cards);

/** Renders `content` with a card's inner padding. */
export const renderPadded = (...content) => createElement("div.padded", content);

/** Renders `text` as a note at the bottom of a card. */
export const renderFootnote = (...text) => createElement("p.footnote", text);

/** Renders a button with the CSS class `className` that calls `onclick`. */
export const renderButton = (label, onclick, className = "plain") =>
  createElement(`button.${className}`, { type: "button", onclick }, label);

/** Renders `label` as a badge in the colour of `status`. */
export function renderBadge(status, label = toSentenceCase(status)) {
  const style =
    Object.keys(STATUSES_BY_STYLE).find((name) => STATUSES_BY_STYLE[name].includes(status)) ??
    "neutral";
  return createElement(`span.badge.${style}`, label);
}

/**
 * Renders a page's heading.
 * @param {string} title
 * @param {object} [options] A `status` badge, a `description`, the `parent` page's link, and
 *   `actions` buttons.
 * @returns {HTMLElement}
 */
export function renderHeading(title, { status, description, parent, actions } = {}) {
  return createElement(
    "header.heading",
    createElement(
      "div",
      parent && createElement("p.breadcrumb", parent),
      createElement("div.title", createElement("h1", { tabindex: -1 }, title), status),
      description && createElement("p.muted", description),
    ),
    createElement("div.actions", actions),
  );
}

/** Renders a titled section around `content`, with `headerActions` beside the title. */
export function renderCard(title, content, headerActions) {
  const header = createElement(
    "header",
    createElement("h2", title),
    createElement("div.actions", headerActions),
  );
  return createElement("section.card", { "aria-label": title }, header, content);
}

/** Renders the placeholder of an empty list, with an optional `hint` and `action` button. */
export function renderEmptyState(title, hint, action) {
  return createElement(
    "div.empty",
    createElement("strong", title),
    hint && createElement("p", hint),
    action,
  );
}

/** Renders a message. `style` is "success", "warning", "error" or "neutral". */
export function renderNotice(style, title, text) {
  const role = style === "error" ? "alert" : "status";
  return createElement(`div.notice.${style}`, { role }, createElement("strong", title), " ", text);
}

/** Renders the message and remedy of `error` as an alert. */
export const renderError = (error) => renderNotice("error", error.message, error.remedy);

/** Renders a row of headline numbers. Each of `stats` is `[label, value, note]`. */
export function renderStats(...stats) {
  const renderStat = ([label, value, note]) =>
    createElement(
      "div",
      createElement("dt", label),
      createElement("dd", value, createElement("small", note)),
    );
  return createElement("dl.stats", stats.map(renderStat));
}

/** Renders `[label, value]` pairs as a description list, omitting those without a value. */
export function renderProperties(pairs) {
  const definedPairs = pairs.filter(([, value]) => value != null && value !== false);
  return createElement(
    "dl.properties",
    definedPairs.map(([label, value]) => [
      createElement("dt", label),
      createElement("dd", [value]),
    ]),
  );
}

/** Renders a JSON object as a description list, and any other JSON value as text. */
export function renderJson(value) {
  if (value?.constructor !== Object)
    return createElement("pre", { tabindex: 0 }, formatJsonValue(value));
  return renderProperties(Object.entries(value).map(([key, item]) => [key, formatJsonValue(item)]));
}

/**
 * Renders a table.
 * @param {Array} rows
 * @param {Object<string, Function>} columns Maps each column's title to a function from a row to
 *   its cell. A title that starts with `#` marks a right-aligned numeric column.
 * @param {*} [emptyState] The result if `rows` is empty.
 * @returns {*} The table, or `emptyState`.
 */
export function renderTable(rows, columns, emptyState) {
  if (!rows.length) return emptyState;
  const entries = Object.entries(columns);
  const getClassSuffix = (name) => (name.startsWith("#") ? ".number" : "");
  const renderHeaderCell = ([name]) =>
    createElement(`th${getClassSuffix(name)}`, { scope: "col" }, name.replace("#", ""));
  const renderRow = (row) =>
    createElement(
      "tr",
      entries.map(([name, getCell]) =>
        createElement(`td${getClassSuffix(name)}`, [getCell(row) ?? MISSING_VALUE]),
      ),
    );
  return createElement(
    "div.scroll",
    createElement(
      "table",
      createElement("thead", createElement("tr", entries.map(renderHeaderCell))),
      createElement("tbody", rows.map(renderRow)),
    ),
  );
}

/** Renders a progress bar at `fraction`, with the accessible name `label`, beside `text`. */
export function renderProgressBar(fraction, label, text) {
  return createElement(
    "span.meter",
    createElement("progress", { value: fraction, "aria-label": label }),
    text,
  );
}

/** Renders navigation tabs named `label`. Each of `tabs` is `[text, url, isCurrent]`. */
export function renderTabs(label, tabs) {
  const renderTab = ([text, url, isCurrent]) =>
    createElement("a", { href: url, "aria-current": isCurrent && "page" }, text);
  return createElement("nav.tabs", { "aria-label": label }, tabs.map(renderTab));
}

/** Renders a horizontal timeline. Each of `steps` is `[label, value, note, state]`. */
export function renderTimeline(steps) {
  const renderStep = ([label, value, note, state = "done"]) =>
    createElement(
      `li.${state}`,
      renderMuted(label),
      createElement("strong", value),
      createElement("small", note),
    );
  return createElement("ol.timeline", steps.map(renderStep));
}

/** The default number of entries in one response of a paginated route. */
export const PAGE_SIZE = 100;

/** Returns `path` with the pagination cursor `before`, if that is set. */
export const buildPagePath = (path, before) => (before ? `${path}?before=${Number(before)}` : path);

/**
 * Renders the "Newest" and "Older" links of a list that is numbered from 1, newest first.
 * @param {number[]} numbers The numbers of the entries on the current page.
 * @param {string} [before] The current pagination cursor.
 * @param {...string} route The route of the list's page.
 * @returns {Array} The links that apply.
 */
export function renderPagination(numbers, before, ...route) {
  const hasOlder = numbers.length >= PAGE_SIZE && numbers.at(-1) > 1;
  return [
    before && renderLink("Newest", ...route),
    hasOlder &&
      createElement("a", { href: `${buildHref(...route)}?before=${numbers.at(-1)}` }, "Older"),
  ];
}
