// Numbers as text, and elements from data. Strings only ever become text nodes and attribute values.

const NONE = "–"; // Stands for a figure that is unknown, which is not the same as zero.
const SVG_TAGS = new Set(["svg", "path"]);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const count = (value) => (value == null ? NONE : compact.format(Math.round(value * 100) / 100).replace("K", "k"));
const percent = (ratio) => (ratio == null ? NONE : `${Math.round(ratio * 100)}%`);
const plural = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const words = (code) => code.replaceAll("_", " ");
/** Ids and addresses often differ only at the end, so a long one loses its middle. */
const shortened = (text, most, start, end) => (text.length <= most ? text : `${text.slice(0, start)}…${text.slice(-end)}`);
/** Long ids that would then look alike keep the place where they first differ. */
function shortId(id, others) {
  const usual = (text) => shortened(text, 20, 8, 6);
  const twins = others.filter((other) => other !== id && usual(other) === usual(id));
  if (!twins.length) return usual(id);
  const at = Math.max(...twins.map((twin) => id.split("").findIndex((letter, index) => letter !== twin[index])));
  const start = Math.max(4, at - 5);
  return `${id.slice(0, 4)}…${id.slice(start, start + 11)}…`;
}
const clock = (secondsAgo) => new Date(Date.now() - 1000 * secondsAgo).toLocaleTimeString("en-GB");
const shortUrl = (url) => url.replace(/^http:\/\//, "");

function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 100 ? `${seconds.toFixed(seconds < 10 ? 2 : 1)} s` : age(seconds);
}

function age(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** `h("td.number.dim", {title: "..."}, child, ...)`. The attributes may be left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) setAttribute(node, name, value);
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return node;
}

function setAttribute(node, name, value) {
  if (name === "style") node.style.cssText = value; // The page's security policy forbids the attribute.
  else node.setAttribute(name, value);
}

/** Give `parent` these children by changing only what differs, so that focus, selection and scrolling stay. */
function patch(parent, children) {
  children.forEach((wanted, index) => {
    const node = parent.childNodes[index];
    if (!node) parent.append(wanted);
    else if (node.nodeName !== wanted.nodeName) node.replaceWith(wanted);
    else if (node.isEqualNode(wanted)) return;
    else if (node.nodeType === Node.TEXT_NODE) node.data = wanted.data;
    else patchElement(node, wanted);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patchElement(node, wanted) {
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  patch(node, [...wanted.childNodes]);
}

/** Patch, and keep the focus on the control with the same `data-key`, even if that control has moved. */
function patchKeepingFocus(parent, children) {
  const key = document.activeElement?.dataset.key;
  patch(parent, children);
  if (!key || document.activeElement?.dataset.key === key) return;
  const same = [...parent.querySelectorAll("[data-key]")].find((node) => node.dataset.key === key);
  (same ?? parent).focus({ preventScroll: true });
}

const toggle = (view, key, label) => h("button", { "data-key": key, "data-toggle": key, "aria-pressed": view.on.has(key) }, label);
const name = (text, title = text) => h("span.name", { title }, text);

/** Each part is a class and a share of the whole. */
function bar(...parts) {
  const width = (share) => `width: ${(100 * Math.min(1, share || 0)).toFixed(1)}%`;
  return h("span.bar", parts.map(([kind, share]) => h(`i.${kind}`, { style: width(share) })));
}

const gauge = (kind, ratio, text) => h("span.gauge", bar([ratio >= 0.9 ? "full" : kind, ratio]), text);

/** A line from zero up. It passes over the steps that have no value. */
function sparkline(values, label, { target, top } = {}) {
  const highest = Math.max(...values.map((value) => value ?? 0), top ?? 0) || 1;
  const y = (value) => (40 - (38 * value) / highest).toFixed(1);
  const x = (index) => (100 - (100 * (values.length - 1 - index)) / Math.max(11, values.length - 1)).toFixed(1);
  const points = values.flatMap((value, index) => (value == null ? [] : `${x(index)} ${y(value)}`));
  return h("svg", { viewBox: "0 0 100 40", preserveAspectRatio: "none", role: "img", "aria-label": label },
    h("path.axis", { d: "M0 40H100" }),
    target <= highest && h("path.target", { d: `M0 ${y(target)}H100` }),
    points.length > 0 && h("path", { d: `M${points.join("L")}h0` }));
}

/**
 * Each column is a heading, a class, an explanation, and a function from a row to the cell's content.
 * `cells` may change a row's cells, and `below` may give content for a line under it.
 * On a narrow screen the cells wrap and show their headings, and those of the class `wide` are left out.
 */
function table(columns, rows, { cells = (_, usual) => usual, below = () => null } = {}) {
  const cell = (row) => ([heading, kind, , content]) => h(`td.${kind}`, { "data-label": heading }, content(row));
  const under = (content) => content && h("tr.below", h("td", { colspan: columns.length }, content));
  return h("div.scroll", h("table",
    h("thead", h("tr", columns.map(([heading, kind, title]) => h(`th.${kind}`, { title, scope: "col" }, heading)))),
    h("tbody", rows.map((row) => [h("tr", cells(row, columns.map(cell(row)))), under(below(row))]))));
}
