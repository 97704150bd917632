// A heat map of layers against steps.
"use strict";

// Viridis, which keeps its order in grey and for colour-blind readers.
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const STATE_COLOURS = { frozen: "--rule", idle: "--edge", "cut off": "--amber", "in no optimizer": "--blue", "NaN or Inf": "--red" };
const isShare = (measure) => measure === "zeros" || measure === "lost";
const seriesOf = (layer, measure) => layer[measure] ?? layer.parameters[0][measure];

function shade(level) {
  const place = Math.min(Math.max(level, 0), 1) * (RAMP.length - 1), at = Math.min(Math.floor(place), RAMP.length - 2);
  return `rgb(${RAMP[at].map((part, channel) => Math.round(part + (RAMP[at + 1][channel] - part) * (place - at)))})`;
}

// Keeps the end of a layer's name, and the number of its block.
function shortened(name, most) {
  const letters = [...name], block = name.match(/\.(\d+)\./);
  if (letters.length <= most) return name;
  const start = block && name.length - block.index > most ? `${block[1]}…` : "…";
  return start + letters.slice(start.length - most).join("");
}

class HeatMap {
  static HEIGHT = 400;
  static AXIS = 20;
  static TEXT = 12;

  constructor(element, run, onPick) {
    Object.assign(this, { element, run, measure: "gradient_norm", canvas: element.querySelector("canvas") });
    this.rows = HeatMap.rowsOf(run.layers);
    const pointed = element.querySelector(".pointed");
    this.canvas.addEventListener("pointermove", (event) => (pointed.textContent = this.describe(event)));
    this.canvas.addEventListener("pointerleave", () => (pointed.textContent = ""));
    this.canvas.addEventListener("click", (event) => this.rowAt(event) && onPick(this.rowAt(event).first));
    this.canvas.addEventListener("keydown", (event) => {
      const at = this.rows.indexOf(this.picked);
      const next = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: this.rows.length - 1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      if (this.rows[next]) onPick(this.rows[next].first);
    });
    new ResizeObserver(() => this.canvas.clientWidth !== this.width && this.draw()).observe(element);
  }

  // Neighbours that were always frozen share a thin row, so that adapters are not lost among them.
  static rowsOf(layers) {
    const rows = [];
    layers.forEach((layer, at) => {
      const isFrozen = layer.states.every(([, state]) => state === "frozen");
      if (isFrozen && rows.at(-1)?.isFrozen) rows.at(-1).count++;
      else rows.push({ layer, first: at, count: 1, isFrozen });
    });
    const weight = (row) => (row.isFrozen && rows.length > 20 ? 0.4 : 1);
    const total = rows.reduce((sum, row) => sum + weight(row), 0);
    const unit = Math.min(Math.max(HeatMap.HEIGHT / total, Math.min(1, 1000 / total)), 30);
    let top = 0;
    for (const row of rows) Object.assign(row, { top, bottom: (top += unit * weight(row)) });
    return rows;
  }

  pick(layer) {
    this.picked = this.rows.findLast((row) => row.first <= layer);
    this.draw();
  }

  show(measure) {
    this.measure = measure;
    this.draw();
  }

  // The colours of updates mean the same in every run. Gradients span the top six decades, so an even run looks even.
  scale() {
    if (isShare(this.measure)) return { ends: ["100%", "0%"], level: (share) => 1 - share };
    let low = -8, high = -1;
    if (this.measure === "gradient_norm") {
      const norms = this.run.layers.flatMap((layer) => seriesOf(layer, this.measure)).filter((norm) => typeof norm === "number" && norm > 0);
      high = Math.ceil(Float64Array.from(norms, Math.log10).sort()[Math.floor(0.99 * norms.length)] ?? 0);
      low = high - 6;
    }
    return { ends: [`${numberWords(10 ** low)} or less`, numberWords(10 ** high)], level: (value) => (Math.log10(value) - low) / (high - low) };
  }

  // A number, the name of a state, or null. An optimizer may have had no turn in a column, and keeps its last value.
  cellsOf(layer) {
    const series = seriesOf(layer, this.measure), last = series.findLastIndex((value) => value !== null);
    let held = null;
    return this.run.steps.map((step, at) => {
      const state = layer.states.findLast(([since]) => since <= step)?.[1];
      if (state !== "trained") return (held = null), state ?? null;
      if (typeof series[at] === "string") return (held = "NaN or Inf");
      return (held = series[at] ?? (at <= last + 1 ? held : null));
    });
  }

  labelOf(row) {
    return row.count > 1 ? `${row.count} frozen layers` : row.layer.name;
  }

  draw() {
    const { canvas, rows, run } = this, ratio = devicePixelRatio, height = Math.ceil(rows.at(-1).bottom);
    this.width = canvas.clientWidth;
    canvas.style.height = `${height + HeatMap.AXIS}px`;
    Object.assign(canvas, { width: Math.round(this.width * ratio), height: Math.round((height + HeatMap.AXIS) * ratio) });
    const pen = canvas.getContext("2d"), snap = (length) => Math.round(length * ratio) / ratio;
    pen.scale(ratio, ratio);
    pen.font = `11px ${colourOf("--mono")}`;
    const longest = rows.reduce((most, row) => Math.max(most, this.labelOf(row).length), 4);
    this.gutter = Math.round(Math.min(longest * pen.measureText("0").width + 14, 0.4 * this.width));
    this.element.style.setProperty("--gutter", `${this.gutter}px`);
    const edges = [...run.steps, run.end].map((step) => snap(this.xOf(step)));
    const { level, ends } = this.scale(), met = new Set();
    const colours = Object.fromEntries(Object.entries(STATE_COLOURS).map(([state, name]) => [state, colourOf(name)]));
    for (const row of rows) {
      const top = snap(row.top), thickness = snap(row.bottom) - top - (row.bottom - row.top > 8);
      this.cellsOf(row.layer).forEach((cell, at) => {
        if (cell === null) return;
        if (typeof cell === "string") met.add(cell);
        pen.fillStyle = colours[cell] ?? shade(level(cell));
        pen.fillRect(edges[at], top, edges[at + 1] - edges[at], thickness);
      });
    }
    this.drawStates(pen);
    this.drawLabels(pen);
    this.drawAxis(pen, height);
    const ramp = tag("i", { class: "ramp", style: `background:linear-gradient(90deg,${RAMP.map((colour) => `rgb(${colour})`)})` });
    const states = [...met].map((state) => tag("span", {}, swatch(colours[state]), state));
    this.element.querySelector(".key").replaceChildren(ends[0], ramp, ends[1], ...states);
  }

  // A colour alone would send the reader to the key.
  drawStates(pen) {
    Object.assign(pen, { textAlign: "right", textBaseline: "middle", fillStyle: colourOf("--card") });
    for (const { layer, top, bottom } of this.rows) {
      const [since, state] = layer.states.at(-1) ?? [];
      const fits = bottom - top >= HeatMap.TEXT && this.xOf(since) < this.width - 130;
      if (fits && state !== "trained" && state !== "frozen") pen.fillText(state, this.width - 8, (top + bottom) / 2);
    }
  }

  // Where rows are thinner than text, the picked one is named first, and others as far as they fit.
  drawLabels(pen) {
    const [amber, text, muted] = ["--amber", "--text", "--muted"].map(colourOf), taken = [];
    const most = Math.floor((this.gutter - 13) / pen.measureText("0").width);
    Object.assign(pen, { textAlign: "right", textBaseline: "middle" });
    for (const row of [this.picked, ...this.rows.filter((row) => !row.isFrozen || row.bottom - row.top >= HeatMap.TEXT)]) {
      const y = Math.max((row.top + row.bottom) / 2, HeatMap.TEXT / 2);
      pen.fillStyle = amber;
      if (row.layer.oddity) pen.fillRect(this.gutter - 6, row.top, 4, Math.max(row.bottom - row.top, 3));
      if (taken.some((other) => Math.abs(other - y) < HeatMap.TEXT)) continue;
      taken.push(y);
      pen.fillStyle = row.layer.oddity ? amber : row === this.picked ? text : muted;
      pen.fillText(shortened(this.labelOf(row), most), this.gutter - 10, y);
    }
    const { top, bottom } = this.picked;
    Object.assign(pen, { strokeStyle: text, lineWidth: 1.5 });
    // Around the row, which may be thinner than the line.
    const y = Math.max(top - 0.75, 0.75);
    pen.strokeRect(this.gutter + 0.75, y, this.width - this.gutter - 1.5, bottom + 0.75 - y);
  }

  drawAxis(pen, y) {
    const gap = LineChart.WHOLE.find((steps) => this.xOf(steps) - this.gutter >= 55) ?? Infinity;
    Object.assign(pen, { fillStyle: colourOf("--muted"), font: "11px system-ui" });
    pen.fillText("step", this.gutter - 10, y + 11);
    pen.textAlign = "left";
    for (let step = 0; this.xOf(step) < this.width - 30; step += gap) {
      pen.fillRect(this.xOf(step), y, 1, 15);
      pen.fillText(stepWords(step), this.xOf(step) + 3, y + 11);
    }
  }

  xOf(step) {
    return this.gutter + (step / this.run.end) * (this.width - this.gutter);
  }

  rowAt({ offsetY }) {
    return this.rows.find((row) => offsetY < row.bottom);
  }

  describe(event) {
    const row = this.rowAt(event), at = this.run.steps.findLastIndex((step) => this.xOf(step) <= event.offsetX);
    if (!row || at < 0) return row ? this.labelOf(row) : "";
    const cell = this.cellsOf(row.layer)[at] ?? "not measured";
    return `${this.labelOf(row)}, step ${this.run.steps[at].toLocaleString("en")}: ${(isShare(this.measure) ? shareWords : numberWords)(cell)}`;
  }
}
