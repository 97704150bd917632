// Connects the health section: the run's curves, the heat map, and the layer that is picked.
"use strict";

class HealthSection {
  constructor(element) {
    this.element = element;
    this.run = JSON.parse(element.querySelector("script").textContent);
    this.charts = [];
    const curves = [...element.querySelectorAll(".curves figure")].map((figure, at) => {
      const { lines, is_logarithmic: isLogarithmic } = this.run.curves[at];
      return new LineChart(figure, this.run, { lines: Object.entries(lines), isLogarithmic });
    });
    if (this.run.layers.length) this.connect();
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
      for (const chart of [...curves, ...this.charts]) chart.plot.redraw(false, true);
      this.map?.draw();
    });
  }

  connect() {
    const { element, run } = this, outliers = element.querySelectorAll(".outliers button");
    this.map = new HeatMap(element.querySelector(".map"), run, (at) => this.pick(at));
    this.select = element.querySelector("select");
    this.select.addEventListener("change", () => this.pick(this.select.selectedIndex));
    for (const button of outliers) button.addEventListener("click", () => this.pick(+button.dataset.layer));
    element.querySelector("fieldset").addEventListener("change", ({ target }) => {
      this.map.show(target.value);
      this.showLayer();
    });
    this.pick(+(outliers[0]?.dataset.layer ?? Math.max(run.layers.findIndex((layer) => layer.state === "trained"), 0)));
  }

  pick(at) {
    this.select.selectedIndex = at;
    this.map.pick(at);
    this.showLayer();
  }

  showLayer() {
    const layer = this.run.layers[this.select.selectedIndex];
    const states = layer.states.map(([step, state], at) => (at ? `${state} from step ${step.toLocaleString("en")}` : state));
    const history = states.length > 4 ? `${layer.state}, with ${states.length - 1} changes of state` : states.join(", then ");
    const facts = [`${layer.name}: ${history}`, ...layer.parameters.map((parameter) => this.factsOf(parameter))];
    this.element.querySelector(".facts").replaceChildren(...facts.map((text) => tag("p", {}, text)));
    for (const chart of this.charts.splice(0)) chart.remove();
    const holder = this.element.querySelector(".charts");
    holder.replaceChildren();
    for (const measure of new Set(["gradient_norm", "update", this.map.measure])) {
      const lines = layer.parameters.map((parameter) => [parameter.name, parameter[measure]]).filter(([, series]) => series.length);
      if (!lines.length) continue;
      const title = this.element.querySelector(`input[value="${measure}"]`).parentElement.textContent;
      const isZero = lines.every(([, series]) => !series.some(Boolean));
      const caption = tag("figcaption", {}, tag("b", {}, title), " ", tag("span", { class: "reading" }, isZero ? "0 throughout" : ""));
      const figure = holder.appendChild(tag("figure", {}, caption, tag("div", { class: "chart" })));
      const words = isShare(measure) ? shareWords : numberWords;
      this.charts.push(new LineChart(figure, this.run, { lines, words, isLogarithmic: !isShare(measure) && !isZero }));
    }
  }

  factsOf({ name, description, group, zeros, lost }) {
    const last = (series, words, about) => {
      const value = series?.findLast((each) => each !== null);
      return value === undefined ? [] : [about(words(value))];
    };
    const facts = [
      ...last(this.run.rates[group], numberWords, (rate) => `rate ${rate}`),
      ...last(zeros, shareWords, (share) => `${share} zeros`),
      ...last(lost, shareWords, (share) => `${share} lost`),
    ];
    return `${name}, ${description}${facts.length ? `; last sampled: ${facts.join(", ")}` : ""}`;
  }
}

new HealthSection(document.getElementById("health"));
