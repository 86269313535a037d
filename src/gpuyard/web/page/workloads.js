// The table of all workloads, and its search form.

import { teamName } from "./colourings.js";
import { attributed, byId, counted, duration, el, figure, moment, row, table } from "./dom.js";
import { address, here, link, queueLink, userLink, workloadLink } from "./links.js";
import { get } from "./session.js";

const TYPED_FOR_MS = 200;
const TONES = { Running: "good", Completed: "good", Waiting: "waits", Held: "waits" };
const COLUMNS = [
  ["Name", "name"],
  ["User", "user"],
  ["Queue", "queue"],
  ["State", "state"],
  ["GPUs", "gpus"],
  ["Place in line", "position"],
  ["Expected start"],
  ["Waited"],
  ["Ran"],
  ["Submitted", "submitted"],
];

export const stateTag = (state) =>
  el(state === "Cancelled" ? "span.tag" : `span.tag.${TONES[state] ?? "bad"}`, state);

export function expectedStart({ state, position, estimatedStart }, now) {
  if (!estimatedStart) return position || ["Waiting", "Held"].includes(state) ? "unknown" : null;
  const seconds = Date.parse(estimatedStart) / 1000 - now;
  return seconds < 1 ? "any moment" : `in ${duration(seconds)}`;
}

export function forecastNote({ forecast: { at, tooLarge, isDue }, now }) {
  const age = at && now - at > 30 && `Starts were estimated ${duration(now - at)} ago. `;
  const button = attributed(el("button.button.forecast", "Estimate starts"), {
    "aria-disabled": isDue ? null : "true",
  });
  const when = isDue ? "only on request. " : "only on request, and not again just yet. ";
  const how = [`In a cluster this large, starts are estimated ${when}`, button];
  return Boolean(age || tooLarge) && el("p.note", age, tooLarge && how);
}

// The view's own feed brings the starts, and tells of a server that does not answer.
byId("main").addEventListener("click", ({ target }) => {
  if (target.matches("button.forecast")) get("api/forecast").catch(() => {});
});

export function onSearch(open) {
  const form = byId("search");
  let typing = null;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      if (byId("workloads").hidden) return;
      const { sort, descending } = here().parameters;
      const wanted = { ...Object.fromEntries(new FormData(form)), sort, descending };
      history.replaceState(null, "", address(["workloads"], wanted));
      open();
    }, TYPED_FOR_MS);
  });
}

export function listing(found, asked) {
  const others = Object.entries(found.others).map(([it, n]) => `${figure(n)} in ${teamName(it)}`);
  const rows = found.workloads.map((it) => workloadRow(it, found.now, asked));
  const heads = COLUMNS.map((it) => heading(it, asked));
  return el(
    "div",
    pager(found, asked),
    rows.length > 0 && el("div.wide.listing.stacked.named", table(heads, rows)),
    forecastNote(found),
    others.length > 0 && el("p.note", `Other namespaces' workloads: ${others.join(", ")}.`),
    el("p.note", `Of those that have ended, it lists the latest since ${moment(found.endedSince)}.`),
  );
}

function heading([name, sort], asked) {
  const isChosen = sort === (asked.sort ?? "state");
  const isDown = ["true", "1"].includes(asked.descending);
  const next = { ...asked, sort, descending: isChosen && !isDown, page: null };
  return attributed(el("th", sort ? link(name, ["workloads"], next) : name), {
    scope: "col",
    "aria-sort": isChosen ? (isDown ? "descending" : "ascending") : null,
  });
}

function workloadRow(it, now, asked) {
  const cells = [
    userLink(it.user, { ...asked, page: null }),
    queueLink(it.queue),
    stateTag(it.state),
    figure(it.gpus),
    it.position && figure(it.position),
    expectedStart(it, now),
    duration(it.waitedSeconds),
    it.ranSeconds ? duration(it.ranSeconds) : null,
    moment(it.submitted),
  ];
  return row([workloadLink(it), el("small", ` ${it.kind}`)], cells, [], it.message);
}

function pager({ matching, page, pageSize, workloads }, asked) {
  if (!matching) return el("p.pager.quiet", "No workload matches.");
  const first = (page - 1) * pageSize + 1;
  const last = first + workloads.length - 1;
  const step = (name, to, exists) =>
    attributed(link(name, ["workloads"], { ...asked, page: exists ? to : page }), {
      class: "button",
      "aria-disabled": exists ? null : "true",
    });
  const all = counted(matching, "workload");
  if (matching <= pageSize) return el("p.pager.quiet", all);
  return el(
    "div.pager",
    el("p.quiet", `${figure(first)} to ${figure(last)} of ${all}`),
    step("Previous", page - 1, page > 1),
    step("Next", page + 1, last < matching),
  );
}
