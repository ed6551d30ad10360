// DOM and formatting helpers. Strings are inserted only as text nodes, so a lot name cannot inject HTML.

export const getElement = (id) => document.getElementById(id);
export const formatName = (name) => name.replaceAll("_", " ");
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatCount = (count) => Math.round(count).toLocaleString("en");

export function formatPercent(count, total, decimalPlaces = 1) {
  return total ? `${((100 * count) / total).toFixed(decimalPlaces)}%` : "–";
}

export function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

export function createToggleButton(isPressed, onclick, ...children) {
  const button = createElement("button", { onclick }, ...children);
  button.setAttribute("aria-pressed", isPressed);
  return button;
}

export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

const renderedJsonById = new Map();

/**
 * Replace the children of element `id` with `buildChildren(data)`, only if `data` has changed since the last call.
 * Replacing a button during a touch would lose its click event.
 */
export function renderIfChanged(id, data, buildChildren) {
  const json = JSON.stringify(data);
  if (renderedJsonById.get(id) !== json) getElement(id).replaceChildren(...buildChildren(data));
  renderedJsonById.set(id, json);
}

export function createTuberCard({ picture: imageUrl, reasons }) {
  const image = imageUrl ? createElement("img", { src: imageUrl, alt: "" }) : createElement("div", { className: "placeholder" });
  return createElement("figure", {}, image, createElement("figcaption", {}, reasons.map(formatName).join("\n")));
}

/** Show the modal dialog, and resolve to true if the operator confirms. Without `confirmLabel`, it has only a Close button. */
export function showDialog(title, content, confirmLabel) {
  const dialog = getElement("dialog");
  setText("dialog-title", title);
  setText("dialog-confirm", confirmLabel ?? "");
  setText("dialog-cancel", confirmLabel ? "Cancel" : "Close");
  getElement("dialog-confirm").hidden = !confirmLabel;
  getElement("dialog-content").replaceChildren(...[content].flat());
  dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}
