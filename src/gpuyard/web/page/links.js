// The views' addresses. They are in the fragment, so that moving between them keeps the token.

import { teamName } from "./colourings.js";
import { attributed, el } from "./dom.js";

/** Parameters that are empty are left out. */
export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const address = (path, parameters = {}) =>
  `#/${path.map(encodeURIComponent).join("/")}${query(parameters)}`;

export function here() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const parameters = Object.fromEntries(new URLSearchParams(search));
  try {
    return { path: path.split("/").filter(Boolean).map(decodeURIComponent), parameters };
  } catch {
    return { path: [path], parameters }; // It was cut in the middle of an escape.
  }
}

export const link = (text, path, parameters) =>
  attributed(el("a", text), { href: address(path, parameters) });

export const workloadLink = ({ namespace, name, kind }) =>
  link(`${namespace}/${name}`, ["workloads", namespace, name], { kind });
export const objectLink = (object) => link(object, ["workloads", ...object.split(/\/(.*)/, 2)]);
export const queueLink = (queue) => link(teamName(queue), ["queues", queue]);
export const userLink = (user, search) =>
  user ? link(teamName(user), ["workloads"], { ...search, user }) : "unknown";
export const nodeLink = (node) => link(node, [], { filter: node, node });

/** A link to this view for each period. */
export function periods(names, chosen) {
  const entry = (period) =>
    attributed(link(`Last ${period}`, here().path, { period }), {
      "aria-current": period === chosen ? "true" : null,
    });
  return attributed(el("nav", names.map(entry)), { "aria-label": "Period" });
}
