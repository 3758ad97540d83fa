// The page of one model version.
import { renderEvaluateButton, renderVersionVoteButton } from "../actions.js";
import {
  renderAgreementLink,
  renderBadge,
  renderCard,
  renderCode,
  renderColumns,
  renderEmptyState,
  renderHeading,
  renderJson,
  renderLink,
  renderModelLink,
  renderNotice,
  renderProperties,
  renderRoundLink,
  renderTable,
  renderTimeline,
  renderVersionLink,
} from "../components.js";
import { createElement } from "../dom.js";
import {
  formatList,
  formatQuantity,
  formatTime,
  formatVersion,
  toSentenceCase,
} from "../format.js";
import {
  renderAcceptButton,
  renderAllowButton,
  renderPinButton,
  renderServingNotices,
  renderUnpinButton,
} from "../serving.js";
import { buildApiPath } from "../session.js";
import { renderGainStats } from "./evaluation.js";
import { formatFamily } from "./rounds.js";

/** Returns the serving state of `model`, or an empty one if `servingStates` has none. */
export const findServingState = (servingStates, model) =>
  servingStates.find((item) => item.model === model) ?? { refused: [] };

/** Renders a version's status in the consortium and, from `serving`, at this bank. */
export function renderStatusBadges({ number, status }, serving) {
  return createElement(
    "span.badges",
    renderBadge(status),
    serving.version === number && renderBadge("served"),
    serving.pinned === number && renderBadge("pinned"),
    serving.refused.includes(number) && renderBadge("refused"),
  );
}

/** Renders links to the versions that `round` continued from or combined, or `null`. */
export function renderParentLinks(model, round) {
  const numbers = [round?.plan?.start, round?.plan?.members].flat().filter(Number.isInteger);
  return numbers.length
    ? createElement(
        "span.badges",
        numbers.map((item) => renderVersionLink(model, item)),
      )
    : null;
}

/** Renders version `number` of `model`, with its lineage, evaluation and open votes. */
export async function renderVersionPage(fetchApi, model, number) {
  const [version, servingStates, evaluations, verdicts] = await Promise.all([
    fetchApi(buildApiPath("models", model, "versions", number)),
    fetchApi(buildApiPath("serving")),
    fetchApi(buildApiPath("models", model, "evaluations")),
    fetchApi(buildApiPath("models", model, "verdicts")),
  ]);
  const [round, agreement] = await Promise.all([
    version.round && fetchApi(buildApiPath("rounds", version.round)),
    version.agreement && fetchApi(buildApiPath("agreements", version.agreement)),
  ]);
  const serving = findServingState(servingStates, model);
  const [evaluation, verdict] = [evaluations, verdicts].map((list) =>
    list.find((item) => item.version === version.number),
  );
  const performanceCard = evaluation
    ? renderCard(
        "At this bank",
        renderGainStats(evaluation),
        renderLink("Curves and details", "performance", model, number),
      )
    : renderCard(
        "At this bank",
        renderEmptyState(
          "Not evaluated here",
          "An evaluation shows whether it beats what this bank can train alone.",
          renderEvaluateButton(version),
        ),
      );
  return [
    renderHeading(`Version ${version.number}`, {
      parent: [renderLink("Models", "models"), " / ", renderModelLink(model)],
      status: renderStatusBadges(version, serving),
      actions: renderActionButtons(version, serving),
    }),
    renderServingNotices(serving),
    verdict &&
      renderNotice(
        verdict.passed ? "success" : "error",
        `It ${verdict.passed ? "passes" : "fails"} this bank's rule.`,
        verdict.reason,
      ),
    renderCard("Lineage", renderLineage(version, round, agreement)),
    performanceCard,
    renderColumns(
      renderCard("Details", renderDetails(version, round)),
      renderCard("Open votes", renderOpenVotes(version)),
    ),
    version.hyperparameters != null &&
      renderCard("Shared hyperparameters", renderJson(version.hyperparameters)),
  ];
}

function renderActionButtons(version, serving) {
  const { status, number } = version;
  if (status === "revoked") return null;
  const isRefused = serving.refused.includes(number);
  return [
    isRefused && renderAllowButton(version),
    serving.waiting?.some((entry) => entry.version === number) && renderAcceptButton(version),
    serving.pinned === number
      ? renderUnpinButton(version)
      : version.held && !isRefused && renderPinButton(version),
    status !== "local" && renderVersionVoteButton("revoke", version),
    status === "superseded" && renderVersionVoteButton("roll_back", version),
    ["candidate", "rolled_back"].includes(status) && renderVersionVoteButton("promote", version),
  ];
}

function renderLineage(version, round, agreement) {
  const publicationStep = [
    "Published",
    formatVersion(version.number),
    formatTime(version.published.time),
  ];
  if (!round)
    return renderTimeline([
      ["Trained alone", version.author, "The file stays at that bank"],
      publicationStep,
    ]);
  const parents = renderParentLinks(version.model, round);
  const steps = [
    [
      "Under",
      renderAgreementLink(agreement.id),
      formatQuantity(Object.keys(agreement.signatures).length, "signature"),
    ],
    parents && ["Built on", parents],
    [
      "Trained in",
      renderRoundLink(round.id),
      `${formatQuantity(round.roster.length, "bank")}, ${formatFamily(round.plan)}`,
    ],
    publicationStep,
    [
      "Now",
      toSentenceCase(version.status),
      null,
      { champion: "done", candidate: "current", revoked: "stopped" }[version.status] ?? "past",
    ],
  ];
  return renderTimeline(steps.filter(Boolean));
}

function renderDetails({ digest, published, held, pulls, reports }, round) {
  const trialResults = Object.entries(reports).map(
    ([name, helped]) => `${name} (${helped ? "helped" : "did not help"})`,
  );
  return renderProperties([
    ["Digest", renderCode(digest)],
    ["Transaction", renderCode(published.transaction)],
    ["Trained by", round && formatList(round.roster)],
    ["Pulled by", formatList(Object.keys(pulls))],
    ["Settings tried by", trialResults.length > 0 && formatList(trialResults)],
    ["File at this node", held ? "Yes" : "No"],
  ]);
}

function renderOpenVotes({ votes }) {
  return renderTable(
    Object.entries(votes),
    {
      Vote: ([action]) => toSentenceCase(action),
      "In favour": ([, voters]) => formatList(voters),
      "#Votes": ([, voters]) => voters.length,
    },
    renderEmptyState("No vote is open"),
  );
}
