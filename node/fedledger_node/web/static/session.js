// The data source: the node's REST API with the user's token, or a report's recorded responses.
import { encodePath } from "./format.js";

/** The settings that the server embedded in the document. */
export const settings = JSON.parse(document.getElementById("settings").textContent);

/** The recorded data if this document is a report, and otherwise `undefined`. */
export const report = settings.report;

/** `principal` is the signed-in user, and `node` is the latest response of `/v1/node`. */
export const session = { principal: null, node: null };

const TOKEN_STORAGE_KEY = "fedledger";
const getStoredToken = () => JSON.parse(sessionStorage.getItem(TOKEN_STORAGE_KEY));

/** An error with the `detail`, `remedy` and `status` of an RFC 9457 problem document. */
export class ProblemError extends Error {
  constructor({ detail, remedy, status }) {
    super(detail);
    Object.assign(this, { remedy, status });
  }
}

/** Returns the relative URL of the API route that consists of `segments`. */
export const buildApiPath = (...segments) => `v1/${encodePath(segments)}`;

/** Returns whether the signed-in user has `role` or is an admin. Always false in a report. */
export const hasRole = (role) =>
  !report &&
  session.principal.roles.some((grantedRole) => grantedRole === role || grantedRole === "admin");

/** Returns whether this tab has a stored token. */
export const hasToken = () => getStoredToken() !== null;

/** Removes the stored token without revoking it. */
export const clearToken = () => sessionStorage.removeItem(TOKEN_STORAGE_KEY);

/**
 * Stores a token in this tab's session storage.
 * @param {string} token
 * @param {boolean} temporary Whether it was issued for this session, so that sign-out revokes it.
 */
export function storeToken(token, temporary) {
  sessionStorage.setItem(TOKEN_STORAGE_KEY, JSON.stringify({ token, temporary }));
}

/** Revokes the token if it is temporary, and removes it from storage even if that fails. */
export async function signOut() {
  try {
    if (getStoredToken().temporary) await sendRequest("DELETE", buildApiPath("sign-in"));
  } finally {
    clearToken();
  }
}

/**
 * Sends a request to the node, with the stored token.
 * @param {string} method
 * @param {string} path A path from `buildApiPath`.
 * @param {object} [body] The JSON body.
 * @returns {Promise<*>} The parsed JSON, or the text of a response of another type.
 * @throws {ProblemError} If the node is unreachable or responds with an error.
 */
export async function sendRequest(method, path, body) {
  const headers = hasToken() ? { authorization: `Bearer ${getStoredToken().token}` } : {};
  if (body) headers["content-type"] = "application/json";
  const options = { method, headers, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(path, { ...options, redirect: "error" }).catch(() => {
    throw new ProblemError({
      detail: "The node does not respond.",
      remedy: "Check that it is running.",
    });
  });
  const isJson = response.headers.get("content-type")?.includes("json");
  const responseBody = await (isJson ? response.json() : response.text());
  if (response.ok) return responseBody;
  const { status } = response;
  throw new ProblemError(
    isJson ? responseBody : { detail: `The request failed (${status}).`, status },
  );
}

/**
 * Returns the response for `path`, from the node or from the report's recording.
 * @param {string} path A path from `buildApiPath`.
 * @returns {Promise<*>}
 * @throws {ProblemError} If the request fails, or the report has no response for `path`.
 */
export async function fetchResource(path) {
  if (!report) return sendRequest("GET", path);
  if (Object.hasOwn(report.responses, path)) return report.responses[path];
  throw new ProblemError({ detail: "This report does not contain that page.", status: 404 });
}
