// What this bank serves: its problems, and the buttons that change it. Each exported button is
// `false` if the signed-in user is not an approver.
import { renderCode, renderNotice } from "./components.js";
import { renderActionButton } from "./dialog.js";
import { formatDecimal, formatVersion } from "./format.js";
import { buildApiPath, hasRole, sendRequest } from "./session.js";

const LOCAL_EFFECT_TEXT = "It takes effect at once, at this bank only. Nothing is signed.";

/** Returns the dialog properties that identify a version. */
export const getVersionProperties = ({ model, number, digest }) => [
  ["Model", model],
  ["Version", number],
  ["Digest", digest && renderCode(digest)],
];

const formatServed = ({ version, threshold }) =>
  version ? `version ${version}, at the threshold ${formatDecimal(threshold)}` : "no version";

/**
 * Renders a model's stop, its warnings and its waiting versions.
 * @param {object} serving The model's `ServingInfo`.
 * @returns {Array<HTMLElement|false>}
 */
export function renderServingNotices({ model, stopped, revoked, warnings = [], waiting = [] }) {
  return [
    stopped && renderNotice("error", `${model} is stopped.`, "Its payments are refused."),
    ...warnings.map((text) => renderNotice(revoked ? "error" : "warning", `${model}:`, text)),
    ...waiting.map(({ version, detail }) =>
      renderNotice("warning", `${formatVersion(version)} of ${model} is waiting.`, detail),
    ),
  ];
}

/** Renders the `ServingInfo` that a previewed action would result in. */
export const renderServingOutcome = (serving) => [
  renderNotice("neutral", "Outcome:", `This bank will serve ${formatServed(serving)}.`),
  renderServingNotices(serving),
];

/**
 * Renders a button whose dialog previews `request`, a `[method, route, body]`, to the serving API.
 * The confirmed request fails unless it serves the version that the preview showed.
 */
function renderServingButton(label, effect, version, request, className) {
  const [method, route, body] = request;
  const send = (query) => {
    const path = buildApiPath("serving", version.model, ...route);
    const parameters = new URLSearchParams({ version: version.number, ...query });
    return sendRequest(method, `${path}?${parameters}`, body);
  };
  const getDialogOptions = () => {
    let preview;
    return {
      title: `${label}: version ${version.number}`,
      effect: `${effect} ${LOCAL_EFFECT_TEXT}`,
      properties: getVersionProperties(version),
      async renderPreview() {
        preview = await send({ dry_run: true });
        return renderServingOutcome(preview);
      },
      async submit() {
        const serving = await send({ expect: preview.version ?? 0 });
        return `This bank now serves ${formatServed(serving)}.`;
      },
    };
  };
  return hasRole("approver") && renderActionButton(label, getDialogOptions, className);
}

/** Renders the button that pins `version` at this bank. */
export function renderPinButton(version) {
  const effect = "This bank scores with this version, whatever the consortium promotes.";
  return renderServingButton("Pin", effect, version, ["PUT", ["pin"], { version: version.number }]);
}

/** Renders the button that lets the waiting `version` take over. */
export function renderAcceptButton(version) {
  const effect = "This version takes over without further waiting. Later promotions still apply.";
  const request = ["POST", ["accept"], { version: version.number }];
  return renderServingButton("Accept", effect, version, request);
}

/** Renders the button that removes the pin of `version`. */
export function renderUnpinButton(version) {
  const effect = "This bank follows the consortium's champion again.";
  return renderServingButton("Unpin", effect, version, ["DELETE", ["pin"]]);
}

/** Renders the button that refuses the served `version` and serves the previous one. */
export function renderLocalRollbackButton(version) {
  const effect = "This bank refuses this version, and returns to the one that it served before.";
  return renderServingButton("Roll back here", effect, version, ["POST", ["rollback"]], "danger");
}

/** Renders the button that allows the refused `version` to be served again. */
export function renderAllowButton(version) {
  const effect = "This bank lifts its refusal, and serves this version if it is the champion.";
  return renderServingButton("Allow", effect, version, ["DELETE", ["refusals", version.number]]);
}
