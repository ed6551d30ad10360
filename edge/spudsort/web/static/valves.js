// The Valves tab: a shot counter for each valve, on a button that marks the valve as dead or working.

import { sendCommand } from "./api.js";
import { capitalize, createElement, createToggleButton, formatCount, renderIfChanged, setText, showDialog } from "./dom.js";

export function renderStatus(status, { valves }) {
  renderIfChanged("banks", [valves, status.dead_pins], () =>
    [...new Set(valves.map((valve) => valve.bank))].flatMap((bank) => {
      const bankValves = valves.filter((valve) => valve.bank === bank);
      const buttons = bankValves.map(({ pin }, index) => createValveButton(pin, index + 1, status.dead_pins.includes(pin)));
      return [createElement("h2", {}, capitalize(bank)), createElement("div", { className: "bank" }, ...buttons)];
    }),
  );
  for (const { pin } of valves) setText(`shots-${pin}`, formatCount(status.shots[pin]));
  setText(
    "valve-misses",
    `Rejects missed: ${formatCount(status.unreached)} out of reach of the live valves, ${formatCount(status.late)} shot too late.`,
  );
}

function createValveButton(pin, laneNumber, isDead) {
  const captionText = isDead ? `Dead · pin ${pin}` : `Lane ${laneNumber} · pin ${pin}`;
  const caption = createElement("span", { className: isDead ? "" : "muted" }, captionText);
  return createToggleButton(isDead, () => markValve(pin, !isDead), createElement("b", { id: `shots-${pin}` }), caption);
}

async function markValve(pin, isDead) {
  const message = isDead ? "The valves beside it fire instead, and the rejects that they cannot reach are counted." : "It will be fired again.";
  const stateLabel = isDead ? "dead" : "working";
  if (await showDialog(`Mark the valve on pin ${pin} as ${stateLabel}?`, message, `Mark ${stateLabel}`)) {
    sendCommand("/api/valve", { pin, dead: isDead });
  }
}
