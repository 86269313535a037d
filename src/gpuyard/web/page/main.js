// Keeping the page in step with its address and with the cluster, and saying when it is not.

import { byId, duration } from "./dom.js";
import { Feed } from "./feed.js";
import { address, here } from "./links.js";
import { needsSignIn, onSignIn } from "./session.js";
import { map, viewOf } from "./views.js";
import { onSearch } from "./workloads.js";

const SUMMARY_EVERY_MS = 1000;
const TICK_MS = 250;
// In seconds. With a tick, that is within five.
const STALE_AFTER = 4.5;
const PARTS = ["overview", "workloads", "subject", "why"];

let summary = null;
let view = null;
let shownPath = null;

function start() {
  summary?.stop();
  summary = new Feed(() => "api/summary", draw, SUMMARY_EVERY_MS);
  for (const part of document.querySelectorAll("[data-live]")) part.replaceChildren();
  map.forget();
  open();
}

function open() {
  const place = here();
  const [path, list] = [address(place.path), address(place.path.slice(0, 1))];
  for (const feed of view?.feeds ?? []) feed.stop();
  view = viewOf(place, draw);
  document.title = `${view.title} · gpuyard`;
  for (const id of PARTS) byId(id).hidden = !view.parts.includes(id);
  for (const it of byId("views").children) it.ariaCurrent = it.hash === list ? "page" : null;
  if (shownPath && path !== shownPath) {
    for (const id of ["subject", "listed"]) byId(id).replaceChildren();
    byId("main").focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  shownPath = path;
  view.start();
  draw();
}

function draw() {
  const paused = summary.data?.paused ?? [];
  byId("shadow").hidden = !summary.data?.shadow;
  const own = summary.data?.namespaces;
  byId("tenant").hidden = !own;
  byId("tenant-of").textContent = own?.length > 5 ? `${own.length} namespaces` : own?.join(", ");
  byId("paused").hidden = !paused.length;
  byId("paused-what").textContent = paused.join(", ");
  view.draw(summary.data);
  tell();
}

function tell() {
  const feeds = [summary, ...view.feeds];
  const [slow, what] = view.slow;
  const oldest = (some) => (needsSignIn() ? 0 : Math.max(0, ...some.map((it) => it.age ?? 0)));
  const [age, ageOfRest] = [oldest(feeds), oldest(feeds.filter((it) => it !== slow))];
  const paused = Feed.isPaused ? "This page is paused." : null;
  const words = [paused, trouble(feeds)].filter(Boolean).join(" ");
  const alarm = words || (ageOfRest > STALE_AFTER ? "Not live." : null);
  const isOld = age > STALE_AFTER || (Feed.isPaused && age > 0);
  const isLoading = feeds.some((it) => !it.data && !it.refusal);
  const state = alarm ?? (isOld ? "Connected." : isLoading ? "Loading" : "Live");
  // A screen reader would say it again.
  if (byId("state").textContent !== state) byId("state").textContent = state;
  const subject = alarm ? "These figures are" : what;
  byId("age").textContent = isOld ? `${subject} ${duration(age)} old.` : "";
  byId("connection").classList.toggle("alarm", Boolean(alarm));
  byId("connection").classList.toggle("live", !alarm && !isLoading);
}

function trouble(feeds) {
  if (needsSignIn()) return "Not signed in";
  if (summary.isSilent) return "gpuyard does not answer.";
  if (summary.refusal) return summary.refusal;
  if (!summary.data) return null;
  const { known, ready, standby } = summary.data;
  if (!known && standby) return "Not known yet: this replica does not lead.";
  if (!known) return "Not known yet: gpuyard has not read the cluster.";
  if (!ready) return "Its view of the cluster is not complete, so it decides nothing.";
  if (feeds.some((it) => it.isSilent)) return "gpuyard is slow to answer.";
  return feeds.find((it) => it.refusal && it.data)?.refusal;
}

function askAll() {
  for (const feed of [summary, ...view.feeds]) feed.ask();
}

byId("kind").addEventListener("change", draw);
byId("pause").addEventListener("click", ({ target }) => {
  Feed.isPaused = !Feed.isPaused;
  target.ariaPressed = String(Feed.isPaused);
  if (!Feed.isPaused) askAll();
  tell();
});
addEventListener("hashchange", open);
document.addEventListener("visibilitychange", askAll);
onSearch(open);
onSignIn(start);
start();
setInterval(tell, TICK_MS);
