// Keeps answers fresh for as long as the page shows them.

import { Failure, get } from "./api.js";
import { setClock } from "./clock.js";
import { redraw } from "./dom.js";

export const LIVE = 2_000;
export const STEADY = 6_000;
export const SLOW = 60_000;
export const RARE = 600_000;

const LONGEST_BACK_OFF = 30_000;
/** After a slow answer, the server gets this many times as long to itself. */
const REST = 3;
const LIVE_PATIENCE = 20_000;

/** @template T */
export class Feed {
  /** @type {T | undefined} */
  data;
  /** @type {Failure | undefined} */
  failure;
  /** The path that was last answered. While it differs from `path`, the data is that of the old one. */
  answered = "";
  isWanted = true;
  #failures = 0;
  #isAsking = false;
  #askAgain = false;
  #timer = 0;

  /**
   * @param {string} path
   * @param {number} every Milliseconds between an answer and the next request.
   */
  constructor(path, every) {
    this.path = path;
    this.every = every;
    this.ask();
  }

  get isBehind() {
    return this.answered !== this.path;
  }

  /** One request at a time, so that fast typing or a slow server piles nothing up. */
  async ask() {
    clearTimeout(this.#timer);
    this.#askAgain = this.#isAsking;
    if (this.#isAsking || !this.isWanted) return;
    this.#isAsking = true;
    const began = performance.now();
    await this.#load(this.path);
    this.#isAsking = false;
    redraw();
    if (this.#askAgain) this.ask();
    else this.#timer = setTimeout(() => document.hidden || this.ask(), this.#pause(performance.now() - began));
  }

  /** @param {string} path */
  async #load(path) {
    try {
      const data = await get(path, this.every === LIVE ? LIVE_PATIENCE : undefined);
      if (data.now) setClock(data.now);
      [this.data, this.failure, this.#failures] = [data, undefined, 0];
    } catch (error) {
      this.failure = error instanceof Failure ? error : new Failure(500, String(error));
      this.#failures += 1;
      if (!this.failure.isOutage || path !== this.answered) this.data = undefined;
    }
    this.answered = path;
  }

  /** @param {number} took */
  #pause(took) {
    if (this.failure) return Math.min(1_000 * 2 ** this.#failures, LONGEST_BACK_OFF);
    return Math.max(this.every, Math.min(took * REST, LONGEST_BACK_OFF));
  }
}

/** @type {Map<string, Feed<any>>} */
const feeds = new Map();

/**
 * Call it at each drawing. A feed keeps its data while its path changes, so turning a page does not blank a list.
 * @type {(name: string, path: string, every: number) => Feed<any>}
 */
export function follow(name, path, every) {
  const feed = feeds.get(name) ?? new Feed(path, every);
  feeds.set(name, feed);
  feed.isWanted = true;
  if (feed.path !== path || feed.every !== every) {
    Object.assign(feed, { path, every }).ask();
  }
  return feed;
}

/**
 * Stops the feeds that `describe` does not follow.
 * @type {<T>(describe: () => T) => T}
 */
export function following(describe) {
  for (const feed of feeds.values()) feed.isWanted = false;
  const described = describe();
  for (const [name, feed] of feeds) if (!feed.isWanted) feeds.delete(name);
  return described;
}

export function refresh() {
  for (const feed of feeds.values()) feed.ask();
}

/** Why what is on the page may be out of date. */
export function outage() {
  return [...feeds.values()].find((feed) => feed.failure?.isOutage && feed.data !== undefined)?.failure;
}

/** @param {number} status */
export function anyFailedWith(status) {
  return [...feeds.values()].some((feed) => feed.failure?.status === status);
}
