// The components that show an evaluation, which several pages share.
import { renderIntervalPlot, renderPrecisionRecallChart } from "../charts.js";
import { renderCard, renderFootnote, renderStats, renderTable } from "../components.js";
import {
  formatCount,
  formatDecimal,
  formatInterval,
  formatPercent,
  formatQuantity,
  formatSigned,
  formatVersion,
} from "../format.js";
import { report } from "../session.js";

/** Returns the models of an evaluation, each with a display `name` and a series `className`. */
export function getComparedModels({ candidate, own, champion }) {
  return [
    { ...candidate, name: formatVersion(candidate.version), className: "series-1" },
    {
      ...own,
      name: own.version ? `Own version ${own.version}` : "Trained alone",
      className: "series-2",
    },
    champion && {
      ...champion,
      name: `Champion (version ${champion.version})`,
      className: "series-3",
    },
  ].filter(Boolean);
}

/** Renders an evaluation's headline metrics, compared with the bank's own model. */
export function renderGainStats({ candidate, own, over_own, budget, held_back }) {
  const gain = over_own.average_precision;
  const candidateMetrics = candidate.at_budget;
  const ownMetrics = own.at_budget;
  return renderStats(
    [
      "Average precision",
      formatDecimal(candidate.average_precision.value),
      `${formatDecimal(own.average_precision.value)} when trained alone`,
    ],
    [
      "Gain over training alone",
      formatSigned(gain.value),
      `95% interval ${formatInterval(gain, formatSigned)}`,
    ],
    [
      "Frauds caught",
      `${formatCount(candidateMetrics.caught)} of ${formatCount(held_back.frauds)}`,
      `${formatCount(ownMetrics.caught)} alone, ` +
        `at ${formatQuantity(budget.alerts_per_day, "alert")}${held_back.days ? " a day" : ""}`,
    ],
    candidateMetrics.value_caught == null
      ? [
          "Precision of alerts",
          formatPercent(candidateMetrics.precision),
          `${formatPercent(ownMetrics.precision)} when trained alone`,
        ]
      : [
          "Fraud value caught",
          formatPercent(candidateMetrics.value_caught),
          `${formatPercent(ownMetrics.value_caught)} when trained alone`,
        ],
  );
}

/** Renders the precision-recall curves of `evaluation` in a card. */
export const renderCurvesCard = (evaluation, headerActions) =>
  renderCard(
    "Precision and recall",
    renderPrecisionRecallChart(getComparedModels(evaluation)),
    headerActions,
  );

/** Returns table columns for the estimate that `getGain` selects from each of `rows`. */
export function buildGainColumns(rows, getGain) {
  const axisLimit = Math.max(...rows.map(getGain).flatMap(({ low, high }) => [-low, high]));
  return {
    "#Gain": (row) => formatSigned(getGain(row).value),
    "95% interval": (row) => renderIntervalPlot(getGain(row), axisLimit),
  };
}

/**
 * Renders each bank's gain. Only the demo's report has all banks' evaluations, so on a node this
 * returns `undefined`.
 */
export function renderAllBanksCard() {
  const rows = Object.entries(report?.evaluations ?? {});
  const table = renderTable(rows, {
    Bank: ([name]) => name,
    "#Alone": ([, { own }]) => formatDecimal(own.average_precision.value),
    "#Together": ([, { candidate }]) => formatDecimal(candidate.average_precision.value),
    ...buildGainColumns(rows, ([, { over_own }]) => over_own.average_precision),
  });
  const note =
    "Average precision, each bank on its own part of the test rows. A node sees only its own row.";
  return table && renderCard("Gain at each bank", [table, renderFootnote(note)]);
}
