// Render the live belt image on a canvas, with tuber contours and an indicator for each valve beside its lane.

import { fetchJson, startPolling } from "./api.js";
import { formatCount, formatName, getElement } from "./dom.js";

const POLL_INTERVAL_MS = 100;
const REQUEST_TIMEOUT_MS = 1500;
const SHOT_HIGHLIGHT_MS = 250;
const BANK_WIDTH_PX = 64;
const CANVAS_SCALE = 2; // canvas pixels per image pixel
const COLOURS = { kept: "#4fd18b", rejected: "#ff7361", highlight: "#f5c451", neutral: "#c8d0cb", idle: "#2c3832" };

const canvas = getElement("belt");
const context = canvas.getContext("2d");
const firedAtMsByPin = {};
let shotCountsByPin = {};

/** Poll and render frames. While `getMachineInfo()` is falsy (the view is hidden), no frame is requested or encoded. */
export function startLiveView(getMachineInfo) {
  startPolling(POLL_INTERVAL_MS, async () => {
    const machineInfo = getMachineInfo();
    if (!machineInfo) return;
    const frame = await fetchJson("/api/belt", null, REQUEST_TIMEOUT_MS).catch(() => ({ tubers: [], shots: shotCountsByPin }));
    const image = frame.picture && Object.assign(new Image(), { src: frame.picture });
    await image?.decode();
    for (const pin in frame.shots) if (frame.shots[pin] > shotCountsByPin[pin]) firedAtMsByPin[pin] = performance.now();
    shotCountsByPin = frame.shots;
    drawFrame(machineInfo, image, frame.tubers);
  });
}

function drawFrame({ picture_px: defaultSizePx, valves, deadPins }, image, tubers) {
  const [width, height] = image ? [image.width, image.height] : defaultSizePx; // a model switch can resize the image
  const banks = [...new Set(valves.map((valve) => valve.bank))];
  canvas.width = CANVAS_SCALE * (width + banks.length * BANK_WIDTH_PX);
  canvas.height = CANVAS_SCALE * height;
  context.scale(CANVAS_SCALE, CANVAS_SCALE);
  Object.assign(context, { font: `700 20px ${getComputedStyle(canvas).fontFamily}`, textAlign: "center", textBaseline: "middle" });
  context.save();
  context.beginPath();
  context.rect(0, 0, width, height);
  context.clip();
  if (image) context.drawImage(image, 0, 0);
  else drawTextBox("No image", [0, 0, width, height], "#0e1311", COLOURS.neutral);
  tubers.forEach(drawContour);
  tubers.filter(({ grade }) => grade && grade !== "normal").forEach((tuber) => drawGradeLabel(tuber, width));
  context.restore();
  for (const { pin, bank, lane: [laneStart, laneEnd] } of valves) {
    const left = width + banks.indexOf(bank) * BANK_WIDTH_PX + 6;
    const box = [left, laneStart * height + 1, BANK_WIDTH_PX - 6, (laneEnd - laneStart) * height - 2];
    const countText = formatCompactCount(shotCountsByPin[pin]);
    if (deadPins.includes(pin)) drawTextBox("dead", box, "#c22717", "#fff");
    else if (performance.now() - firedAtMsByPin[pin] < SHOT_HIGHLIGHT_MS) drawTextBox(countText, box, COLOURS.highlight, "#1b1500");
    else drawTextBox(countText, box, COLOURS.idle, COLOURS.neutral);
  }
}

const formatCompactCount = (count = 0) => (count < 1000 ? formatCount(count) : count.toLocaleString("en", { notation: "compact" }));

function getTuberColour({ grade, reject: isRejected }) {
  if (isRejected) return COLOURS.rejected;
  if (!grade) return COLOURS.neutral;
  return grade === "normal" ? COLOURS.kept : COLOURS.highlight;
}

function drawContour(tuber) {
  context.beginPath();
  for (let i = 0; i < tuber.outline.length; i += 2) context.lineTo(tuber.outline[i], tuber.outline[i + 1]);
  context.closePath();
  Object.assign(context, { strokeStyle: getTuberColour(tuber), lineWidth: tuber.reject ? 5 : 3, lineJoin: "round" }).stroke();
}

function drawGradeLabel(tuber, imageWidth) {
  const [xValues, yValues] = [0, 1].map((axis) => tuber.outline.filter((_, index) => index % 2 === axis));
  const text = formatName(tuber.grade);
  const width = context.measureText(text).width + 14;
  const left = Math.min(Math.max((Math.min(...xValues) + Math.max(...xValues) - width) / 2, 0), imageWidth - width);
  drawTextBox(text, [left, Math.max(Math.min(...yValues) - 30, 0), width, 26], getTuberColour(tuber), "#140805");
}

function drawTextBox(text, [x, y, width, height], backgroundColour, textColour) {
  context.fillStyle = backgroundColour;
  context.fillRect(x, y, width, height);
  context.fillStyle = textColour;
  if (height >= 18) context.fillText(text, x + width / 2, y + height / 2 + 1, width - 4);
}
