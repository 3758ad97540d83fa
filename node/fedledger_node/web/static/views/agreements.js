// The list of agreements, and the page of one agreement.
import { renderSignButton } from "../actions.js";
import {
  renderAgreementLink,
  renderBadge,
  renderCard,
  renderCode,
  renderColumns,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderNotice,
  renderProgressBar,
  renderProperties,
  renderShortHash,
  renderStats,
  renderTable,
} from "../components.js";
import { createElement } from "../dom.js";
import {
  formatCount,
  formatDate,
  formatList,
  formatPercent,
  formatTime,
  MISSING_VALUE,
} from "../format.js";
import { buildApiPath, hasRole, session } from "../session.js";

const getPromotionQuorum = ({ promotion_quorum, participants }) =>
  promotion_quorum ?? Math.floor(participants.length / 2) + 1;

/** Returns whether an agreement is proposed, is valid, and lacks this bank's signature. */
export const isAwaitingOwnSignature = ({ status, policy, awaited }) =>
  status === "proposed" && policy !== null && awaited.includes(session.node.member?.name);

function formatSignatureCount({ signatures, awaited }) {
  const signedCount = Object.keys(signatures).length;
  return `${signedCount} of ${signedCount + awaited.length}`;
}

/** Renders the list of agreements, or agreement `id` if the route names one. */
export async function renderAgreementsPage(fetchApi, [id]) {
  if (id) return renderAgreementPage(fetchApi, id);
  const table = renderTable(
    (await fetchApi(buildApiPath("agreements"))).toReversed(),
    {
      Agreement: ({ id }) => renderAgreementLink(id),
      Model: ({ model }) => model,
      Status: ({ status }) => renderBadge(status),
      "Proposed by": ({ proposer }) => proposer,
      Expires: ({ policy }) => policy && formatDate(policy.expires),
      "#Signatures": formatSignatureCount,
      "#Rounds": ({ rounds, policy }) => `${rounds} of ${formatCount(policy?.max_rounds)}`,
    },
    renderEmptyState(
      "No agreements yet",
      "A trainer proposes one with fedledger agreement propose.",
    ),
  );
  const description = "The terms on which members train together. One binds once all have signed.";
  return [renderHeading("Agreements", { description }), renderCard("All agreements", table)];
}

async function renderAgreementPage(fetchApi, id) {
  const agreement = await fetchApi(buildApiPath("agreements", id));
  const { policy, amends } = agreement;
  const canSign = isAwaitingOwnSignature(agreement) && hasRole("approver");
  const [text, difference, datasets] = await Promise.all([
    policy && fetchApi(buildApiPath("agreements", id, "text")),
    policy && amends && fetchApi(buildApiPath("agreements", id, "difference")),
    canSign && fetchApi(buildApiPath("datasets")),
  ]);
  return [
    renderHeading(`Agreement ${agreement.id}`, {
      parent: renderLink("Agreements", "agreements"),
      status: renderBadge(agreement.status),
      description:
        `On ${agreement.model}, proposed by ${agreement.proposer} ` +
        `at ${formatTime(agreement.proposed.time)}`,
      actions: canSign && renderSignButton(agreement, text, datasets),
    }),
    policy
      ? renderSummary(agreement)
      : renderNotice("error", "Its text is no valid policy.", "It cannot be signed."),
    policy && renderPrivacyWarnings(policy),
    difference && renderCard(`Changes from agreement ${amends}`, renderDiff(difference)),
    renderColumns(
      policy && renderCard("Terms and task", createElement("pre.tall", { tabindex: 0 }, text)),
      createElement(
        "div.stack",
        renderCard("Signatures", renderSignatures(agreement)),
        renderCard("Details", renderDetails(agreement)),
      ),
    ),
  ];
}

function renderSummary(agreement) {
  const { policy, rounds, awaited, budget_spent: spent } = agreement;
  const privacyStat = policy.epsilon
    ? [
        spent == null
          ? MISSING_VALUE
          : renderProgressBar(spent, "Privacy budget spent", `${formatPercent(spent)} spent`),
        `ε = ${policy.epsilon}, δ = ${policy.delta ?? MISSING_VALUE}, over all rounds`,
      ]
    : ["None", "No differential privacy is required"];
  return renderStats(
    [
      "Signatures",
      formatSignatureCount(agreement),
      awaited.length ? `Awaited: ${formatList(awaited)}` : "All have signed",
    ],
    [
      "Rounds",
      `${rounds} of ${formatCount(policy.max_rounds)}`,
      `Until ${formatDate(policy.expires)}`,
    ],
    [
      "Votes to promote",
      getPromotionQuorum(policy),
      `Of ${policy.participants.length} participants`,
    ],
    ["Privacy budget", ...privacyStat],
  );
}

function renderPrivacyWarnings({ blur, epsilon, updates_visible, membership_visible }) {
  return [
    !blur &&
      !epsilon &&
      renderNotice(
        "warning",
        "Totals may be exact.",
        "A participant can read single rows' values from them.",
      ),
    updates_visible &&
      renderNotice(
        "warning",
        "Updates may be visible.",
        "The other participants can see this bank's.",
      ),
    membership_visible &&
      renderNotice(
        "warning",
        "Membership may be visible.",
        "A participant that knows a transaction may be able to tell that it was trained on.",
      ),
  ];
}

function renderDiff(difference) {
  const classByPrefix = { "+": ".added", "-": ".removed" };
  const lines = difference
    .split("\n")
    .filter((line, index) => index > 1 || !/^(---|\+\+\+) /.test(line));
  return createElement(
    "pre",
    { tabindex: 0 },
    lines.map((line) => createElement(`div${classByPrefix[line[0]] ?? ""}`, line)),
  );
}

function renderSignatures({ signatures, awaited, withdrawn }) {
  const rows = [...Object.entries(signatures), ...awaited.map((name) => [name, null])];
  return renderTable(rows, {
    Member: ([name]) => name,
    Status: ([name, entry]) =>
      renderBadge(withdrawn.includes(name) ? "withdrawn" : entry ? "signed" : "awaited"),
    Date: ([, entry]) =>
      entry && createElement("span", { title: formatTime(entry.time) }, formatDate(entry.time)),
    Transaction: ([, entry]) => renderShortHash(entry?.transaction),
  });
}

function renderDetails({ digest, amends, dataset, hold_back, test_dataset, proposed }) {
  return renderProperties([
    ["Policy digest", renderCode(digest)],
    ["Transaction", renderCode(proposed.transaction)],
    ["Amends", amends && renderAgreementLink(amends)],
    ["This bank trains on", dataset],
    ["It holds back", test_dataset ?? (dataset && formatPercent(hold_back))],
  ]);
}
