// The Recipe tab: select a recipe, and preview a sensitivity on the recent tubers before applying it.

import { fetchJson, sendCommand } from "./api.js";
import {
  capitalize,
  createElement,
  createToggleButton,
  createTuberCard,
  formatName,
  formatPercent,
  getElement,
  renderIfChanged,
  setText,
  showDialog,
} from "./dom.js";

const SENSITIVITY_STEP = 5;

const slider = getElement("sensitivity");
let recipeStatus;
let selectedDefectName;
let pendingSensitivity = null; // the slider's value, until it is applied or discarded
let isPreviewInFlight = false;

const getSelectedDefect = () => recipeStatus.defects.find(({ name }) => name === selectedDefectName) ?? recipeStatus.defects[0];

function buildSensitivityRequest() {
  const defect = getSelectedDefect();
  return { recipe: recipeStatus.recipe, defect: defect.name, value: pendingSensitivity ?? defect.value };
}

export async function loadData() {
  const previousRecipe = recipeStatus?.recipe;
  recipeStatus = await fetchJson("/api/recipes");
  if (recipeStatus.recipe !== previousRecipe) pendingSensitivity = null;
  await renderTab();
}

function renderTab() {
  const { name: defectName, value: activeSensitivity, written: recipeSensitivity } = getSelectedDefect();
  const displayedSensitivity = pendingSensitivity ?? activeSensitivity;
  setText("model", `model ${recipeStatus.model}`);
  renderIfChanged("recipes", [recipeStatus.recipes, recipeStatus.recipe], () =>
    recipeStatus.recipes.map((recipe) => createToggleButton(recipe === recipeStatus.recipe, () => selectRecipe(recipe), recipe)),
  );
  renderIfChanged("defects", [recipeStatus.defects, defectName], () =>
    recipeStatus.defects.map(({ name, value }) =>
      createToggleButton(name === defectName, () => selectDefect(name), formatName(name), createElement("span", {}, value)),
    ),
  );
  setText("sensitivity-title", `${capitalize(formatName(defectName))}: a higher sensitivity rejects more`);
  setText("sensitivity-value", String(displayedSensitivity));
  setText("reset-sensitivity", `Recipe's own: ${recipeSensitivity}`);
  slider.value = displayedSensitivity;
  getElement("apply-sensitivity").disabled = displayedSensitivity === activeSensitivity;
  return refreshPreview();
}

/** At most one request is in flight. If the selection changes meanwhile, the response is discarded and the request repeated. */
async function refreshPreview() {
  if (isPreviewInFlight) return;
  isPreviewInFlight = true;
  try {
    let request;
    let preview;
    do {
      request = buildSensitivityRequest();
      preview = await fetchJson("/api/preview", request);
    } while (JSON.stringify(request) !== JSON.stringify(buildSensitivityRequest()));
    renderPreview(preview, request.value !== getSelectedDefect().value);
  } finally {
    isPreviewInFlight = false;
  }
}

function renderPreview(preview, hasPendingChange) {
  const tuberCount = preview.tubers;
  const rejectCounts = [preview.rejected_now, ...(hasPendingChange ? [preview.rejected_then] : [])];
  const rejectRates = rejectCounts.map((rejectCount) => formatPercent(rejectCount, tuberCount));
  renderIfChanged("preview-summary", [rejectRates, tuberCount], () => [
    createElement("b", {}, rejectRates.join(" → ")),
    ` of the last ${tuberCount} tubers ${hasPendingChange ? "would be rejected" : "are rejected"}`,
  ]);
  const changedGroups = Object.entries({ rejected: preview.newly_rejected, kept: preview.newly_kept }).filter(([, group]) => group.count);
  renderIfChanged("preview-changes", [changedGroups, hasPendingChange], () => {
    if (!changedGroups.length) {
      const message = hasPendingChange ? "None would be sorted differently." : "Move the slider to try another value.";
      return [createElement("p", { className: "muted" }, message)];
    }
    return changedGroups.flatMap(([outcome, group]) => [
      createElement("h2", {}, `${group.count} more would be ${outcome}`),
      createElement("div", { className: "tubers" }, ...group.tubers.map(createTuberCard)),
    ]);
  });
}

function setPendingSensitivity(value) {
  pendingSensitivity = Math.min(Math.max(value, slider.min), slider.max);
  renderTab();
}

function selectDefect(name) {
  selectedDefectName = name;
  pendingSensitivity = null;
  renderTab();
}

async function selectRecipe(name) {
  const scopeMessage = recipeStatus.lot_only
    ? "It applies until this lot ends, as its variety has a recipe of its own."
    : "It applies from the next tuber.";
  if (await showDialog(`Sort by ${name}?`, scopeMessage, "Use recipe")) await sendCommand("/api/recipe", { name });
  await loadData();
}

slider.oninput = () => setPendingSensitivity(slider.valueAsNumber);
getElement("decrease-sensitivity").onclick = () => setPendingSensitivity(slider.valueAsNumber - SENSITIVITY_STEP);
getElement("increase-sensitivity").onclick = () => setPendingSensitivity(slider.valueAsNumber + SENSITIVITY_STEP);
getElement("reset-sensitivity").onclick = () => setPendingSensitivity(getSelectedDefect().written);
getElement("apply-sensitivity").onclick = async () => {
  if (await sendCommand("/api/sensitivity", buildSensitivityRequest())) pendingSensitivity = null;
  await loadData();
};
