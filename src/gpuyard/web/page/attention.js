// What needs somebody: faulty GPUs, unmet guarantees, failing pools and coming reservations.

import { teamName } from "./colourings.js";
import { attributed, counted, el, figure, moment, notKnown, omitted } from "./dom.js";
import { nodeLink, queueLink } from "./links.js";

const entry = (tone, tag, name, ...words) =>
  el("li", el(`span.tag.${tone}`, tag), " ", el("b", name), " ", words.join(" "));

export function attention(summary, found) {
  if (!summary?.known || !found?.known) return notKnown();
  const kinds = [
    ["faulty GPU", found.hardware.map((it) => entry("bad", it.state, nodeLink(it.name), it.message))],
    ["unmet guarantee", summary.queues.filter(isTroubled).map(queue)],
    ["failing pool", summary.pools.filter((it) => it.problems.length).map(pool)],
    ["reservation", found.reservations.map(reservation)],
  ];
  const lists = kinds.map(([, entries]) => entries);
  // The first of each kind comes first, so that a hundred of one do not hide another.
  const entries = [...lists.flatMap((it) => it.slice(0, 1)), ...lists.flatMap((it) => it.slice(1))];
  // A tenant is not told the pools' problems.
  const isTold = (name) => !summary.namespaces || name !== "failing pool";
  const none = kinds.filter(([it, all]) => isTold(it) && !all.length).map(([it]) => `no ${it}`);
  const total = entries.length > 5 ? `${figure(entries.length)} in all. ` : "";
  return el(
    "div",
    entries.length > 0 && attributed(el("ul", entries), { tabindex: 0 }),
    el("p.note", total, none.length > 0 && `There is ${new Intl.ListFormat("en").format(none)}.`),
    omitted(found.hardwareOmitted, "more node problem"),
    omitted(found.reservationsOmitted, "more reservation"),
  );
}

const isShort = (it) => it.waitingGpus > 0 && it.inUse < it.guaranteed;
const isTroubled = (it) => isShort(it) || it.problems.length > 0;

function queue(it) {
  const has = `It has ${figure(it.inUse)} of its ${counted(it.guaranteed, "guaranteed GPU")}`;
  const words = isShort(it) ? [`${has}, and waits for ${figure(it.waitingGpus)}.`] : [];
  const tag = isShort(it) ? "Below guarantee" : "Queue";
  return entry("waits", tag, queueLink(it.name), ...words, ...it.problems);
}

const pool = (it) => entry("bad", "Pool", it.name, ...it.problems);

function reservation({ name, start, end, phase, gpus, queues, problems }) {
  const whose = queues.length ? ` for ${queues.map(teamName).join(", ")}` : "";
  const what = gpus == null ? "GPUs" : counted(gpus, "GPU");
  const when = `from ${moment(start)}${end ? ` to ${moment(end)}` : ""}`;
  const words = `${phase ? `${phase}: ` : ""}${what}${whose}, ${when}.`;
  return entry(problems.length ? "bad" : "waits", "Reservation", name, words, ...problems);
}
