// The trends, drawn as SVG.

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [360, 160, 40, 12, 138];

const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Round values that take in `low` and `high`. */
function ticks(low, high, least) {
  const rough = Math.max((high - low) / 3, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((each) => each * unit >= rough) * unit;
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, index) => (first + index) * step);
}

/** `steps` each have a `label` and a `hint`. `draw` is given the scales and a step's width. */
function chart(name, steps, levels, worded, draw, more = {}) {
  const width = (WIDTH - LEFT) / steps.length;
  const x = (index) => LEFT + (index + 0.5) * width;
  const y = (value) => BOTTOM - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (BOTTOM - TOP);
  const grid = levels.map((level) => [
    shape("line", { class: "grid", x1: LEFT, x2: WIDTH, y1: y(level), y2: y(level) }),
    shape("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, worded(level)),
  ]);
  const ends = [
    shape("text", { x: LEFT, y: HEIGHT - 5 }, steps[0].label),
    shape("text", { x: WIDTH, y: HEIGHT - 5, "text-anchor": "end" }, steps.at(-1).label),
  ];
  const hints = steps.map((step, index) => {
    const box = { class: "hover", x: x(index) - width / 2, y: 0, width, height: BOTTOM };
    return shape("rect", box, shape("title", {}, `${step.label}: ${step.hint}`));
  });
  const about = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${name}. A table follows.`, ...more };
  return shape("svg", about, grid, ends, draw(x, y, width), hints);
}

function replyChart(trend) {
  const steps = trend.map((step) => ({ ...step, hint: `${count(step.cut)} of ${count(step.answers)} were cut` }));
  const levels = ticks(0, Math.max(...trend.map((step) => step.answers)), 1);
  return chart("Replies", steps, levels, brief, (x, y, width) =>
    trend.map((step, index) =>
      [["rest", step.answers], ["solid", step.cut]].map(([fill, value]) =>
        shape("rect", { class: fill, x: x(index) - 0.33 * width, y: y(value), width: 0.66 * width, height: BOTTOM - y(value), rx: 2 }),
      ),
    ),
  );
}

function rangeChart(name, trend, rangeOf, more) {
  const ranges = trend.map(rangeOf);
  const known = ranges.filter(Boolean);
  if (!known.length) return null;
  const steps = trend.map(({ label }, index) => {
    const range = ranges[index];
    return { label, hint: range ? `${percent(range.value)} (${between(range)})` : "too few audits" };
  });
  const levels = ticks(Math.max(-1, Math.min(0, ...known.map((each) => each.low))), Math.max(0, ...known.map((each) => each.high)), 0.01);
  const draw = (x, y, width) => {
    const at = (value) => Math.min(y(value), BOTTOM);
    const path = ranges.map((range, index) => (range ? `${ranges[index - 1] ? "L" : "M"}${x(index)} ${at(range.value)}` : ""));
    const marks = ranges.map((range, index) => range && [
      shape("line", { class: "range", x1: x(index), x2: x(index), y1: at(range.low), y2: at(range.high), "stroke-width": Math.min(7, width / 2) }),
      shape("circle", { class: "solid", cx: x(index), cy: at(range.value), r: 2.8 }),
    ]);
    return [shape("path", { class: "line", d: path.join("") }), marks];
  };
  return chart(name, steps, levels, (level) => percent(level, 0), draw, more);
}

function trendCharts(given) {
  if (!given.some((step) => step.answers)) return empty("There are no replies for this choice in this period.");
  const hourly = given[1].time - given[0].time < 86400;
  const format = hourly ? { weekday: "short", hour: "numeric", minute: "2-digit" } : { month: "short", day: "numeric", timeZone: "UTC" };
  const trend = given.map((step) => ({ ...step, label: new Date(1000 * step.time).toLocaleString([], format) }));
  const [saved, changed] = [(step) => step.found.net_saved, (step) => floored(step.found.beyond_of_all)];
  const figure = (name, about, drawn) => el("figure", el("figcaption", name, " ", el("span.faint", about)), drawn);
  const cells = (step) => [step.label, count(step.answers), count(step.cut), count(step.audits), ranged(saved(step)), ranged(changed(step))];
  return [
    el(
      "div.charts",
      figure("Replies", "and those that were cut", replyChart(trend)),
      figure("Tokens saved", "less audits", rangeChart("Tokens saved", trend, saved) ?? empty(`This needs 10 audits in ${hourly ? "an hour" : "a day"}.`)),
      figure("Answers changed", "beyond noise", rangeChart("Answers changed", trend, changed, { class: "second" }) ?? empty("No answers have been compared.")),
    ),
    el(
      "details",
      el("summary.faint", "These charts as a table"),
      table("Trends", [hourly ? "Hour" : "Day (UTC)", "Replies", "Cut", "Audits", "Saved", "Changed"], trend.map(cells)),
    ),
  ];
}
