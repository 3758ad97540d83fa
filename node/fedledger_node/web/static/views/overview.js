// The overview page: the latest evaluation, pending actions, models and recent rounds.
import {
  renderAgreementLink,
  renderCard,
  renderColumns,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderStats,
  renderTable,
  renderVersionLink,
} from "../components.js";
import { createElement } from "../dom.js";
import { formatCount, formatQuantity } from "../format.js";
import { renderServingNotices } from "../serving.js";
import { buildApiPath, report, session } from "../session.js";
import { isAwaitingOwnSignature } from "./agreements.js";
import { renderAllBanksCard, renderCurvesCard, renderGainStats } from "./evaluation.js";
import { formatMotionTitle } from "./members.js";
import { renderModelsTable } from "./models.js";
import { renderRoundsTable } from "./rounds.js";
import { findServingState } from "./version.js";

/** Renders the overview, which starts with the served model's evaluation if there is one. */
export async function renderOverviewPage(fetchApi) {
  const [members, agreements, rounds, models, servingStates, motions] = await Promise.all(
    ["members", "agreements", "rounds", "models", "serving", "motions"].map((name) =>
      fetchApi(buildApiPath(name)),
    ),
  );
  const versions = (
    await Promise.all(models.map(({ name }) => fetchApi(buildApiPath("models", name, "versions"))))
  ).flat();
  const featuredModel = servingStates.find(({ version }) => version)?.model ?? models[0]?.name;
  const evaluations = featuredModel
    ? await fetchApi(buildApiPath("models", featuredModel, "evaluations"))
    : [];
  const evaluation =
    evaluations.find(
      ({ version }) => version === findServingState(servingStates, featuredModel).version,
    ) ?? evaluations[0];
  const activeMemberCount = members.filter(({ standing }) => standing === "active").length;
  const inForceCount = agreements.filter(({ status }) => status === "in_force").length;
  const pendingCard = renderCard(
    "Waiting for this bank",
    renderPendingActions(agreements, versions, motions),
  );
  const modelsCard = renderCard("Models", renderModelsTable(models, servingStates));
  const recentRoundsCard = renderCard(
    "Recent rounds",
    renderRoundsTable(rounds.slice(0, 5)),
    renderLink("All rounds", "rounds"),
  );
  if (!evaluation) {
    return [
      renderHeading("Overview", { description: "The consortium, as this node has verified it." }),
      servingStates.map(renderServingNotices),
      renderStats(
        ["Active members", formatCount(activeMemberCount), `Of ${members.length} ever admitted`],
        ["Agreements in force", formatCount(inForceCount), `Of ${agreements.length} proposed`],
        ["Rounds", formatCount(rounds[0]?.id ?? 0), "Proposed so far"],
        ["Statements", formatCount(session.node.statements), "Signed and verified"],
      ),
      renderColumns(pendingCard, modelsCard),
      recentRoundsCard,
    ];
  }
  const description = [
    renderVersionLink(featuredModel, evaluation.version),
    ` of ${featuredModel}, on this bank's held-back rows. `,
    `${formatQuantity(activeMemberCount, "active member")}, `,
    `${formatQuantity(inForceCount, "agreement")} in force.`,
  ];
  return [
    renderHeading("Overview", { description }),
    servingStates.map(renderServingNotices),
    renderGainStats(evaluation),
    renderColumns(
      renderCurvesCard(
        evaluation,
        renderLink("Details", "performance", featuredModel, evaluation.version),
      ),
      createElement("div.stack", report ? renderAllBanksCard() : pendingCard, modelsCard),
    ),
    recentRoundsCard,
  ];
}

/** Renders the signatures and votes that are awaited from this bank. */
function renderPendingActions(agreements, versions, motions) {
  const ownName = session.node.member?.name;
  const signedModels = new Set(
    agreements
      .filter(({ signatures }) => Object.hasOwn(signatures, ownName))
      .map(({ model }) => model),
  );
  const getChampionNumber = (model) =>
    versions.find((item) => item.model === model && item.status === "champion")?.number ?? 0;
  const needsVote = ({ model, number, status, votes }) => {
    const voterLists = Object.values(votes);
    if (!signedModels.has(model) || voterLists.some((voters) => voters.includes(ownName)))
      return false;
    return voterLists.length > 0 || (status === "candidate" && number > getChampionNumber(model));
  };
  const rows = [
    ...agreements
      .filter(isAwaitingOwnSignature)
      .map(({ id, model }) => [renderAgreementLink(id), `Signature, on ${model}`]),
    ...versions
      .filter(needsVote)
      .map(({ model, number }) => [renderVersionLink(model, number), `Vote, on ${model}`]),
    ...motions
      .filter(({ voters }) => !voters.includes(ownName))
      .map((item) => [renderLink(formatMotionTitle(item), "members"), "Vote, on membership"]),
  ];
  const columns = { What: ([subject]) => subject, Needs: ([, requiredAction]) => requiredAction };
  return renderTable(
    rows,
    columns,
    renderEmptyState("Nothing is waiting", "Agreements to sign and votes to cast show here."),
  );
}
