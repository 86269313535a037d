// The summary's tables, on the overview and in the lists of queues and services.

import { teamName } from "./colourings.js";
import { byId, counted, duration, el, facts, figure, latency, moment, notKnown } from "./dom.js";
import { offer, price, rounded, row, show, styled, sum, table } from "./dom.js";
import { link, nodeLink, objectLink, queueLink, workloadLink } from "./links.js";

export function showPanels(summary) {
  byId("no-dcgm").hidden = summary.readsDcgm;
  byId("decisions-title").textContent = summary.shadow
    ? "What gpuyard would have done"
    : "Recent decisions";
  offer(
    byId("kind"),
    (summary.decisions ?? []).map((it) => it.kind),
  );
  for (const [id, panel] of Object.entries({
    totals,
    queues,
    waiting,
    services,
    pools,
    decisions,
  })) {
    show(byId(id), summary.known ? panel(summary) : notKnown());
  }
}

function totals({ gpus, stoppingGpus, planned, nodes, waitingPods, services, pools }) {
  const stopping = stoppingGpus ? `, ${figure(stoppingGpus)} stopping` : "";
  const arriving = planned.orderedNodes;
  const [ready, wanted] = ["ready", "desired"].map((key) =>
    figure(sum(services, (it) => it[`${key}Replicas`])),
  );
  return facts(
    ["GPUs allocated", figure(gpus.inUse), `of ${figure(gpus.total)}${stopping}`],
    ["Nodes", figure(nodes), arriving ? `${figure(arriving)} on order` : null],
    ["Pods waiting", figure(waitingPods)],
    services.length > 0 && ["Replicas ready", ready, `of ${wanted}`],
    pools.length > 0 && ["Pools cost", price(sum(pools, (it) => it.hourlyCost)), "an hour"],
  );
}

export function queues({ queues }) {
  if (!queues.length)
    return el("p.quiet", "There is no GpuQueue, and no namespace holds or wants GPUs.");
  const widest = Math.max(1, ...queues.map((it) => Math.max(it.inUse, it.guaranteed)));
  const part = (name, gpus) => styled(el(`span.${name}`), { "--part": gpus / widest });
  const depths = new Map();
  const rows = queues.map((it) => {
    const depth = it.parent ? depths.get(it.parent) + 1 : 0;
    depths.set(it.name, depth);
    const name = depth
      ? styled(el("span.child", queueLink(it.name)), { "--depth": depth })
      : queueLink(it.name);
    const bar = el(
      "div.bar",
      part("assured", it.inUse - it.borrowed),
      part("borrowed", it.borrowed),
      it.guaranteed > 0 && part("guarantee", it.guaranteed),
    );
    const figures = [it.inUse, it.guaranteed, it.borrowed, it.fairShare, it.limit, it.waitingGpus];
    return row(name, [bar, ...figures.map(figure)], it.problems);
  });
  const names = ["In use", "Guarantee", "Borrowed", "Share", "Limit", "Wanted"];
  return el(
    "div.queues.stacked.named",
    table(["Queue", el("span.unseen", "Bar"), ...names], rows),
    el("p.note", "In GPUs. The tick is the guarantee, and stripes are borrowed."),
  );
}

function waiting({ waiting, waitingOmitted }) {
  if (!waiting.length && !waitingOmitted) return el("p.quiet", "Nothing waits.");
  const entry = (it) => {
    const size = `${counted(it.pods, "pod")}, ${counted(it.gpus, "GPU")}`;
    const more = it.moreLikeIt ? `, and ${figure(it.moreLikeIt)} more of ${it.owner}` : "";
    const heading = el(
      "div",
      el("b", workloadLink(it)),
      el("small", `${size}${more}, in ${teamName(it.queue)}`),
      Boolean(it.reason) && el("span.tag", it.reason),
      el("span.quiet", duration(it.waitedSeconds)),
    );
    return el("li", heading, el("p.quiet", it.message));
  };
  return el(
    "div",
    el(
      "p.note",
      waitingOmitted > 0 && `Not shown: ${counted(waitingOmitted, "more waiting workload")}. `,
      link("Search all that wait", ["workloads"], { state: "Waiting" }),
    ),
    el("ul.entries", waiting.map(entry)),
  );
}

export function services({ services, namespaces }) {
  const where = namespaces ? " in your namespaces" : "";
  if (!services.length) return el("p.quiet", `There is no InferenceScaler${where}.`);
  const rows = services.map((it) => {
    const name = [
      link(`${it.namespace}/${it.name}`, ["services", it.namespace, it.name]),
      it.mode === "Recommend" && el("small", " advice only"),
    ];
    const replicas = [it.readyReplicas, it.desiredReplicas, it.maxReplicas].map(figure);
    const cells = [rounded(it.requestsPerSecond), ...replicas, it.targets.map(against)];
    return row(name, cells, it.problems, it.message);
  });
  const names = ["Service", "Requests/s", "Ready", "Desired", "Most", "Latency"];
  return el("div.stacked.named", table(names, rows));
}

export const against = ({ measure, percentile, seconds, targetSeconds }) =>
  el(
    seconds > targetSeconds ? "div.bad" : "div",
    el("small", `p${percentile} ${measure} `),
    latency(seconds),
    el("small", ` ${seconds > targetSeconds ? "is over" : "of"} ${latency(targetSeconds)}`),
  );

function pools({ pools }) {
  if (!pools.length) return el("p.quiet", "There is no GpuPool.");
  const cells = (it, most) => [
    ...[it.nodes, it.arriving, it.leaving, most].map(figure),
    price(it.hourlyCost),
  ];
  const rows = pools.flatMap((pool) => [
    row(
      pool.name,
      cells(
        pool,
        sum(pool.groups, (it) => it.maxNodes),
      ),
      pool.problems,
    ),
    ...pool.groups.map((it) =>
      row(styled(el("span.child", it.name), { "--depth": 1 }), cells(it, it.maxNodes)),
    ),
  ]);
  const names = ["Pool", "Nodes", "Arriving", "Leaving", "Most", "Cost an hour"];
  return el("div.stacked.named", table(names, rows));
}

function decisions({ decisions, shadow }) {
  const kind = byId("kind").value;
  const objectOf = ({ kind, object }) => {
    if (!object?.includes("/")) return object;
    if (kind === "scaling") return link(object, ["services", ...object.split("/")]);
    return ["bind", "eviction"].includes(kind) ? objectLink(object) : object;
  };
  const rows = decisions
    .filter((it) => !kind || it.kind === kind)
    .map((it) =>
      row(moment(it.time), [
        el("span.tag", it.reason ?? it.kind),
        objectOf(it),
        it.queue && queueLink(it.queue),
        it.message,
        [it.node && nodeLink(it.node), el("small", " ", it.zone ?? it.region)],
      ]),
    );
  if (!rows.length) return el("p.quiet", "None since this process started.");
  return el(
    "div.stacked",
    table(["Time", "What", "Object", "Queue", "Why", "Where"], rows),
    el("p.note", shadow ? "The last 200 at most." : "The last 30 of each kind at most."),
  );
}
