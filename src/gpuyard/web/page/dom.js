// Elements and figures. A string only ever becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

/** `name` is a tag and its classes, as in "p.quiet". Null and false children are left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

export function attributed(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  return element;
}

/** Changes only what differs, so that a reader keeps their selection, focus and place. */
export function show(parent, ...given) {
  const wanted = given.filter(Boolean);
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Element && old.nodeName === node.nodeName) {
      copyAttributes(node, old);
      show(old, ...node.childNodes);
    } else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function copyAttributes(from, to) {
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (name === "style") to.style.cssText = value; // The page's policy forbids the attribute.
    else if (to.getAttribute(name) !== value) to.setAttribute(name, value);
  }
}

export function table(names, rows) {
  const head = (name) =>
    name instanceof HTMLTableCellElement ? name : attributed(el("th", name), { scope: "col" });
  const heads = names.map(head);
  const body = el("tbody", rows);
  // On a phone a row becomes a paragraph, in which each cell shows its column's name.
  for (const cell of body.querySelectorAll("tr:not(.remark) > td")) {
    cell.dataset.name = heads[cell.cellIndex].textContent;
  }
  return el("table", el("thead", el("tr", heads)), body);
}

/** With a further row for each problem, and for a remark. */
export function row(name, cells, problems = [], remark = null) {
  const below = (style, text) =>
    el("tr.remark", attributed(el(`td.${style}`, text), { colspan: cells.length + 1 }));
  return [
    el(
      "tr",
      attributed(el("th", name), { scope: "row" }),
      cells.map((it) => el("td", it)),
    ),
    ...problems.map((it) => below("bad", it)),
    ...(remark ? [below("quiet", remark)] : []),
  ];
}

/** Each fact is a name, a value and perhaps a remark. */
export const facts = (...given) =>
  el(
    "dl.facts",
    given
      .filter(Boolean)
      .map(([name, value, aside]) =>
        el("div", el("dt", name), el("dd", value, aside && el("small", aside))),
      ),
  );

export const section = (title, ...children) => el("section", el("h2", title), ...children);
export const notKnown = () => el("p.quiet", "Not known yet.");
export const omitted = (count, noun) =>
  count > 0 && el("p.note", `Not shown: ${counted(count, noun)}.`);

export function offer(select, values, nameOf = String) {
  for (const value of values) {
    if (![...select.options].some((it) => it.value === value)) {
      select.append(new Option(nameOf(value), value));
    }
  }
}

const clock = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

/** It takes seconds since 1970, or RFC 3339. */
export function moment(time) {
  const date = new Date(typeof time === "number" ? 1000 * time : time);
  return time == null || Number.isNaN(date.getTime()) ? "unknown" : clock.format(date);
}

const figures = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const prices = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export const figure = (number) => (number == null ? "–" : figures.format(number));
export const price = (amount) => (amount == null ? "–" : prices.format(amount));
export const counted = (count, noun) =>
  `${figure(count)} ${noun}${count > 0 && count <= 1 ? "" : "s"}`;

/** It is unknown if any of its terms is. */
export function sum(items, valueOf) {
  const terms = items.map(valueOf);
  return terms.some((it) => it == null) ? null : terms.reduce((total, it) => total + Number(it), 0);
}

export const rounded = (number) => (number == null ? "–" : figure(Number(number.toFixed(2))));

export function duration(seconds) {
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
  ];
  const [name, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(seconds / size)} ${name}`;
}

export function latency(seconds) {
  if (seconds == null) return "–";
  return seconds >= 1 ? `${rounded(seconds)} s` : `${Math.round(seconds * 1000)} ms`;
}
