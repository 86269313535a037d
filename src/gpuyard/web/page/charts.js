// Building the charts that the server has drawn.

import { attributed, byId, el, figure, rounded } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const PADDING = 38;

/** What the server needs to draw for this window. */
export function screen() {
  const width = 20 * Math.floor((byId("main").clientWidth - PADDING) / 20);
  return { width: Math.min(Math.max(width, 240), 2000), offset: -new Date().getTimezoneOffset() };
}

export function chart({ title, lines, marks, size, elements }) {
  const peak = ({ highest }) =>
    highest == null ? "unknown" : `at most ${highest < 1 ? figure(highest) : rounded(highest)}`;
  const caption = el(
    "figcaption",
    el("b", title),
    lines.map((it) => el(`span.key.${it.look}`, it.name, el("small", ` ${peak(it)}`))),
    marks && el("span.key.mark", marks),
  );
  const attributes = { viewBox: `0 0 ${size.join(" ")}`, role: "img", "aria-label": title };
  const drawing = elements
    ? build(["svg", attributes, elements])
    : el("p.quiet", "Nothing was recorded in this time.");
  return el("figure.chart", caption, drawing);
}

function build([tag, attributes, content]) {
  const element = attributed(document.createElementNS(SVG, tag), attributes);
  element.append(...(Array.isArray(content) ? content.map(build) : [content]));
  return element;
}
