// The Lots tab: start and end lots, open their reports, and enter hand counts.

import { fetchJson, MODEL_LOAD_TIMEOUT_MS, runWithErrorDialog, sendCommand } from "./api.js";
import { createElement, formatCount, formatPercent, getElement, renderIfChanged, setText, showDialog } from "./dom.js";

let activeLot;

export function renderStatus(status) {
  activeLot = status.lot;
  renderIfChanged("varieties", status.varieties, (varieties) => varieties.map((value) => createElement("option", { value })));
  getElement("start-lot").hidden = Boolean(activeLot);
  getElement("active-lot").hidden = !activeLot;
  setText("lot-name", activeLot?.name ?? "");
  setText("lot-origin", activeLot ? formatOrigin(activeLot) : "");
}

export async function loadData() {
  const lots = await fetchJson("/api/lots");
  const openLot = lots.find((lot) => lot.open);
  renderIfChanged("lot-list", lots.map((lot) => [lot.number, lot.name, lot.open]), () => lots.map(createLotRow));
  for (const lot of lots) setText(`totals-${lot.number}`, formatTotals(lot));
  setText("lot-totals", openLot ? formatTotals(openLot) : "");
}

const formatOrigin = (lot) => [lot.grower, lot.variety].filter(Boolean).join(" · ");

function formatTotals(lot) {
  return `${formatCount(lot.tubers)} tubers · ${formatCount(lot.weight_kg)} kg · ${formatPercent(lot.ejected, lot.tubers)} ejected`;
}

function createLotRow(lot) {
  const createReportLink = (extension, label) => createElement("a", { className: "button", href: `/lots/${lot.number}.${extension}` }, label);
  const details = [lot.started.slice(0, 16).replace("T", " "), lot.open && "open", formatOrigin(lot)].filter(Boolean).join(" · ");
  const description = createElement(
    "p",
    {},
    createElement("b", {}, lot.name),
    createElement("span", { id: `totals-${lot.number}` }),
    createElement("span", { className: "muted" }, details),
  );
  return createElement(
    "div",
    { className: "list-row" },
    description,
    createReportLink("html", "Report"),
    createReportLink("csv", "CSV"),
    createReportLink("json", "JSON"),
    createElement("button", { onclick: () => runWithErrorDialog(() => enterHandCounts(lot.number)) }, "Count"),
  );
}

async function enterHandCounts(lotId) {
  const [report] = (await fetchJson(`/lots/${lotId}.json`)).lots;
  const outletInputs = Object.keys(report.outlets).map((outlet) => {
    const savedCount = report.hand_counts[outlet];
    return { outlet, goodInput: createCountInput(savedCount?.good), badInput: createCountInput(savedCount?.bad) };
  });
  const rows = outletInputs.map(({ outlet, goodInput, badInput }) =>
    createElement(
      "div",
      { className: "outlet" },
      createElement("b", {}, `From ${outlet}`),
      createElement("label", {}, "Good", goodInput),
      createElement("label", {}, "Bad", badInput),
    ),
  );
  const instructions = "Take a sample from each outlet, and grade it by hand. Good tubers belong in the crop.";
  if (!(await showDialog(`Count ${report.name}`, [instructions, ...rows], "Save counts"))) return;
  const handCounts = outletInputs.map(({ outlet, goodInput, badInput }) => [
    outlet,
    { good: Number(goodInput.value), bad: Number(badInput.value) },
  ]);
  await fetchJson("/api/counts", { lot: lotId, outlets: Object.fromEntries(handCounts) });
  const { measured: accuracy } = (await fetchJson(`/lots/${lotId}.json`)).lots[0];
  const paragraphs = accuracy && [
    createRateParagraph(accuracy.bad_removed, "bad tubers removed"),
    createRateParagraph(accuracy.good_lost, "good tubers lost"),
  ];
  showDialog("Counts saved", paragraphs?.filter(Boolean) ?? "Removed and lost are measured once each outlet has a count.");
}

function createCountInput(value) {
  return createElement("input", { type: "number", min: 0, max: 10_000_000, inputMode: "numeric", value: value ?? "" });
}

function createRateParagraph(rate, label) {
  return rate && createElement("p", {}, `${rate.pct}% of ${label} (${rate.low_pct} to ${rate.high_pct}%)`);
}

getElement("start-lot").onsubmit = async (event) => {
  event.preventDefault();
  if (await sendCommand("/api/start-lot", Object.fromEntries(new FormData(event.target)), MODEL_LOAD_TIMEOUT_MS)) event.target.reset();
  await loadData();
};

getElement("end-lot").onclick = async () => {
  const { key, name } = activeLot;
  if (await showDialog(`End ${name}?`, "Tubers that follow go into the day's lot.", "End lot")) {
    await sendCommand("/api/end-lot", { key }, MODEL_LOAD_TIMEOUT_MS);
  }
  await loadData();
};
