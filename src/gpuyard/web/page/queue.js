// The page of one queue: is the team getting its share?

import { chart } from "./charts.js";
import { teamName } from "./colourings.js";
import { duration, el, facts, figure, moment, omitted, price, rounded } from "./dom.js";
import { row, section, table } from "./dom.js";
import { link, periods, userLink } from "./links.js";

export function queuePage(found, summary, name, period) {
  const present = summary?.queues?.find((it) => it.name === name);
  return [
    el(
      "section",
      el(
        "div.heading",
        el("h2.title", teamName(name), el("small", " Queue")),
        link("Its workloads", ["workloads"], { queue: name }),
      ),
      present && standing(present),
      present?.problems.map((it) => el("p.bad", it)),
    ),
    el(
      "section",
      el("div.heading", el("h2", "Use against its share"), periods(["hour", "day", "month"], period)),
      found.charts.map(chart),
      el("p.note", `Means over ${duration(found.stepSeconds)}. A gap was not recorded, and is unknown.`),
    ),
    section("By user", found.usage ? byUser(found.usage, name) : el("p.quiet", NOT_COUNTED)),
  ];
}

const NOT_COUNTED = "Unknown: this process is not counting usage, or cannot read its ledgers.";

const standing = (it) =>
  facts(
    ["GPUs in use", figure(it.inUse)],
    ["Guarantee", figure(it.guaranteed)],
    ["Borrowed", figure(it.borrowed)],
    ["Fair share", figure(it.fairShare)],
    ["Limit", it.limit == null ? "none" : figure(it.limit)],
    ["Wanted", figure(it.waitingGpus)],
  );

function byUser({ users, others, total, ...usage }, queue) {
  const span = `From ${moment(usage.recordedSince ?? usage.since)} to ${moment(usage.until)}.`;
  const whose = usage.isWhole ? "" : " It covers the queues that your namespaces may use.";
  if (!total) return el("p.quiet", `No use was recorded. ${span}${whose}`);
  const cells = (it) => [
    ...[it.gpuHours, it.guaranteedGpuHours, it.borrowedGpuHours, it.lostGpuHours].map(rounded),
    cost(it),
  ];
  const named = ({ user, namespace }) => [
    userLink(user, { queue }),
    el("small", ` ${namespace}`),
  ];
  const rows = [
    ...users.map((it) => row(named(it), cells(it))),
    ...(others ? [row("Other namespaces", cells(others))] : []),
    row("Total", cells(total)),
  ];
  const names = ["User", "GPU-hours", "Guaranteed", "Borrowed", "Lost", "Cost"];
  return el(
    "div",
    el("div.wide.stacked.named", table(names, rows)),
    omitted(usage.usersOmitted, "smaller user"),
    el("p.note", `${span} Lost is the work that evictions undid.${whose}`),
  );
}

/** Time on a node with no price has an unknown cost, and is not free. */
function cost({ cost, gpuHours, unpricedGpuHours }) {
  if (!unpricedGpuHours) return price(cost);
  return cost > 0 || unpricedGpuHours < 0.999 * gpuHours ? `at least ${price(cost)}` : "unknown";
}
