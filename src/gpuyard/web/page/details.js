// What is on the node under the cursor.

import { HEALTH, teamName } from "./colourings.js";
import { byId, el, figure, show } from "./dom.js";
import { objectLink } from "./links.js";

const CUTS = { mig: "Cut by MIG", shared: "Shared", fractions: "Shared in fractions" };
const PHASES = { stopping: "stopping", kept: "capacity is nominated for it" };

export function showHint() {
  const hint =
    "Point at a card, or move over the map with the arrow keys, to see what runs on its node.";
  show(
    byId("details"),
    el("p.quiet", hint, " The filter zooms in, and an entry of the legend picks out its GPUs."),
  );
}

export function showNode(node, chosen, isPinned) {
  const about = [node.model, node.zone ?? node.region, HEALTH[node.state].name];
  show(
    byId("details"),
    el("h3", node.name),
    el("p.quiet", about.filter(Boolean).join(" · ")),
    el(
      "div.bad",
      node.problems.map((it) => el("p", it)),
    ),
    el(
      "ul",
      runs(node.cards).map(({ item, from, count }) => {
        const isChosen = from <= chosen && chosen < from + count;
        return el(isChosen ? "li.chosen" : "li", cardInWords(item, count));
      }),
    ),
    el("p.note", `Click it, or press Enter, to ${isPinned ? "let go of it" : "keep it chosen"}.`),
  );
}

export function revealChosen() {
  const panel = byId("details");
  const line = panel.querySelector(".chosen");
  const below = line && line.getBoundingClientRect().bottom - panel.getBoundingClientRect().bottom;
  panel.scrollTop = Math.max(0, panel.scrollTop + below + 8);
}

/** Neighbours that are alike, as one. */
function runs(items) {
  const found = [];
  items.forEach((item, from) => {
    if (JSON.stringify(found.at(-1)?.item) === JSON.stringify(item)) found.at(-1).count++;
    else found.push({ item, from, count: 1 });
  });
  return found;
}

function cardInWords({ cut, parts }, count) {
  const cards = count > 1 ? `${count} cards` : "1 card";
  if (cut === "lost") return el("span.bad", `${cards} not allocatable`);
  if (cut === "whole") return partInWords(parts[0], cards);
  const amount = (part, n) =>
    part.slice ? `${n} × ${part.slice}` : `${figure(n * part.share)} of it`;
  return [
    el("b", `${CUTS[cut]}: ${cards}${count > 1 ? ", each with" : ""}`),
    ...runs(parts).map(({ item, count }) => partInWords(item, amount(item, count))),
  ];
}

function partInWords({ pod, queue, phase, use }, amount) {
  if (phase === "free") return el("p.quiet", `${amount} free`);
  const doing = PHASES[phase] ?? (use == null ? "use unknown" : `${use}% busy`);
  const name = pod?.includes("/") ? objectLink(pod) : "A pod of another namespace";
  return el("p", name, el("small", `${amount} · ${teamName(queue)} · ${doing}`));
}
