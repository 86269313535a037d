// The page of one service: is it healthy?

import { chart } from "./charts.js";
import { duration, el, facts, figure, moment, rounded, section } from "./dom.js";
import { periods } from "./links.js";
import { against } from "./panels.js";

export function servicePage(found, summary, { namespace, name }, period) {
  const present = summary?.services?.find((it) => it.namespace === namespace && it.name === name);
  const step = `The highest in each ${duration(found.stepSeconds)}`;
  return [
    el(
      "section",
      el("h2.title", `${namespace}/${name}`, el("small", " Service")),
      present && standing(present),
      present?.message && el("p", present.message),
      present?.problems.map((it) => el("p.bad", it)),
    ),
    el(
      "section",
      el("div.heading", el("h2", "Over time"), periods(["hour", "day"], period)),
      found.charts.map(chart),
      el("p.note", `${step}, since ${moment(found.recordedSince)}. A gap is unknown.`),
    ),
    section(
      "Scaling decisions",
      found.decisions.length
        ? el("ul.entries", found.decisions.map(decision))
        : el("p.quiet", "None was recorded in this time."),
      found.decisionsCut && el("p.note", `Only the last ${found.decisions.length} are kept.`),
    ),
  ];
}

const standing = (it) =>
  facts(
    ["Requests a second", rounded(it.requestsPerSecond)],
    ["Replicas ready", figure(it.readyReplicas), `of ${figure(it.desiredReplicas)}`],
    ["Most replicas", figure(it.maxReplicas)],
    it.targets.length > 0 && ["Latency", it.targets.map(against)],
    it.mode === "Recommend" && ["Mode", "advice only"],
  );

const decision = ({ time, reason, change, message }) =>
  el(
    "li",
    el(
      "div",
      el("b", `${change > 0 ? "+" : ""}${figure(change)}`),
      el("span.tag", reason),
      el("span.quiet", moment(time)),
    ),
    el("p", message),
  );
