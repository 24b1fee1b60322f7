// Small parts of the page. A string only ever becomes a text node, so no model's or client's words can be markup.

const $ = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

/** `name` is a tag with any classes, as in "p.faint". */
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  return filled(document.createElement(tag), classes.length ? { class: classes.join(" ") } : {}, children);
}

/** For surefoot's own sentences, in which `this` is code. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? el("code", part) : part));
const empty = (text) => el("p.empty", prose(text));
const scrolling = (node, label) => filled(node, { tabindex: 0, role: "group", "aria-label": label }, []);
const row = (...sides) => el("div.row", sides);

const count = (number) => number.toLocaleString("en");
const brief = (number) => number.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
const several = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
const percent = (share, digits = 1) => `${(+(100 * share).toFixed(digits)).toFixed(digits)}%`.replace("-", "−");
const between = (range) => `${percent(range.low)} to ${percent(range.high)}`;
const ranged = (range) => (range ? [percent(range.value), " ", el("span.faint", `(${between(range)})`)] : "–");
const moment = (time) => new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** Chance can put an estimate of the change below none. */
const floored = (range) => range && Object.fromEntries(Object.entries(range).map(([end, at]) => [end, Math.max(0, at)]));

function meter(share) {
  const bar = el("div");
  bar.style.width = `${100 * Math.min(share, 1)}%`;
  return el("div.meter", bar);
}

function table(label, heads, rows) {
  const head = el("thead", el("tr", heads.map((name) => filled(el("th", name), { scope: "col" }, []))));
  const body = el("tbody", rows.map((cells) => el("tr", cells.map((cell, index) => filled(el("td", cell), { "data-head": heads[index] }, [])))));
  return scrolling(el("div.wide", el("table", head, body)), label);
}
