// The list of models, and the page of one model.
import { renderVersionVoteButton } from "../actions.js";
import {
  buildPagePath,
  renderBadge,
  renderCard,
  renderColumns,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderModelLink,
  renderPagination,
  renderRoundLink,
  renderShortHash,
  renderStats,
  renderTable,
  renderTimeline,
  renderVersionLink,
} from "../components.js";
import { createElement } from "../dom.js";
import {
  formatCount,
  formatDate,
  formatDecimal,
  formatList,
  formatTime,
  formatVersion,
  toSentenceCase,
} from "../format.js";
import { renderLocalRollbackButton, renderServingNotices, renderUnpinButton } from "../serving.js";
import { buildApiPath } from "../session.js";
import {
  findServingState,
  renderParentLinks,
  renderStatusBadges,
  renderVersionPage,
} from "./version.js";

/** Renders the empty state of a node that has no model. */
export const renderNoModels = () =>
  renderEmptyState("No models yet", "The first round or local version makes one.");

/** Renders `models` with each one's champion and its served version from `servingStates`. */
export function renderModelsTable(models, servingStates) {
  return renderTable(
    models,
    {
      Model: ({ name }) => renderModelLink(name),
      Champion: ({ name, champion }) => renderVersionLink(name, champion),
      "Served here": ({ name }) => {
        const { version, pinned } = findServingState(servingStates, name);
        return [renderVersionLink(name, version), " ", pinned && renderBadge("pinned")];
      },
      "#Versions": ({ versions }) => formatCount(versions),
    },
    renderNoModels(),
  );
}

/** Renders the list of models, one model or one version, depending on the route. */
export async function renderModelsPage(fetchApi, [model, number], { before }) {
  if (number) return renderVersionPage(fetchApi, model, number);
  if (model) return renderModelPage(fetchApi, model, before);
  const [models, servingStates] = await Promise.all([
    fetchApi(buildApiPath("models")),
    fetchApi(buildApiPath("serving")),
  ]);
  const description = "The consortium votes on a champion. Each bank decides what it serves.";
  return [
    renderHeading("Models", { description }),
    servingStates.map(renderServingNotices),
    renderCard("All models", renderModelsTable(models, servingStates)),
  ];
}

async function renderModelPage(fetchApi, model, before) {
  const [versions, decisions, evaluations, rounds, servingStates, history] = await Promise.all([
    fetchApi(buildPagePath(buildApiPath("models", model, "versions"), before)),
    fetchApi(buildApiPath("models", model, "decisions")),
    fetchApi(buildApiPath("models", model, "evaluations")),
    fetchApi(buildApiPath("rounds")),
    fetchApi(buildApiPath("serving")),
    fetchApi(buildApiPath("serving", model, "history")),
  ]);
  const serving = findServingState(servingStates, model);
  const servedVersion = { model, number: serving.version, digest: serving.digest };
  const formerChampion = versions.find(({ number }) => number === serving.former_champion) ?? {
    model,
    number: serving.former_champion,
  };
  const latestDecision = decisions.at(-1);
  const versionsTable = renderTable(versions, {
    Version: ({ number }) => renderVersionLink(model, number),
    Status: (version) => renderStatusBadges(version, serving),
    "Made by": ({ round, author }) => author ?? renderRoundLink(round),
    "Built on": ({ round }) =>
      renderParentLinks(
        model,
        rounds.find(({ id }) => id === round),
      ),
    Digest: ({ digest }) => renderShortHash(digest),
    Published: ({ published }) => formatTime(published.time),
    "#Average precision": ({ number }) =>
      formatDecimal(
        evaluations.find((item) => item.version === number)?.candidate.average_precision.value,
      ),
  });
  const servingHistoryTable = renderTable(
    history,
    {
      Since: ({ time }) => formatTime(time),
      Served: ({ version }) => renderVersionLink(model, version),
      "Changed by": ({ person }) => person ?? "the ledger",
    },
    renderEmptyState("This bank has served no version"),
  );
  const decisionsTable = renderTable(
    decisions.toReversed(),
    {
      Decision: ({ action }) => renderBadge(action),
      Champion: ({ champion }) => renderVersionLink(model, champion),
      Voters: ({ voters }) => formatList(voters),
    },
    renderEmptyState("No vote has carried", "Open a candidate to vote on it."),
  );
  const championHistory = decisions
    .slice(-5)
    .map((item) => [
      toSentenceCase(item.action),
      formatVersion(item.champion),
      formatTime(item.time),
      item === latestDecision ? "done" : "past",
    ]);
  return [
    renderHeading(model, {
      parent: renderLink("Models", "models"),
      actions: [
        serving.pinned &&
          renderUnpinButton(
            serving.pinned === servedVersion.number
              ? servedVersion
              : { model, number: serving.pinned },
          ),
        serving.version && renderLocalRollbackButton(servedVersion),
      ],
    }),
    renderServingNotices(serving),
    renderStats(
      [
        "Champion",
        formatVersion(latestDecision?.champion),
        latestDecision ? `Since ${formatDate(latestDecision.time)}` : "No vote has carried",
      ],
      [
        "Served here",
        formatVersion(serving.version),
        serving.pinned ? `Version ${serving.pinned} is pinned` : "Nothing is pinned",
      ],
      [
        "Refused here",
        serving.refused.length,
        serving.refused.length ? formatList(serving.refused.map(formatVersion)) : "No version",
      ],
    ),
    latestDecision &&
      renderCard(
        "Champion history",
        renderTimeline(championHistory),
        serving.former_champion && renderVersionVoteButton("roll_back", formerChampion),
      ),
    renderCard(
      "Versions",
      versionsTable,
      renderPagination(
        versions.map(({ number }) => number),
        before,
        "models",
        model,
      ),
    ),
    renderColumns(
      renderCard("The consortium's decisions", decisionsTable),
      createElement("div.stack", renderCard("What this bank served", servingHistoryTable)),
    ),
  ];
}
