// Calls to the server, and signing in. The token lives in this variable and nowhere else.

import { byId } from "./dom.js";

const PATIENCE_MS = 20000;
const INSECURE = "A token is sent only over HTTPS or to localhost. Use gpuyard's TLS port, or a port-forward.";

let token = null;

export class Refused extends Error {}

export const needsSignIn = () => !byId("sign-in").hidden;

export async function get(path, patience = PATIENCE_MS) {
  const sent = token;
  const headers = sent ? { Authorization: `Bearer ${sent}` } : {};
  // What one caller was shown must not stay in the browser's cache for the next.
  const cache = sent ? "no-store" : "default";
  const reply = await fetch(path, { headers, cache, signal: AbortSignal.timeout(patience) });
  const text = await reply.text();
  if (sent !== token) throw new Error("Somebody else has signed in.");
  if (reply.status === 401) askToSignIn(sent ? "Kubernetes does not accept that token." : "");
  if (reply.status === 403 && sent) askToSignIn(sentence(text));
  if (!reply.ok) throw new Refused(sentence(text));
  return { text, headers: reply.headers };
}

export function onSignIn(restart) {
  byId("sign-in").addEventListener("submit", (event) => {
    event.preventDefault();
    token = byId("token").value.trim();
    byId("token").value = "";
    showForm(false);
    restart();
    byId("main").focus({ preventScroll: true });
  });
  byId("sign-out").addEventListener("click", () => location.reload());
}

function askToSignIn(why) {
  if (needsSignIn()) return;
  token = null;
  showForm(true);
  // The server would refuse a tenant's token, but only once it had crossed the network.
  byId("token").disabled = byId("sign-in").querySelector("button").disabled = !isSecureContext;
  byId("refusal").textContent = isSecureContext ? why : INSECURE;
  byId("token").focus();
}

function showForm(isShown) {
  byId("sign-in").hidden = !isShown;
  byId("main").hidden = byId("pause").hidden = byId("sign-out").hidden = isShown;
  byId("data").hidden = true; // A link cannot send the token.
}

function sentence(text) {
  const words = text.trim().slice(0, 300).replace(/\.?$/, ".");
  return words.startsWith("gpuyard") ? words : words[0].toUpperCase() + words.slice(1);
}
