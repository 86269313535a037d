// The page of one workload.

import { chart } from "./charts.js";
import { byId, counted, duration, el, facts, figure, moment, omitted } from "./dom.js";
import { section, show } from "./dom.js";
import { nodeLink, query, queueLink, userLink, workloadLink } from "./links.js";
import { Refused, get } from "./session.js";
import { expectedStart, forecastNote, stateTag } from "./workloads.js";

const DIAGNOSIS_MS = 90000;
const VERBS = {
  Created: "created",
  Started: "started",
  Evicted: "evicted",
  Completed: "completed",
  Failed: "failed",
  Cancelled: "deleted",
  TimeLimitExceeded: "reached the time limit",
};
const TONES = { fault: "bad", warning: "waits" };

export function workloadPage(found) {
  const { namespace, name, kind, row, recordedSince } = found;
  const since = recordedSince && `Pods that were gone by ${moment(recordedSince)} are not known.`;
  return [
    el(
      "section",
      el("h2.title", `${namespace}/${name} `, el("small", kind)),
      row ? standing(row, found.now) : el("p.quiet", "Its state is not known yet."),
      row?.message && el("p", row.reason && el("span.tag", row.reason), " ", row.message),
      Boolean(row?.position) && forecastNote(found),
    ),
    section(
      "Timeline",
      found.charts.map(chart),
      omitted(found.eventsOmitted, "earlier event"),
      el("ul.entries", found.events.map(event)),
      omitted(found.podsOmitted, "earlier pod"),
      [...found.notes, since].filter(Boolean).map((it) => el("p.note", it)),
    ),
    section("Nodes", nodes(found.nodes), omitted(found.nodesOmitted, "more node")),
  ];
}

function standing(it, now) {
  const start = expectedStart(it, now);
  return facts(
    ["State", stateTag(it.state)],
    ["User", userLink(it.user)],
    ["Queue", queueLink(it.queue)],
    ["GPUs", figure(it.gpus)],
    ["Priority", figure(it.priority)],
    it.position && ["Place in line", figure(it.position)],
    start && ["Expected start", start],
    ["Waited", duration(it.waitedSeconds)],
    ["Ran", duration(it.ranSeconds)],
    it.timeLeftSeconds != null && ["Time left", duration(it.timeLeftSeconds)],
    ["Submitted", moment(it.submitted)],
    it.ended && ["Ended", moment(it.ended)],
  );
}

function event({ time, what, reason, message, afterSeconds, preemptor, ...of }) {
  const doing = what === "Started" ? "waiting" : "running";
  const some = (items, count) => [
    items.flatMap((it, at) => (at ? [", ", it] : [it])),
    count > items.length && ` and ${figure(count - items.length)} more`,
  ];
  const whom = preemptor && workloadLink({ namespace: preemptor[0], name: preemptor[1] });
  return el(
    "li",
    el(
      "div",
      el("b", `${counted(of.podCount, "pod")} ${VERBS[what] ?? "ended"}`),
      afterSeconds != null && el("span", `after ${doing} for ${duration(afterSeconds)}`),
      whom && el("span", "to make room for ", whom),
      reason && el(what === "Completed" ? "span.tag" : "span.tag.bad", reason),
      el("span.quiet", moment(time)),
    ),
    message && el("p", message),
    el(
      "p.quiet",
      ...some(of.pods, of.podCount),
      ...(of.nodeCount ? [" on ", ...some(of.nodes.map(nodeLink), of.nodeCount)] : []),
    ),
  );
}

function nodes(used) {
  if (!used.length) return el("p.quiet", "It has run on none.");
  const entry = ({ name, model, pods, gpus }) => {
    const now = pods ? `${counted(pods, "pod")}, ${counted(gpus, "GPU")}` : "No longer runs here";
    return el("li", el("div", el("b", nodeLink(name)), el("small", model), el("span.quiet", now)));
  };
  return el("ul.entries", used.map(entry));
}

let latestAsked = null;

/** A diagnosis reads the whole cluster, so it is made once and then on request. */
export async function askWhy({ namespace, subject, ending }) {
  const asked = (latestAsked = {});
  show(byId("findings"), el("p.quiet", "Reading the cluster…"));
  const reply = await get(`api/why${query({ namespace, subject })}`, DIAGNOSIS_MS).catch((error) => error);
  if (asked !== latestAsked) return;
  const failure = reply instanceof Refused ? reply.message : "gpuyard does not answer.";
  const found = reply instanceof Error ? { error: failure } : JSON.parse(reply.text);
  const report = found.report ?? (ending && { findings: [ending], unread: [] });
  show(byId("findings"), findings({ ...found, report }, `gpuyard why ${subject} -n ${namespace}`));
}

function findings({ asOf, report, error }, command) {
  const entry = ({ severity, code, object, message, evidence, fix }) =>
    el(
      "li",
      el("div", el(`span.tag.${TONES[severity] ?? "good"}`, code), el("b", message)),
      [object, ...evidence].map((it) => el("p.quiet", it)),
      el("p", `Fix: ${fix}`),
    );
  return el(
    "div",
    !report && el("p.bad", `There is no diagnosis: ${error.replace(/\.$/, "")}.`),
    report && el("ul.entries", report.findings.map(entry)),
    report?.findings.length === 0 && el("p", `No cause found. Checked: ${report.checked.join("; ")}.`),
    report?.unread.length > 0 && el("p.note", `Not read: ${report.unread.join("; ")}.`),
    el("p.note", asOf && `As of ${moment(asOf)}. `, "In a terminal: ", el("code", command)),
  );
}
