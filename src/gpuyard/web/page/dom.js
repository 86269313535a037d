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

/** Changes only what differs, so that a reader keeps their selection and their place. */
export function show(parent, ...wanted) {
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.hasChildNodes() && old.cloneNode().isEqualNode(node.cloneNode())) {
      show(old, ...node.childNodes);
    } else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const figures = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const prices = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export const figure = (number) => (number == null ? "–" : figures.format(number));
export const price = (amount) => (amount == null ? "–" : prices.format(amount));
export const counted = (count, noun) =>
  `${figure(count)} ${noun}${count > 0 && count <= 1 ? "" : "s"}`;
export const sum = (items, valueOf) =>
  items.reduce((total, it) => total + Number(valueOf(it) ?? 0), 0);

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
  return seconds >= 1 ? `${figure(seconds)} s` : `${Math.round(seconds * 1000)} ms`;
}
