// The entry point: the application layout, hash routing, and periodic refresh.
import { buildHref, renderButton, renderError, renderHeading, renderNotice } from "./components.js";
import { createElement, setChildren } from "./dom.js";
import { formatList, formatTime } from "./format.js";
import {
  buildApiPath,
  clearToken,
  fetchResource,
  hasRole,
  hasToken,
  ProblemError,
  report,
  session,
  signOut,
  storeToken,
} from "./session.js";
import { renderSignInPage } from "./sign_in.js";
import { renderAgreementsPage } from "./views/agreements.js";
import { renderAuditPage } from "./views/audit.js";
import { renderDriftPage } from "./views/drift.js";
import { renderMembersPage } from "./views/members.js";
import { renderModelsPage } from "./views/models.js";
import { renderOverviewPage } from "./views/overview.js";
import { renderPerformancePage } from "./views/performance.js";
import { renderRoundsPage } from "./views/rounds.js";

/**
 * The pages by route. `render` is called with a function that fetches an API path, the remaining
 * route segments, and the query parameters. An expensive page is not refreshed automatically.
 */
const PAGES = new Map([
  ["overview", { title: "Overview", render: renderOverviewPage }],
  ["members", { title: "Members", render: renderMembersPage }],
  ["agreements", { title: "Agreements", render: renderAgreementsPage }],
  ["rounds", { title: "Rounds", render: renderRoundsPage }],
  ["models", { title: "Models", render: renderModelsPage }],
  ["performance", { title: "Performance", render: renderPerformancePage }],
  ["drift", { title: "Drift", render: renderDriftPage, isExpensive: true }],
  ["audit", { title: "Audit trail", render: renderAuditPage }],
]);
const LIVE_REFRESH_MS = 700;
const IDLE_REFRESH_MS = 5000;
const FOCUSABLE_SELECTOR = "a, button, [tabindex]";

const menu = createElement("nav.menu");
const bankName = createElement("p.bank");
const alerts = createElement("div.alerts");
const pageContainer = createElement("div.page");
const actionResult = createElement("div.alerts", { "aria-live": "polite" });

/** Incremented for each page load, so that the result of a superseded load is discarded. */
let latestLoadId = 0;
let refreshTimer = null;

/** The serialized responses from which the current page was rendered. */
let renderedState = null;

async function startApplication() {
  if (location.hash.startsWith("#token=")) {
    const token = location.hash.slice("#token=".length);
    history.replaceState(null, "", buildHref("overview"));
    if (!report && isSecureContext) storeToken(token, true);
  }
  if (!report) {
    if (!hasToken()) return showSignIn();
    try {
      session.principal = await fetchResource(buildApiPath("sign-in"));
      if (!["viewer", "trainer", "approver"].some(hasRole)) {
        const remedy = "Ask an admin for one with the role viewer.";
        throw new ProblemError({ detail: "This token may only score.", remedy, status: 403 });
      }
    } catch (error) {
      return showSignIn(error);
    }
  }
  setChildren(document.body, renderLayout());
  await loadPage(true);
}

function showSignIn(error) {
  latestLoadId += 1;
  session.principal = null;
  if (error?.status) clearToken();
  for (const container of [pageContainer, bankName, alerts, actionResult]) setChildren(container);
  document.title = "Sign in · Fedledger";
  setChildren(document.body, renderSignInPage(startApplication, error));
  document.querySelector("input")?.focus();
}

function renderLayout() {
  const onSignOut = () => signOut().then(() => showSignIn(), showSignIn);
  const sidebarFooter = report
    ? [createElement("strong", "Report"), createElement("small", formatTime(report.time))]
    : [
        createElement("strong", session.principal.person),
        createElement("small", formatList(session.principal.roles)),
        renderButton("Sign out", onSignOut),
      ];
  return createElement(
    "div.layout",
    renderButton("Skip to the page", () => pageContainer.querySelector("h1")?.focus(), "skip"),
    createElement(
      "aside",
      createElement("p.brand", "Fedledger"),
      bankName,
      menu,
      createElement("div.user", sidebarFooter),
    ),
    createElement("main", alerts, actionResult, pageContainer),
  );
}

/**
 * Loads the page that the URL fragment names. Unless `isNavigation`, the page is replaced only if a
 * response has changed.
 */
async function loadPage(isNavigation) {
  clearTimeout(refreshTimer);
  const loadId = ++latestLoadId;
  const [path, query] = location.hash.slice(2).split("?");
  const [name, ...routeSegments] = (path || "overview").split("/");
  const page = PAGES.get(name);
  if (isNavigation) {
    const renderMenuItem = ([key, { title }]) =>
      createElement("a", { href: buildHref(key), "aria-current": key === name && "page" }, title);
    setChildren(menu, [...PAGES].map(renderMenuItem));
    pageContainer.setAttribute("aria-busy", true);
  }
  const responses = {};
  const fetchAndRecord = async (apiPath) => (responses[apiPath] = await fetchResource(apiPath));
  let content, error;
  try {
    session.node = await fetchResource(buildApiPath("node"));
    if (!page) throw new ProblemError({ detail: "There is no such page.", status: 404 });
    const parameters = Object.fromEntries(new URLSearchParams(query));
    content = await page.render(fetchAndRecord, routeSegments.map(decodeURIComponent), parameters);
  } catch (loadError) {
    error = loadError;
  }
  if (loadId !== latestLoadId) return;
  if (error?.status === 401) return showSignIn(error);

  const state = JSON.stringify([session.node?.member, Object.entries(responses).sort()]);
  if (error && isNavigation)
    replacePage(renderHeading(page?.title ?? "Not found"), null, isNavigation);
  else if (!error && (isNavigation || state !== renderedState))
    replacePage(content, state, isNavigation);
  setChildren(bankName, session.node && (session.node.member?.name ?? "Not a member"));
  showAlerts(error);
  // A 4xx response is not retried: it would recur, and each one adds an entry to the audit log.
  if (!report && !(error ? error.status < 500 : page.isExpensive)) scheduleRefresh();
}

/** Shows `content`. A refresh keeps the scroll positions and the focus. */
function replacePage(content, state, isNavigation) {
  const focused = pageContainer.contains(document.activeElement) && document.activeElement;
  const getScrollContainers = () => [...pageContainer.querySelectorAll("pre, .scroll")];
  const scrollPositions = getScrollContainers().map((container) => [
    container.scrollLeft,
    container.scrollTop,
  ]);
  setChildren(pageContainer, content).removeAttribute("aria-busy");
  renderedState = state;
  const title = pageContainer.querySelector("h1");
  document.title = `${title.textContent} · Fedledger`;
  if (isNavigation) {
    title.focus({ preventScroll: true });
    return scrollTo(0, 0);
  }
  getScrollContainers().forEach((container, index) =>
    container.scrollTo(...(scrollPositions[index] ?? [0, 0])),
  );
  if (focused) {
    const equivalentElement = [...pageContainer.querySelectorAll(FOCUSABLE_SELECTOR)].find(
      (element) => element.isEqualNode(focused),
    );
    (equivalentElement ?? title).focus({ preventScroll: true });
  }
}

function showAlerts(error) {
  const ledgerError = session.node?.trouble;
  const currentAlerts = createElement(
    "div.alerts",
    error && renderError(error),
    ledgerError &&
      renderNotice(
        "warning",
        "This is the last state of the ledger that the node saw.",
        ledgerError,
      ),
    report?.simulated &&
      renderNotice("neutral", "Simulated data.", "The banks and their rows are invented."),
  );
  if (!currentAlerts.isEqualNode(alerts)) setChildren(alerts, [...currentAlerts.children]);
}

function scheduleRefresh() {
  const isPaused = () => document.hidden || document.querySelector("dialog");
  const delay = pageContainer.querySelector("[data-live]") ? LIVE_REFRESH_MS : IDLE_REFRESH_MS;
  refreshTimer = setTimeout(
    () => session.principal && (isPaused() ? scheduleRefresh() : loadPage(false)),
    delay,
  );
}

addEventListener("hashchange", () => {
  setChildren(actionResult);
  document.querySelector("dialog")?.close();
  if (location.hash.startsWith("#token=")) startApplication();
  else if (report || session.principal) loadPage(true);
});
addEventListener("actioncompleted", ({ detail }) => {
  setChildren(actionResult, renderNotice("success", detail));
  loadPage(true);
});
startApplication();
