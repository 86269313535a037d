// What each address shows. A view has its parts of the page, its feeds, and a way to draw itself.

import { attention } from "./attention.js";
import { screen } from "./charts.js";
import { teamName } from "./colourings.js";
import { byId, el, notKnown, offer, section, show } from "./dom.js";
import { Feed } from "./feed.js";
import { link, query } from "./links.js";
import { GpuMap } from "./map.js";
import { queues, services, showPanels } from "./panels.js";
import { queuePage } from "./queue.js";
import { servicePage } from "./service.js";
import { askWhy, workloadPage } from "./workload.js";
import { listing } from "./workloads.js";

export const map = new GpuMap();

/**
 * `redraw` makes the page call the view's `draw` with the summary. A view's `slow` feed is one that
 * the server renews seldom in a large cluster, and comes with the words for its age.
 */
export function viewOf({ path, parameters }, redraw) {
  const [list = "", ...names] = path;
  const make = VIEWS.get(`${list} ${names.length}`) ?? missing;
  return { parts: ["subject"], feeds: [], slow: [], start() {}, ...make(names, parameters, redraw) };
}

function overview(_, { filter = "", node }, redraw) {
  let isDrawn = false;
  const noteChange = (_, hasChanged) => {
    isDrawn &&= !hasChanged;
    redraw();
  };
  const found = new Feed(() => "api/attention", redraw);
  const colours = new Feed(() => "api/colours", noteChange);
  const cards = new Feed(
    () => "api/map",
    (...change) => {
      noteChange(...change);
      map.refreshDetails();
    },
  );
  return {
    title: "Overview",
    parts: ["overview"],
    feeds: [found, cards, colours],
    slow: [cards, "The map is"],
    start: () => map.open(filter, node),
    draw(summary) {
      show(byId("attention"), attention(summary, found.data));
      if (!summary) return;
      showPanels(summary);
      map.noteQueues(summary.queues ?? []);
      if (!summary.known) map.forget();
      else if (!isDrawn && cards.data?.known && colours.data) map.update(cards.data, colours.data);
      isDrawn = summary.known && Boolean(cards.data?.known && colours.data);
    },
  };
}

function workloads(_, asked, redraw) {
  const feed = new Feed(() => `api/workloads${query(asked)}`, redraw);
  const fields = byId("search").elements;
  return {
    title: "Workloads",
    parts: ["workloads"],
    slow: [feed, "The list is"],
    feeds: [feed],
    start() {
      offer(fields.queue, asked.queue ? [asked.queue] : [], teamName);
      offer(fields.state, asked.state ? [asked.state] : []);
      for (const it of fields) if (it.value !== (asked[it.name] ?? "")) it.value = asked[it.name] ?? "";
    },
    draw(summary) {
      offer(fields.queue, summary?.queues?.map((it) => it.name) ?? [], teamName);
      // Until the answer comes the last table stays, and with it the keyboard's focus.
      const isAwaited = !feed.data && !feed.refusal;
      byId("listed").ariaBusy = String(isAwaited);
      if (isAwaited && byId("listed").hasChildNodes()) return;
      show(byId("listed"), instead(feed) ?? listing(feed.data, asked));
    },
  };
}

function workload([namespace, name], { kind }, redraw) {
  const view = subject("workload", () => ({ namespace, name, kind }), redraw, workloadPage);
  const ask = () => askWhy(view.feeds[0].data);
  let hasAsked = false;
  return {
    ...view,
    title: `${namespace}/${name}`,
    slow: [view.feeds[0], "Its state is"],
    start: () => (byId("ask-again").onclick = ask),
    draw(summary) {
      view.draw(summary);
      byId("why").hidden = !view.feeds[0].data?.known;
      if (!hasAsked && (hasAsked = !byId("why").hidden)) ask();
    },
  };
}

function queue([name], { period = "day" }, redraw) {
  const page = (found, summary) => queuePage(found, summary, name, period);
  return { ...subject("queue", () => ({ name, period }), redraw, page), title: teamName(name) };
}

function service([namespace, name], { period = "hour" }, redraw) {
  const page = (found, summary) => servicePage(found, summary, { namespace, name }, period);
  const view = subject("service", () => ({ namespace, name, period }), redraw, page);
  return { ...view, title: `${namespace}/${name}` };
}

function subject(endpoint, asked, redraw, page) {
  const feed = new Feed(() => `api/${endpoint}${query({ ...asked(), ...screen() })}`, redraw);
  function draw(summary) {
    if (!feed.data && !feed.refusal && byId("subject").hasChildNodes()) return;
    const notice = instead(feed);
    show(byId("subject"), ...(notice ? [el("section", notice)] : page(feed.data, summary)));
  }
  return { feeds: [feed], draw };
}

/** What stands in for a feed's answer, if it has none to show. */
function instead({ data, refusal }) {
  if (!data) return refusal ? el("p.bad", refusal) : el("p.quiet", "Loading…");
  return data.known ? null : notKnown();
}

const listOf = (title, panel) => () => ({
  title,
  draw: (summary) =>
    show(byId("subject"), section(title, summary?.known ? el("div.wide", panel(summary)) : notKnown())),
});

const missing = () => ({
  title: "No such view",
  draw: () => show(byId("subject"), section("There is no such view", link("See the overview", []))),
});

const VIEWS = new Map([
  [" 0", overview],
  ["workloads 0", workloads],
  ["workloads 2", workload],
  ["queues 0", listOf("Queues", queues)],
  ["queues 1", queue],
  ["services 0", listOf("Services", services)],
  ["services 2", service],
]);
