// The Line tab: throughput, reject reasons, size histogram and the latest rejects.

import { createElement, createTuberCard, formatCount, formatName, formatPercent, getElement, renderIfChanged, setText } from "./dom.js";
import { createCorrectableCard } from "./label_correction.js";

const MAX_REASON_ROWS = 5;
const REJECT_CARD_COUNT = 6;
const REJECT_REFRESH_INTERVAL_MS = 1500; // gives the operator time to inspect the thumbnails
const MAX_SIZE_LABELS = 6;

let rejectCards = new Map();
let nextRejectRefreshMs = 0;

export function renderStatus(status) {
  const rejectCount = sumReasonCounts(status.reasons);
  setText("tuber-rate", status.tubers_per_s.toFixed(status.tubers_per_s < 100 ? 1 : 0));
  setText("mass-rate", status.tonnes_per_h.toFixed(1));
  setText("reject-rate", formatPercent(rejectCount, status.recent, 0));
  setText("recent-count", `of the last ${status.recent}`);
  for (const counterName of ["late", "unreached", "uninspected"]) {
    setText(counterName, formatCount(status[counterName]));
    getElement(counterName).classList.toggle("warning", status[counterName] > 0);
  }
  setText("temperature", status.temperature_c === null ? "–" : `${formatCount(status.temperature_c)} °C`);
  renderIfChanged("reasons", [status.reasons, status.recent], createReasonBars);
  renderIfChanged("sizes", status.sizes, createSizeBars);
  renderRejects(status.rejects);
}

const sumReasonCounts = (reasonCounts) => reasonCounts.reduce((sum, [, tuberCount]) => sum + tuberCount, 0);

function createReasonBars([reasonCounts, recentTuberCount]) {
  const overflowRows = reasonCounts.slice(MAX_REASON_ROWS - 1);
  const rows =
    overflowRows.length > 1 ? [...reasonCounts.slice(0, MAX_REASON_ROWS - 1), ["others", sumReasonCounts(overflowRows)]] : reasonCounts;
  const maxCount = Math.max(...rows.map(([, tuberCount]) => tuberCount));
  return rows.map(([reason, tuberCount]) =>
    createElement(
      "div",
      { style: `--bar-width: ${formatPercent(tuberCount, maxCount)}` },
      createElement("span", {}, formatName(reason)),
      createElement("b", {}, formatPercent(tuberCount, recentTuberCount)),
    ),
  );
}

function createSizeBars(sizeBands) {
  const maxCount = Math.max(1, ...sizeBands.map(([, keptCount, rejectCount]) => keptCount + rejectCount));
  const createBar = (tuberCount) => createElement("i", { style: `height: ${formatPercent(tuberCount, maxCount)}` });
  const labelStride = Math.ceil(sizeBands.length / MAX_SIZE_LABELS);
  return sizeBands.map(([bandMm, keptCount, rejectCount], index) =>
    createElement("div", {}, createBar(rejectCount), createBar(keptCount), createElement("span", {}, index % labelStride ? "" : bandMm)),
  );
}

/** Cards are cached, so each thumbnail is fetched once. The row is replaced only after every thumbnail is decoded. */
async function renderRejects(rejects) {
  if (performance.now() < nextRejectRefreshMs) return;
  nextRejectRefreshMs = performance.now() + REJECT_REFRESH_INTERVAL_MS;
  rejectCards = new Map(
    rejects.map((tuber) => {
      const cacheKey = tuber.picture ?? tuber.number;
      return [cacheKey, rejectCards.get(cacheKey) ?? createCorrectableCard(tuber)];
    }),
  );
  const placeholderCards = Array.from({ length: REJECT_CARD_COUNT - rejectCards.size }, () => createTuberCard({ reasons: [] }));
  const cards = [...rejectCards.values(), ...placeholderCards];
  await Promise.allSettled(cards.map((card) => card.querySelector("img")?.decode()));
  getElement("rejects").replaceChildren(...cards);
}
