// Entry point: poll the sorter's status, render the header, alerts and active tab, and detect a lost connection.

import { fetchJson, sendCommand, startPolling } from "./api.js";
import * as dashboard from "./dashboard.js";
import { capitalize, createElement, formatName, getElement, renderIfChanged, setText, showDialog } from "./dom.js";
import { startLiveView } from "./live_view.js";
import * as lots from "./lots.js";
import * as recipe from "./recipe.js";
import * as teach from "./teach.js";
import * as valves from "./valves.js";

const STATUS_POLL_INTERVAL_MS = 400;
const TAB_POLL_INTERVAL_MS = 2000;
const STALENESS_CHECK_INTERVAL_MS = 100;
const MAX_STATUS_AGE_MS = 2000; // measured from the request, since the response may have been delayed
const RESUME_DEBOUNCE_MS = 1000; // a double tap on Pause must not resume the line
// A tab module may export `renderStatus(status, machineInfo)` and `loadData()`.
const TABS = { line: dashboard, lots, recipe, teach, valves };
const STATE_LABELS = { starting: "Starting", sorting: "Sorting", paused: "Paused", faulted: "Fault", stalled: "Stalled" };
const EFFECT_MESSAGES = { stop: "The valves are closed and the feed is held.", hold_feed: "The feed is held.", warn: "" };
const SOURCE_LABELS = { emulator: "simulated tubers, no valves", video: "recorded video, no valves" };
const DISCONNECTED_ALERT = {
  title: "The sorter is not answering. It may not be sorting.",
  remedy: "Check the line, its power and the network.",
};
const STALLED_ALERT = {
  title: "The sorter has stopped processing frames.",
  remedy: "Its valves are closed. Wait for it to restart.",
};

let status;
let machineInfo;
let statusRequestedAtMs = performance.now();
let pausedAtMs = -Infinity;

const getActiveTabName = () => (Object.hasOwn(TABS, location.hash.slice(1)) ? location.hash.slice(1) : "line");
// A suspended tablet may stop its clock, and resumes with the old render, so a hidden page always counts as stale.
const isStatusCurrent = () => !document.hidden && performance.now() - statusRequestedAtMs < MAX_STATUS_AGE_MS;

async function refreshStatus() {
  const requestedAtMs = performance.now();
  const newStatus = await fetchJson("/api/now", null, MAX_STATUS_AGE_MS);
  if (newStatus.run !== status?.run) machineInfo = await fetchJson("/api/machine", null, MAX_STATUS_AGE_MS);
  status = newStatus;
  statusRequestedAtMs = requestedAtMs;
  renderPage();
}

function renderPage() {
  if (!isStatusCurrent()) return renderDisconnected();
  if (!status) return;
  document.body.dataset.state = status.state;
  const stateLabel = status.teaching && status.state === "paused" ? "Teaching" : STATE_LABELS[status.state];
  setText("state", stateLabel);
  setText("pause", status.paused ? "Resume" : "Pause");
  document.title = `${stateLabel} · Spudsort`;
  const adjustedSuffix = Object.keys(status.adjusted).length ? ", adjusted" : "";
  const details = [
    `Recipe ${status.recipe}${adjustedSuffix}`,
    `belt ${(status.speed_mm_s / 1000).toFixed(2)} m/s`,
    SOURCE_LABELS[status.source],
  ];
  renderIfChanged("status-details", [status.lot?.name ?? "No lot named", details.filter(Boolean).join(" · ")], ([lotName, detailText]) => [
    createElement("b", {}, lotName),
    createElement("span", {}, detailText),
  ]);
  renderAlerts(buildAlerts());
  TABS[getActiveTabName()].renderStatus?.(status, machineInfo);
}

function renderDisconnected() {
  document.body.dataset.state = "disconnected";
  document.title = "No contact · Spudsort";
  setText("state", "No contact");
  getElement("dialog").close();
  renderAlerts([DISCONNECTED_ALERT]);
}

function buildAlerts() {
  const faultAlerts = status.faults.map(({ name, detail, remedy, effect }) => ({
    title: `${capitalize(formatName(name))}: ${detail}. ${EFFECT_MESSAGES[effect]}`,
    remedy: name === "guard_open" ? "Close the guard, make sure that everyone is clear, then reset it." : remedy,
    isWarning: effect === "warn",
    isResettable: name === "guard_open",
  }));
  const deadValveNotices = status.dead_pins.length ? [`Marked dead: valve on pin ${status.dead_pins.join(", ")}.`] : [];
  const noticeAlerts = [...status.notices, ...deadValveNotices].map((notice) => ({ title: "", remedy: notice, isWarning: true }));
  return [...(status.state === "stalled" ? [STALLED_ALERT] : []), ...faultAlerts, ...noticeAlerts];
}

function renderAlerts(alerts) {
  renderIfChanged("alerts", alerts, () =>
    alerts.map(({ title, remedy, isWarning, isResettable }) => {
      const message = createElement("p", {}, createElement("b", {}, title), remedy);
      const buttons = isResettable ? [createElement("button", { className: "primary", onclick: resetGuard }, "Reset guard")] : [];
      return createElement("div", { className: isWarning ? "warning" : "" }, message, ...buttons);
    }),
  );
}

async function resetGuard() {
  const warning = "The feed and the valves may start at once. Look at the machine first.";
  if (await showDialog("Is everyone clear?", warning, "All clear: reset")) sendCommand("/api/reset", {});
}

function openActiveTab() {
  const activeTabName = getActiveTabName();
  for (const tabName of Object.keys(TABS)) getElement(tabName).hidden = tabName !== activeTabName;
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === `#${activeTabName}`);
  renderPage();
  TABS[activeTabName].loadData?.().catch(() => {});
}

function togglePause() {
  if (status.paused && performance.now() - pausedAtMs < RESUME_DEBOUNCE_MS) return;
  if (!status.paused) pausedAtMs = performance.now();
  sendCommand("/api/pause", { paused: !status.paused });
}

getElement("pause").onclick = togglePause;
addEventListener("hashchange", openActiveTab);
document.addEventListener("visibilitychange", () => document.hidden && renderDisconnected());
setInterval(() => isStatusCurrent() || renderDisconnected(), STALENESS_CHECK_INTERVAL_MS);
openActiveTab();
startPolling(STATUS_POLL_INTERVAL_MS, refreshStatus);
startPolling(TAB_POLL_INTERVAL_MS, async () => TABS[getActiveTabName()].loadData?.());
startLiveView(() => getActiveTabName() === "line" && status && { ...machineInfo, deadPins: status.dead_pins });
