// One card: a headline, a plot of the recent past, and a legend that reads out any moment of it.

import { element, setText, shape } from "./dom.js";
import { written } from "./units.js";

const WINDOW_SECONDS = 60;
const [WIDTH, HEIGHT] = [WINDOW_SECONDS, 100]; // the plot's own units; CSS stretches it
const NONE = "–";

export class Chart {
  #measure;
  #points = [];
  #chosenAge = null;

  #number = element("strong");
  #unit = element("span");
  #top = element("span", { class: "top" });
  #summary = element("p", { class: "summary" });
  #when = element("span", { class: "when" });
  #cursor = shape("path", { class: "cursor" });
  #series;

  /** `measure` is one of those in measures.js. With `dots`, its values are separate events. */
  constructor(measure) {
    this.#measure = measure;
    this.#series = measure.series.map((name, index) => {
      const [area, line, dots] = ["area", "line", "dots"].map((part) => shape("path", { class: part }));
      const [colour, value] = [{ class: `series-${index}` }, element("b")];
      const [marks, key] = [shape("g", colour, area, line, dots), element("li", colour, name, value)];
      return { area, line, dots, value, marks, key };
    });
    const grid = shape("path", { class: "grid", d: [0, 0.5, 1].map((y) => `M0 ${y * HEIGHT}H${WIDTH}`).join("") });
    const marks = this.#series.map((series) => series.marks).reverse();
    const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
    const plot = shape("svg", frame, grid, ...marks, this.#cursor);
    this.node = element(
      "figure",
      { class: "chart", tabindex: 0, "aria-label": measure.title },
      element("h2", {}, measure.title, this.#when),
      element("p", { class: "headline" }, this.#number, this.#unit),
      element("div", { class: "plot" }, plot, this.#top),
      measure.summary ? this.#summary : element("ul", {}, ...this.#series.map((series) => series.key)),
    );
    this.#listen(plot);
  }

  clear() {
    this.#points = [];
  }

  /** Adds the point that two snapshots give, and drops those that have left the window. */
  add(before, now, server) {
    const { values, summary, top, off } = this.#measure;
    const elapsed = now.uptime_seconds - before.uptime_seconds;
    const older = this.#points.map((point) => ({ ...point, age: point.age + elapsed }));
    const newest = { age: 0, values: values((read) => read(now) - read(before), now) };
    this.#points = [...older.filter((point) => point.age <= WINDOW_SECONDS), newest];

    const absence = off?.(now);
    this.node.classList.toggle("off", Boolean(absence));
    setText(this.#summary, absence || summary?.(now) || "");
    this.#draw(top?.(server) ?? 0);
    this.#readOut();
  }

  #draw(leastTop) {
    const points = this.#points;
    const highest = Math.max(0, ...points.flatMap((point) => point.values));
    const top = leastTop && highest <= leastTop ? leastTop : roundedUp(highest);
    this.#series.forEach(({ area, line, dots }, index) => {
      const runs = runsOf(points, index, top);
      const joined = this.#measure.dots ? [] : runs.filter((run) => run.length > 1);
      const lone = runs.filter((run) => !joined.includes(run)).flat();
      dots.setAttribute("d", lone.map((place) => `M${place}h0`).join(""));
      line.setAttribute("d", joined.map((run) => `M${run.join("L")}`).join(""));
      area.setAttribute("d", joined.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`).join(""));
    });
    setText(this.#top, written(this.#measure.unit(top)));
  }

  #listen(plot) {
    const choose = (age) => {
      this.#chosenAge = age === null ? null : Math.min(Math.max(age, 0), WINDOW_SECONDS);
      this.#readOut();
    };
    plot.addEventListener("pointermove", (event) => {
      const { right, width } = plot.getBoundingClientRect();
      choose(((right - event.clientX) / width) * WINDOW_SECONDS);
    });
    plot.addEventListener("pointerleave", () => choose(null));
    this.node.addEventListener("blur", () => choose(null));
    this.node.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: 1, ArrowRight: -1 }[event.key];
      if (step && !event.altKey) choose(this.#chosenAge + step * (event.shiftKey ? 10 : 1));
    });
  }

  #readOut() {
    const distance = (point) => Math.abs(point.age - this.#chosenAge);
    const known = this.#points.filter((point) => point.values.some((value) => value !== null));
    const point = known.reduce((best, next) => (distance(next) <= distance(best) ? next : best), known[0]);
    const readings = this.#series.map((_, index) => point?.values[index] ?? null);
    const [number, unit] = readings[0] === null ? [NONE, ""] : this.#measure.unit(readings[0]);
    setText(this.#number, number);
    setText(this.#unit, unit);
    setText(this.#when, point?.age >= 1 ? `${Math.round(point.age)} s ago` : "");
    readings.forEach((value, index) => {
      setText(this.#series[index].value, value === null ? NONE : written(this.#measure.unit(value)));
    });
    this.#cursor.setAttribute("d", point && this.#chosenAge !== null ? `M${WIDTH - point.age} 0V${HEIGHT}` : "");
  }
}

/** The places of one series in the plot, split where it has no value. */
function runsOf(points, index, top) {
  const runs = [[]];
  for (const { age, values } of points) {
    if (values[index] === null) runs.push([]);
    else runs.at(-1).push([WIDTH - age, HEIGHT * (1 - values[index] / top)].map((place) => place.toFixed(1)));
  }
  return runs.filter((run) => run.length);
}

function roundedUp(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}
