// The drift page: score and feature distributions, and daily metrics.
import { renderBarChart } from "../charts.js";
import {
  buildHref,
  renderBadge,
  renderCard,
  renderColumns,
  renderEmptyState,
  renderFootnote,
  renderHeading,
  renderMuted,
  renderStats,
  renderTable,
  renderVersionLink,
} from "../components.js";
import { createElement } from "../dom.js";
import {
  formatCount,
  formatDate,
  formatDecimal,
  formatPercent,
  formatQuantity,
} from "../format.js";
import { buildApiPath } from "../session.js";
import { renderModelTabs } from "./performance.js";

const renderLevelBadge = ({ level }) => renderBadge(level);

/** Renders the drift of `selectedModel`, by default of the first served model. */
export async function renderDriftPage(fetchApi, [selectedModel], { feature }) {
  const servedModels = (await fetchApi(buildApiPath("serving")))
    .filter(({ version }) => version)
    .map(({ model }) => model);
  const model = selectedModel ?? servedModels[0];
  if (!model) {
    const hint = "Drift is measured on the payments that a served version scores.";
    return [
      renderHeading("Drift"),
      renderCard("Drift", renderEmptyState("This bank serves no model", hint)),
    ];
  }
  const [drift, days] = await Promise.all(
    ["drift", "days"].map((subresource) =>
      fetchApi(buildApiPath("monitoring", model, subresource)),
    ),
  );
  const description = [
    renderVersionLink(model, drift.version),
    ` of ${model}: payments since ${formatDate(drift.since)}, against ${drift.reference}.`,
  ];
  const hint = "Drift shows here once payments go through POST /v1/score.";
  return [
    renderHeading("Drift", { description }),
    renderModelTabs("drift", servedModels, model),
    drift.score
      ? renderDrift(drift, feature)
      : renderCard("Drift", renderEmptyState("This version has scored no payments lately", hint)),
    days.length > 0 && renderDailyMetrics(days),
  ];
}

function renderDistribution({ name, bins, expected, observed }) {
  return renderBarChart(`Shares of rows by ${name}`, bins, [
    { name: "Reference", className: "series-2", values: expected },
    { name: "Recent payments", className: "series-1", values: observed },
  ]);
}

function renderDrift({ model, score, features, decisions, reference_rows }, selectedFeature) {
  const feature = features.find(({ name }) => name === selectedFeature) ?? features[0];
  const driftedFeatures = features.filter(({ level }) => level === "moderate" || level === "large");
  const buildFeatureHref = (name) =>
    `${buildHref("drift", model)}?${new URLSearchParams({ feature: name })}`;
  const table = renderTable(features, {
    Feature: ({ name }) =>
      createElement(
        "a",
        { href: buildFeatureHref(name), "aria-current": name === feature.name && "true" },
        name,
      ),
    Shift: renderLevelBadge,
    "#Stability index": ({ psi }) => formatDecimal(psi),
  });
  const note = renderFootnote(
    "The population stability index is moderate from 0.1, and large from 0.25.",
  );
  return [
    renderStats(
      [
        "Shift of the score",
        [formatDecimal(score.psi), " ", renderLevelBadge(score)],
        "Population stability index",
      ],
      [
        "Features that moved",
        `${driftedFeatures.length} of ${features.length}`,
        "Moderately or more",
      ],
      [
        "Payments compared",
        formatCount(decisions),
        `With ${formatQuantity(reference_rows, "reference row")}`,
      ],
    ),
    renderColumns(
      renderCard("Features", [table, note]),
      createElement(
        "div.stack",
        renderCard(feature.name, renderDistribution(feature), renderLevelBadge(feature)),
        renderCard("Score", renderDistribution(score), renderLevelBadge(score)),
      ),
    ),
  ];
}

function renderDailyMetrics(days) {
  const table = renderTable(days.toReversed(), {
    Day: (metrics) => [metrics.day, !metrics.mature && renderMuted(" (labels to come)")],
    "#Payments": (metrics) => formatCount(metrics.decisions),
    "#Alerts": (metrics) => formatCount(metrics.alerts),
    "#Labelled": (metrics) => formatCount(metrics.labelled),
    "#Frauds": (metrics) => formatCount(metrics.frauds),
    "#Precision": (metrics) => formatPercent(metrics.precision),
    "#Recall": (metrics) => formatPercent(metrics.recall),
    "#Average precision": (metrics) => formatDecimal(metrics.average_precision),
  });
  return renderCard("Day by day", table);
}
