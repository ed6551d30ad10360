// Let the operator correct a tuber's label. The daemon saves the frame as a training sample; sorting is unaffected.

import { fetchJson, runWithErrorDialog } from "./api.js";
import { createElement, createTuberCard, formatName, showDialog } from "./dom.js";

const NORMAL_LABEL = "normal";

export function createCorrectableCard(tuber) {
  const card = createTuberCard(tuber);
  if (!tuber.picture) return card;
  card.setAttribute("role", "button");
  // The card may be replaced between pointerdown and click, so the tuber is captured at pointerdown.
  card.onpointerdown = () => addEventListener("click", () => runWithErrorDialog(() => correctLabel(tuber)), createSingleTapOptions());
  return card;
}

/** Return `addEventListener` options that remove the listener after one event, or at the next pointerdown or pointercancel. */
function createSingleTapOptions() {
  const abortController = new AbortController();
  for (const eventType of ["pointerdown", "pointercancel"]) {
    addEventListener(eventType, () => abortController.abort(), { capture: true, signal: abortController.signal });
  }
  return { once: true, signal: abortController.signal };
}

async function correctLabel(tuber) {
  const { defects } = await fetchJson("/api/teaching");
  const alternativeLabels = [NORMAL_LABEL, ...defects].filter((label) => label !== tuber.reasons[0]);
  const options = alternativeLabels.map((value) => createElement("option", { value }, value === NORMAL_LABEL ? "good" : formatName(value)));
  const labelSelect = createElement("select", {}, ...options);
  const content = [
    createElement("div", { className: "tubers single" }, createTuberCard(tuber)),
    createElement("label", {}, "It is really", labelSelect),
  ];
  if (await showDialog("Is this one wrong?", content, "Mark wrong")) {
    await fetchJson("/api/correct", { run: tuber.run, number: tuber.number, defect: labelSelect.value });
  }
}
