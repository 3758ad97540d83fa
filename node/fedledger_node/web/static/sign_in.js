// The sign-in page, shown while the user has no valid token.
import { renderError, renderNotice } from "./components.js";
import { renderField } from "./dialog.js";
import { createElement, setChildren } from "./dom.js";
import { buildApiPath, ProblemError, sendRequest, settings, storeToken } from "./session.js";

const renderInput = (name, type, autocomplete) =>
  createElement("input", { name, type, autocomplete, required: true });

async function signInWithPassword(credentials) {
  storeToken((await sendRequest("POST", buildApiPath("sign-in"), credentials)).token, true);
}

function signInWithToken({ token }) {
  if (!/^[\w-]+$/.test(token.trim())) {
    throw new ProblemError({ detail: "That is not a token.", remedy: "A token starts with flt_." });
  }
  storeToken(token.trim(), false);
}

/**
 * Renders the sign-in page.
 * @param {Function} onSignedIn Called after a token has been stored.
 * @param {Error} [error] The reason why the previous token was rejected.
 * @returns {HTMLElement}
 */
export function renderSignInPage(onSignedIn, error) {
  const errorContainer = createElement("div", error && renderError(error));
  const renderForm = (signIn, ...content) => {
    const onsubmit = async (event) => {
      event.preventDefault();
      try {
        await signIn(Object.fromEntries(new FormData(event.target)));
        onSignedIn();
      } catch (signInError) {
        setChildren(errorContainer, renderError(signInError));
      }
    };
    return createElement("form", { onsubmit }, content);
  };
  const forms = [
    settings.hasLdap &&
      renderForm(
        signInWithPassword,
        renderField("Name", renderInput("name", "text", "username")),
        renderField("Password", renderInput("password", "password", "current-password")),
        createElement("button.primary", "Sign in"),
      ),
    renderForm(
      signInWithToken,
      renderField("Token", renderInput("token", "password", "off"), "From your node's admin."),
      createElement(settings.hasLdap ? "button.plain" : "button.primary", "Sign in with a token"),
    ),
  ];
  const insecureContextNotice = renderNotice(
    "error",
    "Credentials would be sent unencrypted.",
    "Use an https address.",
  );
  return createElement(
    "main.sign-in",
    createElement("p.brand", "Fedledger"),
    createElement(
      "div.card",
      createElement("h1", "Sign in to this node"),
      errorContainer,
      isSecureContext ? forms : insecureContextNotice,
    ),
  );
}
