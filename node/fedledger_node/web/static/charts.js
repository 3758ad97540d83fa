// SVG charts. Series differ in line pattern as well as in colour.
import { createElement, createSvgElement } from "./dom.js";
import { formatDecimal, formatPercent } from "./format.js";

const WIDTH = 480;
const MARGIN_LEFT = 48;
const MARGIN_RIGHT = 14;
const MARGIN_TOP = 10;
const MARGIN_BOTTOM = 38;
const TICK_FRACTIONS = [0, 0.25, 0.5, 0.75, 1];

const scaleX = (fraction) => MARGIN_LEFT + fraction * (WIDTH - MARGIN_LEFT - MARGIN_RIGHT);
const renderLabel = (x, y, anchor, text) =>
  createSvgElement("text", { x, y, "text-anchor": anchor }, text);

/** Renders a grid from 0 to `maximum`, and a legend. `renderMarks` receives the y scale. */
function renderChart({ title, height, maximum, format, series }, renderMarks) {
  const scaleY = (value) =>
    height - MARGIN_BOTTOM - (value / maximum) * (height - MARGIN_TOP - MARGIN_BOTTOM);
  const grid = TICK_FRACTIONS.map((fraction) => {
    const y = scaleY(fraction * maximum);
    const line = createSvgElement("line.grid", { x1: scaleX(0), x2: scaleX(1), y1: y, y2: y });
    return [line, renderLabel(MARGIN_LEFT - 6, y + 4, "end", format(fraction * maximum))];
  });
  const attributes = { viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": title };
  const legend = series.map(({ name, className }) =>
    createElement("span", createElement(`i.${className}`), name),
  );
  return createElement(
    "figure",
    createSvgElement("svg.chart", attributes, grid, renderMarks(scaleY)),
    createElement("figcaption", legend),
  );
}

/** Renders precision-recall curves. Each of `series` is `{ name, className, curve }`. */
export function renderPrecisionRecallChart(series) {
  const height = 270;
  const format = (value) => value.toFixed(2);
  return renderChart(
    { title: "Precision against recall", height, maximum: 1, format, series },
    (scaleY) => [
      TICK_FRACTIONS.map((fraction) =>
        renderLabel(scaleX(fraction), scaleY(0) + 16, "middle", format(fraction)),
      ),
      renderLabel(scaleX(0.5), height - 3, "middle", "Recall"),
      createSvgElement(
        "g",
        { transform: "rotate(-90)" },
        renderLabel(-scaleY(0.5), 10, "middle", "Precision"),
      ),
      series.toReversed().map(({ className, curve }) => {
        // A step function, as in average precision. Linear interpolation would overstate the area.
        const steps = curve.recall.map(
          (recall, index) => `V${scaleY(curve.precision[index])}H${scaleX(recall)}`,
        );
        const d = `M${scaleX(0)} ${scaleY(curve.precision[0] ?? 0)}${steps.join("")}`;
        return createSvgElement(`path.curve.${className}`, { d });
      }),
    ],
  );
}

/**
 * Renders a grouped bar chart.
 * @param {string} title The chart's accessible name.
 * @param {string[]} names The name of each group.
 * @param {Array} series Each is `{ name, className, values }`, with one value for each group.
 * @param {Function} [format] Formats a value.
 * @returns {HTMLElement}
 */
export function renderBarChart(title, names, series, format = formatPercent) {
  const largest = Math.max(...series.flatMap(({ values }) => values)) || 1;
  const magnitude = 10 ** Math.floor(Math.log10(largest));
  const maximum = 4 * magnitude * [0.5, 1, 2, 3].find((step) => 4 * magnitude * step >= largest);
  const groupWidth = (scaleX(1) - scaleX(0)) / names.length;
  const width = Math.min(28, (0.8 * groupWidth) / series.length);
  const labelInterval = Math.ceil(names.length / 5);
  const truncateName = (name) => (name.length > 15 ? `${name.slice(0, 14)}…` : name);
  return renderChart({ title, height: 220, maximum, format, series }, (scaleY) =>
    names.map((name, index) => {
      const centerX = scaleX(0) + (index + 0.5) * groupWidth;
      const renderBar = ({ className, values }, seriesIndex) => {
        const x = centerX + (seriesIndex - series.length / 2) * width;
        const y = scaleY(values[index]);
        const tooltip = createSvgElement("title", `${name}: ${format(values[index])}`);
        return createSvgElement(
          `rect.${className}`,
          { x, y, width, height: scaleY(0) - y },
          tooltip,
        );
      };
      return [
        series.map(renderBar),
        index % labelInterval === 0 &&
          renderLabel(centerX, scaleY(0) + 16, "middle", truncateName(name)),
      ];
    }),
  );
}

/** Renders an estimate and its interval on an axis from `-axisLimit` to `axisLimit`. */
export function renderIntervalPlot({ value, low, high }, axisLimit) {
  const x = (gain) => 70 + (64 * gain) / (axisLimit || 1);
  const style = low > 0 ? "success" : high < 0 ? "error" : "neutral";
  return createSvgElement(
    `svg.interval-plot.${style}`,
    {
      viewBox: "0 0 140 16",
      role: "img",
      "aria-label": `${formatDecimal(low)} to ${formatDecimal(high)}`,
    },
    createSvgElement("line.zero", { x1: x(0), x2: x(0), y1: 0, y2: 16 }),
    createSvgElement("line", { x1: x(low), x2: x(high), y1: 8, y2: 8 }),
    createSvgElement("circle", { cx: x(value), cy: 8, r: 3.5 }),
  );
}
