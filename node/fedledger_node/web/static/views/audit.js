// The audit trail: the ledger's statements and the node's audit log.
import {
  buildHref,
  buildPagePath,
  renderBadge,
  renderCard,
  renderCode,
  renderEmptyState,
  renderFootnote,
  renderHeading,
  renderMuted,
  renderPagination,
  renderShortHash,
  renderTable,
  renderTabs,
} from "../components.js";
import { createElement } from "../dom.js";
import { formatTime } from "../format.js";
import { buildApiPath, hasRole, report } from "../session.js";

/** Renders the ledger's statements, or the node's audit log if `tab` is "node". */
export async function renderAuditPage(fetchApi, [tab], { before }) {
  const isNodeTab = tab === "node";
  return [
    renderHeading("Audit trail", {
      description: "What the members signed, and what people did at this node.",
    }),
    renderTabs("Trail", [
      ["Ledger", buildHref("audit"), !isNodeTab],
      ["This node", buildHref("audit", "node"), isNodeTab],
    ]),
    await (isNodeTab ? renderNodeLog : renderLedgerLog)(fetchApi, before),
  ];
}

const splitCamelCase = (kind) =>
  kind.replace(/(?<=.)[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`);

async function renderLedgerLog(fetchApi, before) {
  const statements = await fetchApi(buildPagePath(buildApiPath("statements"), before));
  const table = renderTable(
    statements,
    {
      "#No.": ({ number }) => number,
      Time: ({ time }) => formatTime(time),
      "Signed by": ({ member, signer }) => member ?? renderShortHash(signer),
      Statement: ({ kind }) => splitCamelCase(kind),
      About: ({ about }) =>
        Object.entries(about)
          .map((pair) => pair.join(" "))
          .join(", ") || null,
      Transaction: ({ transaction }) => renderShortHash(transaction),
    },
    renderEmptyState("Nothing is on the ledger yet"),
  );
  const note = renderFootnote(
    "The node checked each statement against the ledger's rules. " +
      "An auditor does so with fedledger verify.",
  );
  const pagination =
    !report &&
    renderPagination(
      statements.map(({ number }) => number),
      before,
      "audit",
    );
  return renderCard("Signed statements", [table, note], pagination);
}

async function renderNodeLog(fetchApi, before) {
  if (!report && !hasRole("admin")) {
    return renderCard(
      "Requests",
      renderEmptyState(
        "Only an admin may read this log",
        "The ledger's trail is open to every reader.",
      ),
    );
  }
  const entries = await fetchApi(buildPagePath(buildApiPath("audit"), before));
  const table = renderTable(entries, {
    "#No.": ({ number }) => number,
    Time: ({ at }) => formatTime(at),
    Person: ({ person }) => person ?? renderMuted("no valid token"),
    Action: ({ action, detail }) =>
      createElement("div", renderCode(action), createElement("small", detail)),
    Status: ({ status }) => status && renderBadge(status < 400 ? "passed" : "failed", status),
  });
  const pagination =
    !report &&
    renderPagination(
      entries.map(({ number }) => number),
      before,
      "audit",
      "node",
    );
  return renderCard(
    "Requests",
    [table, renderFootnote("Every request that can change state, and every one that failed.")],
    pagination,
  );
}
