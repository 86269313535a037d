// The map of GPUs, with its legend, filter and cursor.

import { COLOURINGS, chooseTeams, darkMode, fillOf, inkOn, teamName } from "./colourings.js";
import { revealChosen, showHint, showNode } from "./details.js";
import { byId, el, figure, styled } from "./dom.js";
import { layOut } from "./layout.js";
import { address } from "./links.js";
import { paint } from "./painting.js";
import { get } from "./session.js";

// A pointer that crosses the map should not ask about every node on its way.
const SETTLES_IN_MS = 60;
const byName = new Intl.Collator("en", { numeric: true }).compare;

export class GpuMap {
  #canvas = byId("map");
  #nodes = [];
  #layout = layOut([], 0);
  #width = 0;
  #picked = null;
  #cursor = null;
  #isPinned = false;
  #asking = null;
  #isKnown = false;
  #parents = new Map();

  constructor() {
    byId("filter").addEventListener("input", () => {
      this.#draw();
      this.#share();
    });
    byId("colouring").addEventListener("change", () => this.#draw());
    darkMode.addEventListener("change", () => this.#draw());
    new ResizeObserver(() => byId("plot").clientWidth !== this.#width && this.#draw()).observe(
      document.body,
    );
    const under = (event) => this.#layout.spotAt(event.offsetX, event.offsetY);
    this.#canvas.addEventListener("pointermove", (it) => this.#isPinned || this.#moveTo(under(it)));
    this.#canvas.addEventListener("pointerdown", (it) => this.#toggle(under(it)));
    this.#canvas.addEventListener("focus", () => this.#moveTo(this.#spot ?? this.#layout.first));
    this.#canvas.addEventListener("keydown", (event) => this.#steer(event));
    showHint();
  }

  /** Shows what a link names. */
  open(filter, node) {
    byId("filter").value = filter;
    this.#cursor = node ? { name: node, card: 0 } : null;
    this.#isPinned = Boolean(node);
    this.#draw();
    if (node) this.refreshDetails();
    else showHint();
  }

  forget() {
    this.#nodes = [];
    this.#isKnown = false;
    this.#draw();
    showHint();
  }

  noteQueues(queues) {
    const parents = new Map(queues.map((it) => [it.name, it.parent]));
    const hasChanged = String([...parents]) !== String([...this.#parents]);
    this.#parents = parents;
    if (hasChanged && byId("filter").value) this.#draw();
  }

  update({ cards, nodes }, numbers) {
    this.#isKnown = true;
    this.#nodes = nodes
      .map(([name, model, state, places]) => ({
        name,
        model,
        state,
        cards: places.map((it) => cards[it]),
      }))
      .sort((one, other) => byName(one.name, other.name));
    const held = tally(this.#nodes, (part) => (part.phase === "kept" ? null : part.queue));
    held.delete(null);
    chooseTeams([...held.keys()].sort((one, other) => held.get(other) - held.get(one)), numbers);
    this.#draw();
  }

  /** The map can stay the same while the pods behind it change. */
  async refreshDetails() {
    const cursor = this.#cursor;
    if (!cursor) return;
    const reply = await get(`api/nodes/${encodeURIComponent(cursor.name)}`).catch(() => null);
    const node = reply && JSON.parse(reply.text);
    if (cursor !== this.#cursor) return;
    if (node) showNode(node, cursor.card, this.#isPinned);
    else showHint();
  }

  #draw() {
    if (!byId("plot").clientWidth) return; // Another view is shown.
    const colouring = COLOURINGS[byId("colouring").querySelector(":checked").value];
    const nodes = matching(this.#nodes, byId("filter").value, this.#parents);
    const amounts = tally(nodes, colouring.keyOf);
    if (![...amounts.keys()].some((it) => it.name === this.#picked)) this.#picked = null;
    this.#width = byId("plot").clientWidth;
    this.#layout = layOut(nodes, this.#width);
    paint(this.#canvas, this.#width, this.#layout, colouring, this.#picked);
    this.#showLegend(
      colouring.keys().filter((key) => amounts.has(key)),
      amounts,
    );
    if (this.#isKnown && this.#cursor && !this.#spot) this.#letGo();
    this.#placeCursor();
    this.#canvas.hidden = !nodes.length;
    byId("no-nodes").hidden = nodes.length > 0;
    const none = this.#nodes.length ? "No node matches." : "No node offers GPUs.";
    byId("no-nodes").textContent = this.#isKnown ? none : "Not known yet.";
  }

  /** A click keeps a node chosen while the pointer moves on, and another on it lets go. */
  #toggle(spot) {
    const name = spot?.block.nodes[spot.index].name;
    this.#isPinned = Boolean(spot) && !(this.#isPinned && name === this.#cursor?.name);
    this.#moveTo(spot);
    this.refreshDetails();
    this.#share();
  }

  #letGo() {
    this.#cursor = null;
    this.#isPinned = false;
    showHint();
  }

  #share() {
    const node = this.#isPinned ? this.#cursor.name : null;
    history.replaceState(null, "", address([], { filter: byId("filter").value, node }));
  }

  #showLegend(keys, amounts) {
    const legend = byId("legend");
    const focused = legend.contains(document.activeElement) && document.activeElement.name;
    legend.replaceChildren(...keys.map((key) => this.#legendEntry(key, amounts.get(key))));
    [...legend.children].find((it) => it.name === focused)?.focus({ preventScroll: true });
  }

  #legendEntry(key, gpus) {
    const swatch = styled(el("span.swatch", key.mark), {
      background: fillOf(key),
      color: inkOn(fillOf(key)),
    });
    swatch.ariaHidden = "true";
    const button = el(
      "button",
      swatch,
      key.name,
      " ",
      el("span.quiet", figure(gpus)),
    );
    button.name = key.name;
    button.ariaPressed = String(key.name === this.#picked);
    button.addEventListener("click", () => {
      this.#picked = key.name === this.#picked ? null : key.name;
      this.#draw();
    });
    return button;
  }

  get #spot() {
    return this.#cursor && this.#layout.spotOf(this.#cursor.name, this.#cursor.card);
  }

  #steer(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") this.#toggle(this.#spot);
    const to = this.#layout.moved(this.#spot ?? this.#layout.first, event.key);
    if (!to) return;
    event.preventDefault();
    this.#moveTo(to);
    if (this.#isPinned) this.#share();
    byId("cursor").scrollIntoView({ block: "nearest" });
  }

  #moveTo(spot) {
    const name = spot?.block.nodes[spot.index].name;
    if (!spot || (name === this.#cursor?.name && spot.card === this.#cursor.card)) return;
    this.#cursor = { name, card: spot.card };
    this.#placeCursor();
    clearTimeout(this.#asking);
    this.#asking = setTimeout(() => this.refreshDetails().then(revealChosen), SETTLES_IN_MS);
  }

  #placeCursor() {
    const spot = this.#spot;
    byId("cursor").hidden = !spot;
    if (!spot) return;
    const [left, top, side] = [...this.#layout.corner(spot), this.#layout.size].map(
      (it) => `${it}px`,
    );
    styled(byId("cursor"), { left, top, width: side, height: side });
  }
}

function matching(nodes, text, parents) {
  const wanted = text.trim().toLowerCase();
  const has = (name) => name?.toLowerCase().includes(wanted);
  const within = (queue) => queue && (has(queue) || has(teamName(queue)) || within(parents.get(queue)));
  const holds = (card) => card.parts.some((part) => within(part.queue));
  return wanted
    ? nodes.filter((it) => has(it.name) || has(it.model) || it.cards.some(holds))
    : nodes;
}

/** GPUs, by whatever `keyOf` makes of each part. */
function tally(nodes, keyOf) {
  const amounts = new Map();
  for (const { cards, state } of nodes) {
    for (const card of cards) {
      for (const part of card.parts) {
        const key = keyOf(part, card, state);
        amounts.set(key, (amounts.get(key) ?? 0) + part.share);
      }
    }
  }
  return amounts;
}
