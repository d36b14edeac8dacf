// Who used what, and how long they waited.

import { download, withQuery } from "./api.js";
import { meter, secondsOf, stackedBars } from "./chart.js";
import { h } from "./dom.js";
import { SLOW, follow } from "./feeds.js";
import { say } from "./notice.js";
import {
  button,
  faint,
  field,
  heading,
  keyed,
  madeUp,
  nested,
  panel,
  select,
  table,
  teamColour,
  whole,
} from "./parts.js";
import { prose } from "./prose.js";
import { adjust, link, route } from "./route.js";
import { loaded, state } from "./states.js";
import { counted, duration, figure, period, sum } from "./words.js";

/** @import { Layer } from "./chart.js" */
/** @import { Child } from "./dom.js" */
/** @import { Feed } from "./feeds.js" */
/** @import { Pools, Usage, UsageRow } from "./types.js" */

export const PERIODS = [
  ["1d", "Last day"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
  ["90d", "Last 90 days"],
];
const GROUPS = [
  ["namespace", "Namespace"],
  ["team", "Team"],
  ["device", "Device"],
  ["day", "Day"],
];
const MOST_POOLS = 12;
const MOST_LAYERS = 8;
const MOST_ROWS = 200;

/** @type {() => Feed<Pools>} */
export const allPools = () => follow("pools", "pools", SLOW);

export function usage() {
  const { pool = "", since = "7d", by = "namespace" } = route().query;
  /** @type {Feed<Usage>} */
  const feed = follow("usage", withQuery("usage", { pool, since, by }), SLOW);
  /** @param {Event & {target: HTMLSelectElement}} event */
  const onchange = ({ target }) => adjust({ [target.name]: target.value });
  const pools = allPools().data?.pools.map(({ name }) => [name]) ?? [];
  const save = () =>
    download(withQuery("usage", { pool, since, by, format: "csv" }), "berth-usage.csv").catch((error) =>
      say(error.message),
    );
  const about = feed.data && [period(feed.data.from, feed.data.until), " ", madeUp(feed.data.madeUp)];
  return [
    heading("Usage", about, button("Save as CSV", save)),
    h(
      "div.question",
      {},
      field("Pool", select({ name: "pool", value: pool, onchange }, [["", "All pools"], ...pools])),
      field("Period", select({ name: "since", value: since, onchange }, PERIODS)),
      field("By", select({ name: "by", value: by, onchange }, GROUPS)),
    ),
    loaded(feed, (data) => [pooled(data), data.notes.map((text) => h("p.faint", {}, prose(text)))]),
  ];
}

/**
 * One chart for each pool, since their units do not add up.
 * @param {Usage} usage
 */
function pooled(usage) {
  const pools = [...Map.groupBy(usage.rows, (row) => row.pool)];
  if (pools.length === 0) return state("No use in this period", h("p", {}, "Berth records holds as they happen."));
  const more =
    pools.length > MOST_POOLS && faint(`And ${counted(pools.length - MOST_POOLS, "more pool")}. Choose one above.`);
  return [pools.slice(0, MOST_POOLS).map(([pool, rows]) => poolPanel(usage, pool, rows)), more];
}

/** @param {UsageRow} row */
const label = (row) => (row.namespace ?? row.team ?? row.device ?? row.day) || "others";

/** @param {number | null} seconds */
const wait = (seconds) => (seconds === null ? faint("–") : duration(seconds));

/** @type {(usage: Usage, pool: string, rows: UsageRow[]) => Child} */
function poolPanel(usage, pool, rows) {
  const [by, title] = GROUPS.find(([by]) => by in rows[0]) ?? GROUPS[0];
  /** @type {(a: UsageRow, b: UsageRow) => number} */
  const order = (a, b) => (by === "day" ? label(b).localeCompare(label(a)) : b.unitSeconds - a.unitSeconds);
  const sorted = by === "team" ? rows : rows.toSorted(order);
  // A Team's figures include its members'.
  const top = sorted.filter((row) => !row.parents);
  const total = sum(top.map((row) => row.unitSeconds));
  const most = rows.reduce((most, row) => Math.max(most, row.unitSeconds), 0);
  const layers = layered(top);
  /** @param {UsageRow} row */
  const colour = (row) =>
    layers.find((layer) => layer.rows.includes(row) || layer.label === row.parents?.[0])?.colour ?? "var(--others)";
  const list = table(sorted.slice(0, MOST_ROWS), label, [
    [title, (row) => nested(row.parents, keyed(colour(row), whole(label(row))))],
    ["Unit-hours", (row) => [meter(row.unitSeconds / most, colour(row)), figure(row.unitSeconds / 3_600)], ".metered"],
    ["Holds", (row) => figure(row.holds), ".number"],
    ["Mean wait", (row) => wait(row.meanWaitSeconds), ".number"],
    ["Longest wait", (row) => wait(row.longestWaitSeconds), ".number.minor"],
    rows.some((row) => row.failedResets > 0) && ["Failed resets", (row) => figure(row.failedResets), ".number.minor"],
  ]);
  const summary = faint(
    `${counted(total / 3_600, "unit-hour")}; ${figure(total / secondsOf(usage))} in use on average`,
  );
  const whatIf = h("a.tools", { href: link(["what-if"], { pool, since: route().query.since }) }, "What if…");
  const cut = rows.length > MOST_ROWS && h("p.body.faint", {}, `The CSV has all ${figure(rows.length)} rows.`);
  const chart = h("div.body", {}, h("h3", {}, "Units in use"), stackedBars(usage, layers));
  return panel(pool, [summary, whatIf], h("div.split", {}, chart, h("div", {}, list, cut)));
}

/** @type {(sorted: UsageRow[]) => Layer[]} */
function layered(sorted) {
  if ("day" in sorted[0]) return [{ label: "All", colour: "var(--held)", rows: sorted }];
  const layers = sorted.slice(0, MOST_LAYERS).map((row, at) => {
    const team = row.namespace ?? row.team;
    const colour = team === undefined ? `var(--colour-${at})` : teamColour(team);
    return { label: label(row), colour, rows: [row] };
  });
  return [...layers, { label: "the rest", colour: "var(--others)", rows: sorted.slice(MOST_LAYERS) }];
}
