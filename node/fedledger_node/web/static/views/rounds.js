// The list of rounds, and the page of one round.
import {
  buildPagePath,
  renderAgreementLink,
  renderBadge,
  renderCard,
  renderCode,
  renderColumns,
  renderEmptyState,
  renderHeading,
  renderJson,
  renderLink,
  renderNotice,
  renderPadded,
  renderPagination,
  renderProgressBar,
  renderProperties,
  renderRoundLink,
  renderShortHash,
  renderTable,
  renderTimeline,
  renderVersionLink,
} from "../components.js";
import { createElement } from "../dom.js";
import {
  formatCount,
  formatJsonValue,
  formatPercent,
  formatQuantity,
  formatTime,
  MISSING_VALUE,
  toWords,
} from "../format.js";
import { buildApiPath } from "../session.js";

const isRunning = ({ status }) => status === "joining" || status === "training";

/** Formats the family of `plan`. The ledger does not validate plans, so it may be any JSON. */
export const formatFamily = (plan) =>
  plan?.family ? toWords(formatJsonValue(plan.family)) : MISSING_VALUE;

function renderProgress(round) {
  const { done, total } = round.progress ?? {};
  const fraction = total ? done / total : null;
  const text = total
    ? `${formatCount(done)} of ${formatCount(total)} (${formatPercent(fraction)})`
    : "Waiting";
  return createElement(
    "span",
    { "data-live": "" },
    renderProgressBar(fraction, `Progress of round ${round.id}`, text),
  );
}

/** Renders `rounds` as a table, with live progress for those that are running. */
export function renderRoundsTable(rounds) {
  return renderTable(
    rounds,
    {
      Round: ({ id }) => renderRoundLink(id),
      Model: ({ model }) => model,
      Family: ({ plan }) => formatFamily(plan),
      Status: ({ status }) => renderBadge(status),
      Result: (round) =>
        isRunning(round)
          ? renderProgress(round)
          : (round.cause ?? renderVersionLink(round.model, round.version)),
      Proposed: ({ proposed }) => formatTime(proposed.time),
      "#Banks": ({ roster }) => roster.length,
    },
    renderEmptyState(
      "No rounds yet",
      "Once an agreement is in force, a trainer starts one with fedledger round.",
    ),
  );
}

/** Renders the list of rounds, or round `id` if the route names one. */
export async function renderRoundsPage(fetchApi, [id], { before }) {
  if (id) return renderRoundPage(await fetchApi(buildApiPath("rounds", id)));
  const rounds = await fetchApi(buildPagePath(buildApiPath("rounds"), before));
  const description =
    "In a round, each bank trains on its own rows and signs the digest of the result.";
  const pagination = renderPagination(
    rounds.map(({ id }) => id),
    before,
    "rounds",
  );
  return [
    renderHeading("Rounds", { description }),
    renderCard("All rounds", renderRoundsTable(rounds), pagination),
  ];
}

function renderStages({
  status,
  proposer,
  proposed,
  roster,
  contributions,
  model,
  version,
  published,
}) {
  const currentStageIndex = { joining: 1, training: 2, published: 4 }[status];
  const getStageState = (index) => {
    if (status === "aborted") return index ? "stopped" : "done";
    return index < currentStageIndex
      ? "done"
      : index === currentStageIndex
        ? "current"
        : "upcoming";
  };
  const submittedCount = Object.keys(contributions).length;
  const steps = [
    ["Proposed", proposer, formatTime(proposed.time)],
    ["Joined", formatQuantity(roster.length, "bank"), "Each checks the plan itself"],
    ["Trained", `${submittedCount} of ${roster.length}`, "Digests signed"],
    [
      "Published",
      renderVersionLink(model, version),
      published ? formatTime(published.time) : "Once the digests agree",
    ],
  ];
  return renderTimeline(steps.map((step, index) => [...step, getStageState(index)]));
}

function renderPlan(plan) {
  if (plan?.parameters?.constructor !== Object) return renderJson(plan);
  // The rest pattern omits `format`, which is the version of the plan's file format.
  const { format, parameters, ...planFields } = plan;
  const definedFields = Object.entries(planFields).filter(
    ([, value]) => value != null && value.length !== 0,
  );
  return [renderJson(Object.fromEntries(definedFields)), renderJson(parameters)];
}

function renderRoundPage(round) {
  const { usage } = round;
  const hashes = new Map(Object.entries(round.contributions));
  const roster = renderTable(
    round.roster,
    {
      Member: (name) => name,
      Digest: (name) =>
        hashes.has(name) ? renderBadge("signed") : isRunning(round) ? renderBadge("awaited") : null,
      "Hash of its contribution": (name) => renderShortHash(hashes.get(name)),
    },
    renderEmptyState(isRunning(round) ? "No roster yet" : "No roster was formed"),
  );
  const details = renderProperties([
    ["Agreement", renderAgreementLink(round.agreement)],
    ["Deadline", formatTime(round.deadline)],
    ["Model digest", round.digest && renderCode(round.digest)],
    ["Proposal", renderCode(round.proposed.transaction)],
    ["Publication", round.published && renderCode(round.published.transaction)],
    [
      "This node used",
      usage &&
        `${usage.processor_seconds.toFixed(1)} s of processor time, ` +
          `${formatCount(Math.round(usage.peak_bytes / 1e6))} MB`,
    ],
  ]);
  return [
    renderHeading(`Round ${round.id}`, {
      parent: renderLink("Rounds", "rounds"),
      status: renderBadge(round.status),
      description: `On ${round.model}`,
    }),
    round.cause && renderNotice("error", "The round aborted, and the champion stays.", round.cause),
    round.error && renderNotice("warning", "This node left the round.", round.error),
    round.notice && renderNotice("warning", "This bank used earlier rows.", round.notice),
    renderCard("Progress", [
      renderStages(round),
      isRunning(round) && renderPadded(renderProgress(round)),
    ]),
    renderColumns(
      createElement("div.stack", renderCard("Roster", roster), renderCard("Details", details)),
      renderCard("Plan", renderPlan(round.plan)),
    ),
  ];
}
