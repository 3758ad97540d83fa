// Confirmation dialogs. Every action states its effect, and runs only after the user confirms it.
import { renderButton, renderError, renderProperties } from "./components.js";
import { createElement, setChildren } from "./dom.js";

/** Renders the form control `control` with its `label` and an optional `hint`. */
export function renderField(label, control, hint) {
  return createElement(
    "div.field",
    createElement("label", createElement("span", label), control),
    hint && createElement("small", hint),
  );
}

/**
 * Renders a button that opens a confirmation dialog.
 * @param {string} label The text of the button and of the dialog's confirm button.
 * @param {Function} getDialogOptions Returns the dialog's `title`, `effect`, `properties`,
 *   `extraContent` and `submit`. `submit` receives the form's values and resolves to a message,
 *   which is dispatched as an `actioncompleted` event. If it rejects, the dialog shows the error.
 *   An optional `renderPreview` resolves to the action's outcome, and confirming waits for it.
 * @param {string} [className] "plain", "primary" or "danger".
 * @returns {HTMLButtonElement}
 */
export function renderActionButton(label, getDialogOptions, className = "plain") {
  return renderButton(label, () => openDialog(label, getDialogOptions(), className), className);
}

function openDialog(label, options, className) {
  const { title, effect, properties, extraContent, renderPreview, submit } = options;
  const previewContainer = createElement("div.stack", renderPreview && "Checking the outcome…");
  const errorContainer = createElement("div");
  const confirmButton = createElement(
    `button.${className === "danger" ? "destructive" : "primary"}`,
    label,
  );
  const cancelButton = renderButton("Cancel", () => dialog.close());
  const setBusy = (isBusy) => {
    confirmButton.disabled = cancelButton.disabled = isBusy;
    setChildren(confirmButton, isBusy ? "Working…" : label);
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    setBusy(true);
    try {
      const detail = await submit(values);
      dialog.close();
      dispatchEvent(new CustomEvent("actioncompleted", { detail }));
    } catch (error) {
      setChildren(errorContainer, renderError(error));
      setBusy(false);
      cancelButton.focus();
    }
  };
  const dialog = createElement(
    "dialog",
    {
      "aria-label": title,
      onclose: () => dialog.remove(),
      oncancel: (event) => cancelButton.disabled && event.preventDefault(),
    },
    createElement(
      "form",
      { onsubmit },
      createElement("h2", title),
      createElement(
        "div.body",
        createElement("p", effect),
        renderProperties(properties),
        extraContent,
        renderPreview && previewContainer,
      ),
      errorContainer,
      createElement("footer.actions", cancelButton, confirmButton),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  cancelButton.focus();
  if (!renderPreview) return;
  confirmButton.disabled = true;
  renderPreview().then(
    (content) => {
      setChildren(previewContainer, content);
      confirmButton.disabled = false;
    },
    (error) => setChildren(previewContainer, renderError(error)),
  );
}
