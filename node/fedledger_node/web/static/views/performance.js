// The performance page: one version's evaluation in detail.
import { renderEvaluateButton } from "../actions.js";
import {
  buildHref,
  renderCard,
  renderColumns,
  renderEmptyState,
  renderError,
  renderFootnote,
  renderHeading,
  renderProperties,
  renderTable,
  renderTabs,
  renderVersionLink,
} from "../components.js";
import { createElement } from "../dom.js";
import {
  formatCount,
  formatDecimal,
  formatInterval,
  formatPercent,
  formatQuantity,
  formatTime,
  formatVersion,
} from "../format.js";
import { buildApiPath } from "../session.js";
import {
  buildGainColumns,
  getComparedModels,
  renderAllBanksCard,
  renderCurvesCard,
  renderGainStats,
} from "./evaluation.js";
import { renderNoModels } from "./models.js";

/** Renders a tab on `page` for each of `modelNames`, or `false` if there is only one. */
export const renderModelTabs = (page, modelNames, currentModel) =>
  modelNames.length > 1 &&
  renderTabs(
    "Model",
    modelNames.map((name) => [name, buildHref(page, name), name === currentModel]),
  );

/** Renders the evaluation of version `number`, by default the champion's or the newest one. */
export async function renderPerformancePage(fetchApi, [selectedModel, number]) {
  const models = await fetchApi(buildApiPath("models"));
  const model = selectedModel ?? models[0]?.name;
  if (!model) return [renderHeading("Performance"), renderCard("Evaluation", renderNoModels())];
  const evaluations = await fetchApi(buildApiPath("models", model, "evaluations"));
  const { champion, versions } = models.find(({ name }) => name === model) ?? {};
  const findEvaluation = (versionNumber) =>
    evaluations.find(({ version }) => version === Number(versionNumber));
  const evaluation = number ? findEvaluation(number) : (findEvaluation(champion) ?? evaluations[0]);
  const version = await fetchApi(
    buildApiPath("models", model, "versions", evaluation?.version ?? number ?? versions),
  );
  const header = [
    renderHeading("Performance", {
      description: [
        renderVersionLink(model, version.number),
        ` of ${model}, on later rows of this bank that no model was trained on.`,
      ],
      actions: renderEvaluateButton(version),
    }),
    renderModelTabs(
      "performance",
      models.map(({ name }) => name),
      model,
    ),
  ];
  if (!evaluation) {
    const hint =
      "A trainer evaluates a version, to see whether it beats what this bank can train alone.";
    return [header, renderCard("Evaluation", renderEmptyState("Not evaluated here", hint))];
  }
  const round = version.round && (await fetchApi(buildApiPath("rounds", version.round)));
  return [
    header,
    renderGainStats(evaluation),
    renderColumns(
      renderCurvesCard(evaluation),
      createElement(
        "div.stack",
        renderCard("Gain", renderGains(evaluation)),
        renderCard("Tested on", renderHoldoutSet(evaluation)),
      ),
    ),
    renderCard("Side by side", renderComparison(evaluation)),
    renderAllBanksCard(),
    round?.plan?.evaluate &&
      (await fetchApi(
        buildApiPath("models", model, "versions", version.number, "joint-evaluation"),
      ).then(renderJointEvaluation, renderError)),
    evaluations.length > 1 &&
      renderCard("All evaluated versions", renderEvaluationHistory(evaluations)),
  ];
}

function renderGains({ over_own, over_champion }) {
  const rows = [
    ["Alone", over_own],
    ["Champion", over_champion],
  ]
    .filter(([, gain]) => gain)
    .flatMap(([name, gain]) => [
      [name, "Avg. precision", gain.average_precision],
      [name, "ROC AUC", gain.roc_auc],
    ]);
  const columns = {
    Over: ([name]) => name,
    In: ([, metric]) => metric,
    ...buildGainColumns(rows, (row) => row[2]),
  };
  return [
    renderTable(rows, columns),
    renderFootnote("Where an interval crosses zero, the difference may be chance."),
  ];
}

function renderHoldoutSet({ held_back, time }) {
  const { dataset, rows, frauds, days, left_out } = held_back;
  return renderProperties([
    ["Data set", dataset],
    ["Held-back rows", `${formatCount(rows)}, with ${formatQuantity(frauds, "fraud")}`],
    ["Days", days],
    [
      "Left out",
      left_out > 0 && `${formatQuantity(left_out, "row")} that a compared version was trained on`,
    ],
    ["Evaluated", formatTime(time)],
  ]);
}

function renderComparison(evaluation) {
  const renderEstimate = (item) => [
    formatDecimal(item.value),
    createElement("small", formatInterval(item)),
  ];
  const columns = {
    Model: ({ name }) => name,
    "#Average precision": (item) => renderEstimate(item.average_precision),
    "#ROC AUC": (item) => renderEstimate(item.roc_auc),
    "#Alerts": ({ at_budget }) => formatCount(at_budget.alerts),
    "#Precision": ({ at_budget }) => formatPercent(at_budget.precision),
    "#Recall": ({ at_budget }) => formatPercent(at_budget.recall),
    "#Card precision": ({ at_budget }) => formatPercent(at_budget.card_precision),
    "#Value caught": ({ at_budget }) => formatPercent(at_budget.value_caught),
  };
  const budget = formatQuantity(evaluation.budget.alerts_per_day, "alert");
  const note = `With 95% intervals. The columns from Alerts on are at a budget of ${budget} a day.`;
  return [renderTable(getComparedModels(evaluation), columns), renderFootnote(note)];
}

function renderJointEvaluation({ together, alone, gain, reason, banks, rows }) {
  const models = [
    { ...together, name: "Together" },
    alone && { ...alone, name: "Each alone" },
  ].filter(Boolean);
  const renderMetric = (metric, format) => (item) => [
    format(item[metric]),
    metric in item.margins && createElement("small", `±${format(item.margins[metric])}`),
  ];
  const table = renderTable(models, {
    Model: ({ name }) => name,
    "#Average precision": renderMetric("average_precision", formatDecimal),
    "#ROC AUC": renderMetric("roc_auc", formatDecimal),
    "#Precision": renderMetric("precision", formatPercent),
    "#Recall": renderMetric("recall", formatPercent),
  });
  const gains = gain && [
    ["Avg. precision", gain.average_precision],
    ["ROC AUC", gain.roc_auc],
  ];
  return renderCard("Over all banks", [
    table,
    gains &&
      renderTable(gains, { In: ([metric]) => metric, ...buildGainColumns(gains, (row) => row[1]) }),
    reason && renderFootnote(reason),
    renderFootnote(
      `About ${formatQuantity(rows, "row")} at ${formatQuantity(banks, "bank")}. ` +
        "The 95% intervals cover the noise of the sums, not the choice of rows.",
    ),
  ]);
}

function renderEvaluationHistory(evaluations) {
  return renderTable(evaluations, {
    Version: ({ model, version }) =>
      createElement(
        "a",
        { href: buildHref("performance", model, version) },
        formatVersion(version),
      ),
    Evaluated: ({ time }) => formatTime(time),
    "#Average precision": ({ candidate }) => formatDecimal(candidate.average_precision.value),
    "#Alone": ({ own }) => formatDecimal(own.average_precision.value),
    ...buildGainColumns(evaluations, ({ over_own }) => over_own.average_precision),
  });
}
