// The Teach tab: collect examples of each class, train a model on them, and select the active model.

import { fetchJson, MODEL_LOAD_TIMEOUT_MS, sendCommand } from "./api.js";
import { capitalize, createElement, createToggleButton, createTuberCard, formatName, renderIfChanged, setText, showDialog } from "./dom.js";
import { createCorrectableCard } from "./label_correction.js";

const RECOMMENDED_EXAMPLE_COUNT = 50;
const DEFAULT_LOSS_PCT = 2;
const RATE_LABELS = { bad_removed: "Bad removed", good_lost: "Good lost" };

let activeLot;

const createParagraph = (...children) => createElement("p", {}, ...children);
const createButton = (label, onclick, className = "") => createElement("button", { onclick, className }, label);
const createButtonGroup = (...buttons) => createElement("div", { className: "button-group" }, ...buttons);
const createLabelledInput = (label, input) => createElement("label", {}, label, input);
const createExampleCounter = (exampleClass) => createElement("b", { id: `example-count-${exampleClass}`, className: "example-count" });

export function renderStatus(status) {
  activeLot = status.lot;
}

export async function loadData() {
  const {
    stage,
    crates: exampleCounts,
    filling: selectedClass,
    refusal: errorMessage,
    lesson: trainingResult,
    models,
    rollback,
    kept: keptTubers,
    rejects,
  } = await fetchJson("/api/teaching");
  const exampleClasses = Object.keys(exampleCounts);
  renderIfChanged("teaching-panel", [stage, exampleClasses, selectedClass, errorMessage, trainingResult], () => {
    if (stage === "idle") return createIdlePanel();
    if (stage === "learning") return [createParagraph("Learning…"), createButtonGroup(createCancelButton())];
    if (trainingResult) return createResultPanel(trainingResult);
    return selectedClass ? createCollectionPanel(selectedClass) : createClassSelectionPanel(exampleClasses, errorMessage);
  });
  if (stage === "crates") {
    for (const exampleClass of selectedClass ? [selectedClass] : exampleClasses) {
      setText(`example-count-${exampleClass}`, String(exampleCounts[exampleClass]));
    }
  }
  renderIfChanged("models", [models, rollback], () => [...models.map(createModelButton), ...(rollback ? [createRollbackButton(rollback)] : [])]);
  renderIfChanged("last-kept", keptTubers, () => keptTubers.map(createCorrectableCard));
  renderIfChanged("last-rejects", rejects, () => rejects.map(createCorrectableCard));
}

async function sendCommandAndReload(commandName, body = {}) {
  await sendCommand(`/api/${commandName}`, body, MODEL_LOAD_TIMEOUT_MS);
  await loadData();
}

const selectClass = (name) => sendCommandAndReload("teach-fill", { name });

function createIdlePanel() {
  return [
    createParagraph(
      `Sort about ${RECOMMENDED_EXAMPLE_COUNT} good tubers and ${RECOMMENDED_EXAMPLE_COUNT} rejects of this crop into crates. ` +
        "Good ones alone will set the thresholds.",
    ),
    createButtonGroup(createButton("Teach", beginTeaching, "primary")),
  ];
}

async function beginTeaching() {
  if (await showDialog("Pause and teach?", "The valves close and the feed is held until you resume.", "Begin")) {
    await sendCommandAndReload("teach-begin");
  }
}

function createClassSelectionPanel(exampleClasses, errorMessage) {
  const createRunButton = (exampleClass) => createButton(`Run ${exampleClass}`, () => selectClass(exampleClass));
  const trainButtons = exampleClasses.length ? [createButton("Learn", () => startTraining(exampleClasses), "primary")] : [];
  return [
    createParagraph(errorMessage ?? "Let the belt run empty, then choose the crate that comes next."),
    createButtonGroup(createRunButton("good"), createRunButton("rejects"), createButton("Run one defect", selectDefectClass)),
    ...exampleClasses.map(createClassRow),
    createButtonGroup(...trainButtons, createCancelButton()),
  ];
}

function createClassRow(exampleClass) {
  const discardExamples = async () => {
    if (await showDialog(`Forget the crate of ${formatName(exampleClass)}?`, "You can run it again.", "Forget")) {
      await sendCommandAndReload("teach-empty", { name: exampleClass });
    }
  };
  const description = createParagraph(createExampleCounter(exampleClass), ` ${formatName(exampleClass)}`);
  return createElement("div", { className: "list-row" }, description, createButton("Forget", discardExamples));
}

function createCollectionPanel(exampleClass) {
  return [
    createParagraph(`Spread the crate of ${formatName(exampleClass)} on the belt by hand, with no tuber on top of another.`),
    createParagraph(createExampleCounter(exampleClass), ` seen; ${RECOMMENDED_EXAMPLE_COUNT} are enough`),
    createButtonGroup(createButton("The last has passed", () => selectClass(null), "primary")),
  ];
}

async function selectDefectClass() {
  const nameInput = createElement("input", { maxLength: 30, required: true, placeholder: "common scab" });
  if (await showDialog("Which defect?", createLabelledInput("Its name", nameInput), "Run it")) await selectClass(nameInput.value);
}

async function startTraining(exampleClasses) {
  if (exampleClasses.some((exampleClass) => exampleClass !== "good")) return sendCommandAndReload("teach-learn");
  const lossInput = createElement("input", { type: "number", min: 0.1, max: 25, step: "any", required: true, value: DEFAULT_LOSS_PCT });
  if (await showDialog("How much good crop may be lost?", createLabelledInput("In every 100 tubers", lossInput), "Learn")) {
    await sendCommandAndReload("teach-learn", { loss_pct: lossInput.valueAsNumber });
  }
}

function createResultPanel({ before, after, better: isImproved, doubts: suspectedMislabels, doubted: mislabelCount }) {
  const headerRow = createElement("tr", {}, ...["", "Before", "After"].map((title) => createElement("th", {}, title)));
  const rateRows = Object.entries(RATE_LABELS)
    .filter(([key]) => after[key])
    .map(([key, title]) => createElement("tr", {}, createElement("th", {}, title), createRateCell(before[key]), createRateCell(after[key])));
  const mislabelCards = suspectedMislabels.map(({ crate: exampleClass, picture: jpegBase64 }) =>
    createTuberCard({ picture: `data:image/jpeg;base64,${jpegBase64}`, reasons: [`in ${exampleClass}`] }),
  );
  const mislabelElements = mislabelCount
    ? [createParagraph(`Perhaps in the wrong crate: ${mislabelCount}`), createElement("div", { className: "tubers" }, ...mislabelCards)]
    : [];
  const acceptButtons = isImproved ? [createButton("Use it", acceptTaughtModel, "primary")] : [];
  return [
    createParagraph(isImproved ? "The taught model is better" : "The taught model is no better", ", on tubers that it did not learn from."),
    createElement("table", {}, headerRow, ...rateRows),
    ...mislabelElements,
    createButtonGroup(...acceptButtons, createButton("More crates", () => selectClass(null)), createCancelButton()),
  ];
}

function createRateCell(rate) {
  const confidenceInterval = createElement("span", { className: "muted" }, `${rate.low_pct} to ${rate.high_pct}`);
  return createElement("td", {}, createElement("b", {}, `${rate.pct}%`), confidenceInterval);
}

async function acceptTaughtModel() {
  const varietyInput = createElement("input", { maxLength: 80, value: activeLot?.variety ?? "" });
  const content = [createLabelledInput("Variety, or blank for every lot", varietyInput), "The sorter stays paused until you resume."];
  if (await showDialog("Sort with the taught model?", content, "Use model")) {
    await sendCommandAndReload("teach-accept", { variety: varietyInput.value });
  }
}

function createCancelButton() {
  return createButton("Stop teaching", async () => {
    if (await showDialog("Stop teaching?", "The crates are forgotten.", "Stop")) await sendCommandAndReload("teach-cancel");
  });
}

function createModelButton({ name, chosen: isSelected, about: description, varieties }) {
  const activateModel = async () => {
    if (await showDialog(`Sort with ${name}?`, "It is checked first, then takes over and becomes the default.", "Use model")) {
      await sendCommandAndReload("use-model", { name });
    }
  };
  const varietyList = Object.keys(varieties).map(capitalize).join(", ");
  return createToggleButton(isSelected, activateModel, name, createElement("span", {}, varietyList ? `for ${varietyList}` : description));
}

function createRollbackButton({ model, variety }) {
  const scopeMessage = variety
    ? `This applies to lots of ${capitalize(variety)} only.`
    : "This applies to every lot whose variety has no model of its own.";
  return createButton("Roll back", async () => {
    if (await showDialog(`Go back to ${model}?`, scopeMessage, "Go back")) await sendCommandAndReload("roll-back");
  });
}
