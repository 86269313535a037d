// Keeping the page in step with the cluster.

import { byId } from "./dom.js";
import { GpuMap } from "./map.js";
import { showPanels } from "./panels.js";

const EVERY_MS = 2000;
const PATIENCE_MS = 20000;

const map = new GpuMap();
let summary = null;
let mapTag = null;
let heardAt = null;
let isPaused = false;

async function get(path) {
  const reply = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!reply.ok) throw new Error(`${path} answered ${reply.status}`);
  return { tag: reply.headers.get("ETag"), body: await reply.text() };
}

async function refresh() {
  const replies = await Promise.all([get("api/summary"), get("api/map")]).catch(() => null);
  if (isPaused) return;
  if (!replies) {
    tell(`gpuyard does not answer.${heardAt ? ` This is the cluster at ${heardAt}.` : ""}`);
    return;
  }
  const [ofSummary, ofMap] = replies;
  heardAt = new Date().toLocaleTimeString();
  showPanels((summary = JSON.parse(ofSummary.body)));
  if (!ofMap.tag || ofMap.tag !== mapTag) map.update(JSON.parse(ofMap.body));
  mapTag = ofMap.tag;
  map.refreshDetails();
  tell(summary.ready ? "Live" : "Its view of the cluster is not complete, so it decides nothing.");
}

function tell(state) {
  const line = byId("connection");
  // A screen reader would say it again.
  if (line.textContent !== state) line.textContent = state;
  line.classList.toggle("live", state === "Live");
}

async function refreshForever() {
  try {
    if (!(isPaused || document.hidden)) await refresh();
  } finally {
    setTimeout(refreshForever, EVERY_MS);
  }
}

byId("kind").addEventListener("change", () => showPanels(summary));
byId("pause").addEventListener("click", ({ target }) => {
  isPaused = !isPaused;
  target.ariaPressed = String(isPaused);
  if (isPaused) tell("This page is paused. gpuyard is not.");
  else refresh();
});
refreshForever();
