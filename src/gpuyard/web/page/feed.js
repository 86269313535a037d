// One endpoint that is asked again and again, and the age of what it last said.

import { Refused, get, needsSignIn } from "./session.js";

const OVERDUE_MS = 3000;

export class Feed {
  static isPaused = false;

  /** The answer that is on the page. */
  data = null;
  /** Why the server refused the latest call, if it did. */
  refusal = null;
  #path;
  #onChange;
  #every;
  #text = null;
  #trueAt = null;
  #askedAt = null;
  #hasFailed = false;
  #isStopped = false;
  #timer = null;

  /** `path` is a function. `onChange` is given the feed, and whether its answer differs. */
  constructor(path, onChange, every = 2000) {
    [this.#path, this.#onChange, this.#every] = [path, onChange, every];
    this.ask();
  }

  /** In seconds, or null if nothing is shown. It does not need the two clocks to agree. */
  get age() {
    return this.#trueAt && (Date.now() - this.#trueAt) / 1000;
  }

  get isSilent() {
    return this.#hasFailed || Date.now() - (this.#askedAt ?? Infinity) > OVERDUE_MS;
  }

  stop() {
    this.#isStopped = true;
    clearTimeout(this.#timer);
  }

  async ask() {
    if (this.#askedAt || this.#isStopped) return;
    clearTimeout(this.#timer);
    try {
      if (!needsSignIn() && !(document.hidden && this.data)) await this.#call();
    } finally {
      if (!this.#isStopped) this.#timer = setTimeout(() => this.ask(), this.#every);
    }
  }

  /** A paused page still calls, so that it can tell when the server stops answering. */
  async #call() {
    this.#askedAt = Date.now();
    const reply = await get(this.#path()).catch((error) => error);
    this.#askedAt = null;
    this.refusal = reply instanceof Refused ? reply.message : null;
    this.#hasFailed = reply instanceof Error && !this.refusal;
    if (this.#isStopped || this.#hasFailed || (Feed.isPaused && this.data)) return;
    const hasChanged = !this.refusal && reply.text !== this.#text;
    if (hasChanged) this.data = JSON.parse((this.#text = reply.text));
    if (!this.refusal) {
      const { now, asOf } = this.data;
      const age = typeof asOf === "number" && now ? now - asOf : Number(reply.headers.get("Age"));
      this.#trueAt = Date.now() - 1000 * age;
    }
    this.#onChange(this, hasChanged);
  }
}
