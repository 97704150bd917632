// Line charts of a run's series, drawn by uPlot.
"use strict";

const LINE_COLOURS = ["--blue", "--amber", "--green", "--red", "--muted"];
const colourOf = (name) => getComputedStyle(document.body).getPropertyValue(name);
const swatch = (background) => tag("i", { class: "swatch", style: `background:${background}` });

// A series has null where nothing was measured, and a string for NaN or Inf.
function numberWords(value) {
  if (typeof value === "string") return value;
  const size = Math.abs(value);
  if (size && (size < 0.001 || size >= 1e6)) return value.toExponential(1).replace(".0", "");
  return value.toLocaleString("en", { maximumSignificantDigits: size < 1000 ? 3 : 6 });
}
const shareWords = (value) => (typeof value === "string" ? value : `${+(100 * value).toPrecision(3)}%`);
const stepWords = (step) => step.toLocaleString("en", { notation: step < 10000 ? "standard" : "compact", maximumSignificantDigits: 4 });

class LineChart {
  // `lines` are pairs of a name and a series.
  constructor(figure, run, { lines, isLogarithmic, words = numberWords }) {
    const holder = figure.querySelector(".chart"), reading = figure.querySelector(".reading"), resting = reading.textContent;
    // uPlot's own log scale stops at about 1e-22, and gradients can be far smaller.
    const place = (value) => (typeof value !== "number" ? null : !isLogarithmic ? value : value > 0 ? Math.log10(value) : null);
    const axis = { stroke: () => colourOf("--muted"), font: "11px system-ui", ticks: { show: false }, gap: 3 };
    axis.grid = { stroke: () => colourOf("--rule"), width: 0.5 };
    const tell = ({ cursor: { idx } }) => {
      const values = lines.map(([, series]) => (series[idx] == null ? "none" : words(series[idx])));
      reading.textContent = idx == null ? resting : `step ${run.steps[idx].toLocaleString("en")}: ${values.join(", ")}`;
    };
    const options = {
      width: holder.clientWidth,
      height: holder.clientHeight,
      padding: [6, 12, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false } },
      scales: { x: { time: false, range: [0, Math.max(run.end - 1, 1)] }, y: { range: (_, low, high) => LineChart.range(low, high, isLogarithmic) } },
      axes: [
        { ...axis, size: 20, incrs: LineChart.WHOLE, values: (_, ticks) => ticks.map(stepWords) },
        { ...axis, size: 52, space: 22, ...(isLogarithmic && { incrs: LineChart.WHOLE }), values: (_, ticks) => ticks.map((tick) => words(isLogarithmic ? 10 ** tick : tick)) },
      ],
      series: [{}, ...lines.map((_, at) => ({ stroke: () => colourOf(LINE_COLOURS[at % LINE_COLOURS.length]), width: 1.5, spanGaps: true, points: { show: run.steps.length < 8 } }))],
      hooks: { setCursor: [tell], draw: [(plot) => LineChart.drawMarks(plot, run, lines)] },
    };
    this.plot = new uPlot(options, [run.steps, ...lines.map(([, series]) => run.steps.map((_, at) => place(series[at])))], holder);
    this.observer = new ResizeObserver(() => this.plot.setSize({ width: holder.clientWidth, height: holder.clientHeight }));
    this.observer.observe(holder);
    const names = lines.slice(0, LINE_COLOURS.length).flatMap(([name], at) => [swatch(`var(${LINE_COLOURS[at]})`), name]);
    if (lines.length > 1) holder.after(tag("p", { class: "lines" }, ...names));
  }

  static WHOLE = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();

  static range(low, high, isLogarithmic) {
    if (low == null) return [0, 1];
    if (isLogarithmic) return [Math.floor(low - 0.01), Math.ceil(high + 0.01)];
    // Noise of a few percent should look flat.
    const margin = 0.05 * Math.max(Math.abs(low), Math.abs(high));
    return margin ? [low < 0 ? low - margin : Math.max(low - margin, 0), high + margin] : [0, 1];
  }

  // A dashed line at each finding, and a red foot where a value is not finite.
  static drawMarks(plot, run, lines) {
    const { ctx, bbox } = plot, unit = devicePixelRatio;
    ctx.save();
    for (const [step, severity] of run.marks) {
      ctx.fillStyle = colourOf({ error: "--red", warning: "--amber" }[severity] ?? "--blue");
      for (let y = bbox.top; y < bbox.top + bbox.height; y += 6 * unit) ctx.fillRect(plot.valToPos(step, "x", true), y, unit, 3 * unit);
    }
    ctx.fillStyle = colourOf("--red");
    run.steps.forEach((step, at) => {
      if (lines.some(([, series]) => typeof series[at] === "string"))
        ctx.fillRect(plot.valToPos(step, "x", true) - 2 * unit, bbox.top + bbox.height - 5 * unit, 4 * unit, 5 * unit);
    });
    ctx.restore();
  }

  remove() {
    this.observer.disconnect();
    this.plot.destroy();
  }
}
