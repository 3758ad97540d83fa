// The members page: members, open membership votes and applications.
import { renderMotionVoteButton } from "../actions.js";
import {
  renderBadge,
  renderCard,
  renderCode,
  renderEmptyState,
  renderFootnote,
  renderHeading,
  renderMuted,
  renderProperties,
  renderShortHash,
  renderTable,
} from "../components.js";
import { formatList, toSentenceCase } from "../format.js";
import { buildApiPath, session } from "../session.js";

/** Formats a membership motion as its action and the member's name. */
export const formatMotionTitle = ({ action, member }) =>
  `${toSentenceCase(action)} ${member ?? ""}`.trim();

/** Renders the members, the open membership votes and the applications. */
export async function renderMembersPage(fetchApi) {
  const [members, motions, applications] = await Promise.all(
    ["members", "motions", "applications"].map((name) => fetchApi(buildApiPath(name))),
  );
  const { node } = session;
  const membersTable = renderTable(members, {
    Member: ({ name }) => [name, name === node.member?.name && renderMuted(" (this bank)")],
    Standing: ({ standing }) => renderBadge(standing),
    "Signing address": ({ address }) => renderCode(address),
    "Encryption key": ({ exchange_key }) => renderShortHash(exchange_key),
  });
  const motionsTable = renderTable(
    motions,
    {
      Motion: formatMotionTitle,
      "In favour": ({ voters }) => formatList(voters),
      "#Votes": ({ voters, needed }) => `${voters.length} of ${needed}`,
      "#Action": (motion) => renderMotionVoteButton(motion, formatMotionTitle(motion)) || null,
    },
    renderEmptyState(
      "No vote on membership is open",
      "An approver opens one with fedledger member.",
    ),
  );
  const applicationsTable = renderTable(applications, {
    Name: ({ name }) => name,
    "Signing address": ({ address }) => renderCode(address),
  });
  return [
    renderHeading("Members", {
      description: "A majority of the active members admits, suspends or removes.",
    }),
    renderCard("Members", membersTable),
    renderCard("Open votes", motionsTable),
    applicationsTable &&
      renderCard("Applications", [
        applicationsTable,
        renderFootnote(
          "Anyone can apply under any free name. Admit a bank by the card that it gave you.",
        ),
      ]),
    renderCard(
      "Consortium",
      renderProperties([
        ["Id", renderCode(node.consortium)],
        ["Hub", renderCode(node.hub)],
        ["This node signs as", renderCode(node.address)],
      ]),
    ),
  ];
}
