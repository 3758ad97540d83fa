// Buttons for the actions that change state. Each exported function returns `false` instead of a
// button if the signed-in user may not take the action.
import { renderCode, renderNotice } from "./components.js";
import { renderActionButton, renderField } from "./dialog.js";
import { createElement } from "./dom.js";
import { formatList, formatPercent, formatQuantity } from "./format.js";
import { getVersionProperties, renderServingOutcome } from "./serving.js";
import { buildApiPath, hasRole, sendRequest, session } from "./session.js";

const getSignerProperty = () => [
  "Signed as",
  [session.node.member.name, " ", renderCode(session.node.address)],
];
const canVote = () => hasRole("approver") && session.node.member?.standing === "active";
/** The option value for no test data set. No name of a data set contains a slash. */
const NO_TEST_DATASET = "/";
const LEDGER_EFFECT_TEXT =
  "The statement goes on the ledger, where every member sees it, and stays there.";

/**
 * Renders the button that signs an agreement.
 * @param {object} agreement The `AgreementInfo`, whose digest is the only one that gets signed.
 * @param {string} text The agreement's terms as prose.
 * @param {Array} datasets The node's data sets, one of which the user selects for training.
 * @returns {HTMLButtonElement|false}
 */
export function renderSignButton(agreement, text, datasets) {
  const { id, digest } = agreement;
  // No data set is preselected, so that an approver cannot train on test rows by accident.
  const renderDatasetSelect = (fieldName, ...extraOptions) =>
    createElement(
      "select",
      { name: fieldName, required: true },
      createElement("option", { value: "" }, "Choose one"),
      datasets.map(({ name, rows }) =>
        createElement("option", { value: name }, `${name} (${formatQuantity(rows, "row")})`),
      ),
      extraOptions,
    );
  const percentAttributes = {
    name: "holdoutPercent",
    type: "number",
    min: 0,
    max: 90,
    step: "any",
  };
  const getDialogOptions = () => ({
    title: `Sign agreement ${id}`,
    effect:
      "Once all have signed, this node joins every round within the terms. " + LEDGER_EFFECT_TEXT,
    properties: [
      ["Statement", "Sign agreement"],
      ["Policy digest", renderCode(digest)],
      getSignerProperty(),
    ],
    extraContent: [
      createElement("pre", { tabindex: 0 }, text),
      !datasets.length &&
        renderNotice("warning", "This node has no data set.", "Register one first."),
      renderField("Data set to train on", renderDatasetSelect("dataset")),
      agreement.policy.epsilon
        ? renderField(
            "Data set to test on",
            renderDatasetSelect(
              "testDataset",
              createElement("option", { value: NO_TEST_DATASET }, "None: do not evaluate"),
            ),
            "Later rows, to test versions on. A private agreement holds back no training rows.",
          )
        : renderField(
            "Percent to hold back",
            createElement("input", percentAttributes),
            "The latest rows, to test versions on. If empty: as this bank last chose, or 20.",
          ),
    ],
    async submit({ dataset, holdoutPercent, testDataset }) {
      const request = { dataset, digest };
      if (holdoutPercent) request.hold_back = holdoutPercent / 100;
      if (testDataset === NO_TEST_DATASET) request.hold_back = 0;
      else request.test_dataset = testDataset;
      const { awaited, changes, hold_back, test_dataset } = await sendRequest(
        "PUT",
        buildApiPath("agreements", id, "signature"),
        request,
      );
      const outcome = changes.length
        ? `This bank had signed already: ${formatList(changes)}.`
        : "Signed.";
      const status = awaited.length ? `Still awaited: ${formatList(awaited)}.` : "It is in force.";
      return `${outcome} ${status} This bank holds back ${test_dataset ?? formatPercent(hold_back)}.`;
    },
  });
  return canVote() && renderActionButton("Sign", getDialogOptions, "primary");
}

/** The label, the description of the effect, and the CSS class for each vote action. */
const VOTE_BUTTONS = {
  promote: ["Vote to promote", "it becomes the champion, which banks serve by default", "primary"],
  roll_back: ["Vote to roll back", "it replaces the current champion", "plain"],
  revoke: ["Vote to revoke", "it is withdrawn permanently, and banks replace it", "danger"],
};

/**
 * Renders the button that votes on a version, unless this bank has already cast that vote.
 * @param {string} voteAction "promote", "roll_back" or "revoke".
 * @param {object} version The version. For "roll_back" it is the one to restore.
 * @returns {HTMLButtonElement|false}
 */
export function renderVersionVoteButton(voteAction, version) {
  const [label, effectText, className] = VOTE_BUTTONS[voteAction];
  const { model, number } = version;
  const request = { action: voteAction, version: number };
  const getDialogOptions = () => ({
    title: `${label}${voteAction === "roll_back" ? " to" : ""} version ${number}`,
    effect: `If the vote carries, ${effectText}. ${LEDGER_EFFECT_TEXT}`,
    properties: [["Statement", label], ...getVersionProperties(version), getSignerProperty()],
    async renderPreview() {
      const path = buildApiPath("serving", model, "vote-preview");
      return renderServingOutcome(await sendRequest("POST", path, request));
    },
    async submit() {
      const { carried, voters } = await sendRequest(
        "POST",
        buildApiPath("models", model, "votes"),
        request,
      );
      return formatVoteResult(carried, voters);
    },
  });
  const hasVoted = version.votes?.[voteAction]?.includes(session.node.member?.name);
  return canVote() && !hasVoted && renderActionButton(label, getDialogOptions, className);
}

/** Renders the button that votes for a membership motion, unless this bank already has. */
export function renderMotionVoteButton({ voters, needed, carried, ...motion }, title) {
  // The rest pattern leaves in `motion` only the fields that the request accepts.
  const keyWarning =
    motion.address && "Compare the keys with the card that you have from their owner. ";
  const getDialogOptions = () => ({
    title: `Vote: ${title}`,
    effect:
      `${keyWarning || ""}It carries with ${formatQuantity(needed, "vote")}. ` + LEDGER_EFFECT_TEXT,
    properties: [
      ["Statement", title],
      ["Signing address", motion.address && renderCode(motion.address)],
      ["Encryption key", motion.exchange_key && renderCode(motion.exchange_key)],
      ["Hub", motion.url && renderCode(motion.url)],
      getSignerProperty(),
    ],
    async submit() {
      const response = await sendRequest("POST", buildApiPath("motions"), motion);
      return formatVoteResult(response.carried, response.voters);
    },
  });
  return (
    canVote() &&
    !voters.includes(session.node.member.name) &&
    renderActionButton("Vote", getDialogOptions)
  );
}

function formatVoteResult(carried, voters) {
  return `${carried ? "The vote carried" : "The vote is open"}. In favour: ${formatList(voters)}.`;
}

/** Renders the button that evaluates `version`, if this node has its file. */
export function renderEvaluateButton(version) {
  const getDialogOptions = () => ({
    title: `Evaluate version ${version.number}`,
    effect:
      "The node trains a model on this bank's rows alone, and compares the two on the rows that " +
      "it holds back. That can take minutes. Nothing leaves the bank.",
    properties: getVersionProperties(version),
    async submit() {
      await sendRequest(
        "POST",
        buildApiPath("models", version.model, "versions", version.number, "evaluation"),
      );
      return `Version ${version.number} is evaluated.`;
    },
  });
  return hasRole("trainer") && version.held && renderActionButton("Evaluate", getDialogOptions);
}
