// Everything on the page but the map.

import { teamName } from "./colourings.js";
import { byId, counted, duration, el, figure, latency, price, show, styled, sum } from "./dom.js";

const clock = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

export function showPanels(summary) {
  byId("shadow").hidden = !summary.shadow;
  byId("standby").hidden = !summary.standby;
  byId("paused").hidden = !summary.paused.length;
  byId("paused-what").textContent = summary.paused.join(", ");
  byId("no-dcgm").hidden = summary.readsDcgm;
  byId("decisions-title").textContent = summary.shadow
    ? "What gpuyard would have done"
    : "Recent decisions";
  offerKinds(summary.decisions);
  for (const [id, panel] of Object.entries({
    totals,
    queues,
    waiting,
    services,
    pools,
    decisions,
  })) {
    show(byId(id), panel(summary));
  }
}

function totals({ gpus, nodes, waitingPods, services, pools }) {
  const total = (name, value, aside) =>
    el("div", el("dt", name), el("dd", value, el("small", aside)));
  const oneDecimal = (number) => figure(Math.round(number * 10) / 10);
  const arriving = sum(pools, (it) => it.arriving);
  const wanted = sum(services, (it) => it.desiredReplicas);
  return el(
    "dl",
    total("GPUs allocated", oneDecimal(gpus.inUse), `of ${oneDecimal(gpus.total)}`),
    total("Nodes", figure(nodes), arriving ? `${figure(arriving)} on order` : null),
    total("Pods waiting", figure(waitingPods)),
    services.length > 0 &&
      total(
        "Replicas ready",
        figure(sum(services, (it) => it.readyReplicas)),
        `of ${figure(wanted)}`,
      ),
    pools.length > 0 && total("Pools cost", price(sum(pools, (it) => it.hourlyCost)), "an hour"),
  );
}

function queues({ queues }) {
  if (!queues.length)
    return el("p.quiet", "There is no GpuQueue, and no namespace holds or wants GPUs.");
  const widest = Math.max(1, ...queues.map((it) => Math.max(it.inUse, it.guaranteed)));
  const part = (name, gpus) => styled(el(`span.${name}`), { "--part": gpus / widest });
  const depths = new Map();
  const rows = queues.map((it) => {
    const depth = it.parent ? depths.get(it.parent) + 1 : 0;
    depths.set(it.name, depth);
    const name = depth
      ? styled(el("span.child", it.name), { "--depth": depth })
      : teamName(it.name);
    const bar = el(
      "div.bar",
      part("assured", it.inUse - it.borrowed),
      part("borrowed", it.borrowed),
      it.guaranteed > 0 && part("guarantee", it.guaranteed),
    );
    const figures = [it.inUse, it.guaranteed, it.fairShare, it.limit, it.waitingGpus].map(figure);
    return row(name, [bar, ...figures], it.problems);
  });
  return el(
    "div",
    table(
      ["Queue", el("span.unseen", "Bar"), "In use", "Guarantee", "Share", "Limit", "Wanted"],
      rows,
    ),
    el("p.note", "In GPUs. The tick is the guarantee, and stripes are borrowed."),
  );
}

function waiting({ waiting }) {
  if (!waiting.length) return el("p.quiet", "Nothing waits.");
  return el(
    "ul",
    waiting.map((it) => {
      const more = it.moreLikeIt ? `, and ${figure(it.moreLikeIt)} more like it` : "";
      const heading = el(
        "div",
        el("b", `${it.namespace}/${it.name}`),
        el("small", `${counted(it.pods, "pod")}, ${counted(it.gpus, "GPU")}${more}`),
        it.reason !== "" && el("span.tag", it.reason),
        el("span.quiet", duration(it.waitedSeconds)),
      );
      return el("li", heading, el("p.quiet", it.message));
    }),
  );
}

function services({ services }) {
  if (!services.length) return el("p.quiet", "There is no InferenceScaler.");
  const against = ({ measure, percentile, seconds, targetSeconds }) =>
    el(
      seconds > targetSeconds ? "div.bad" : "div",
      el("small", `p${percentile} ${measure} `),
      latency(seconds),
      el("small", ` ${seconds > targetSeconds ? "is over" : "of"} ${latency(targetSeconds)}`),
    );
  const rows = services.map((it) => {
    const name = [
      `${it.namespace}/${it.name}`,
      it.mode === "Recommend" && el("small", " advice only"),
    ];
    const figures = [it.requestsPerSecond, it.readyReplicas, it.desiredReplicas, it.maxReplicas];
    return row(name, [...figures.map(figure), it.targets.map(against)], it.problems, it.message);
  });
  return table(["Service", "Requests/s", "Ready", "Desired", "Most", "Latency"], rows);
}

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
  return table(["Pool", "Nodes", "Arriving", "Leaving", "Most", "Cost an hour"], rows);
}

function decisions({ decisions }) {
  const kind = byId("kind").value;
  const rows = decisions
    .filter((it) => !kind || it.kind === kind)
    .map((it) => {
      const cells = [
        el("span.tag", it.reason ?? it.kind),
        it.object,
        it.message,
        it.zone ?? it.region,
      ];
      return row(clock.format(new Date(it.time)), cells);
    });
  if (!rows.length) return el("p.quiet", "None since this process started.");
  return table(["Time", "What", "Object", "Why", "Where"], rows);
}

function offerKinds(decisions) {
  const select = byId("kind");
  for (const { kind } of decisions) {
    if (![...select.options].some((it) => it.value === kind)) select.append(new Option(kind, kind));
  }
}

function table(names, rows) {
  const header = el(
    "tr",
    names.map((name) => Object.assign(el("th", name), { scope: "col" })),
  );
  return el("table", el("thead", header), el("tbody", rows));
}

/** With a further row for each problem, and for a remark. */
function row(name, cells, problems = [], remark = null) {
  const below = (style, text) =>
    el("tr.remark", Object.assign(el(`td.${style}`, text), { colSpan: cells.length + 1 }));
  return [
    el(
      "tr",
      Object.assign(el("th", name), { scope: "row" }),
      cells.map((it) => el("td", it)),
    ),
    ...problems.map((it) => below("bad", it)),
    ...(remark ? [below("quiet", remark)] : []),
  ];
}
