// All pools at a glance.

import { sparkline } from "./chart.js";
import { h } from "./dom.js";
import { LIVE, RARE, follow } from "./feeds.js";
import { gauge, legend, remarks, tally, troubles } from "./gauge.js";
import { badge, empty, faint, heading, input, keyed, notes, stat, teamColour } from "./parts.js";
import { adjust, link, route } from "./route.js";
import { cutOff, loaded, state } from "./states.js";
import { age, figure, sum } from "./words.js";

/** @import { Feed } from "./feeds.js" */
/** @import { Pool, Pools, Usage } from "./types.js" */

/** With more pools than this, cards have no charts, which would take all of their history to draw. */
const MOST_CHARTS = 24;
const MOST_TEAMS = 4;

export function overview() {
  /** @type {Feed<Pools>} */
  const feed = follow("pools", "pools", LIVE);
  const { filter = "" } = route().query;
  /** @param {Event & {target: HTMLInputElement}} event */
  const oninput = (event) => adjust({ filter: event.target.value });
  const search = input({
    type: "search",
    placeholder: "Find a pool",
    "aria-label": "Find a pool",
    value: filter,
    oninput,
  });
  return [
    heading("Pools", null, search),
    loaded(feed, (data) => [cutOff(data.failure), notes(data.notes), cards(data.pools, filter.trim().toLowerCase())]),
  ];
}

/** @type {(pools: Pool[], filter: string) => import("./dom.js").Child} */
function cards(pools, filter) {
  if (pools.length === 0) {
    return state("No pools yet", h("p", {}, h("code", {}, "kubectl explain pools.spec"), " says what goes into one."));
  }
  /** @type {Usage | undefined} */
  const usage = pools.length > MOST_CHARTS ? undefined : follow("recent", "usage?since=1d&by=namespace", RARE).data;
  const shown = pools.filter((pool) => pool.name.includes(filter)).map((pool) => card(pool, usage));
  return [totals(pools), shown.length > 0 ? h("div.cards", {}, shown) : empty("No pool has that in its name.")];
}

/** @param {Pool[]} pools */
function totals(pools) {
  const waiting = sum(pools.map((pool) => pool.lineLength));
  const oldest = pools.flatMap((pool) => pool.waitingSince ?? []).sort()[0];
  const troubled = pools.filter((pool) => troubles(pool).length + pool.units.tainted > 0).length;
  const full = pools.filter((pool) => pool.units.free === 0).length;
  return h(
    "dl.stats",
    {},
    stat("Full pools", pools.some((pool) => pool.totalsHidden) ? "–" : [full, faint(` of ${pools.length}`)]),
    stat("Waiting", figure(waiting)),
    stat("Longest wait", age(oldest)),
    stat("Need a look", troubled, troubled > 0 ? "warning" : "plain"),
  );
}

/** @type {(pool: Pool, usage: Usage | undefined) => import("./dom.js").Tag} */
function card(pool, usage) {
  const rows = usage?.rows.filter((row) => row.pool === pool.name) ?? [];
  const caption = `last day${usage?.madeUp ? ", made up" : ""}`;
  const recent = usage &&
    rows.length > 0 && [sparkline(usage, rows, pool.units.capacity), h("figcaption", {}, caption)];
  return h(
    "article.card",
    { key: pool.name, "aria-label": pool.name },
    h("header", {}, h("h2", {}, h("a", { href: link(["pools", pool.name]) }, pool.name)), line(pool)),
    h("div.figures", {}, tally(pool), h("figure", {}, recent)),
    gauge(pool),
    legend(pool),
    h("p.badges", {}, troubles(pool), remarks(pool)),
    teams(pool),
  );
}

/** @param {Pool} pool */
function line({ lineLength, waitingSince, units, totalsHidden, exists, decodes }) {
  if (lineLength > 0)
    return badge("warning", `${figure(lineLength)} waiting${waitingSince ? ` · ${age(waitingSince)}` : ""}`);
  if (totalsHidden || !exists || !decodes) return null;
  return units.free === 0 ? badge("plain", "full") : badge("good", "has room");
}

/** @param {Pool} pool */
function teams({ namespaces = [] }) {
  const users = namespaces.filter(({ used }) => used > 0).sort((a, b) => b.used - a.used);
  const shown = users
    .slice(0, MOST_TEAMS)
    .map(({ namespace, used }) => keyed(teamColour(namespace), namespace || "others", h("b", {}, figure(used))));
  const more = users.length > MOST_TEAMS && faint(`and ${users.length - MOST_TEAMS} more`);
  return h("footer.legend", {}, shown, more);
}
