// Borrowing, booking, extending and returning.

import { post } from "./api.js";
import { HOUR, now } from "./clock.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { button, field, input } from "./parts.js";
import { duration, parseDuration, qualified, someOf } from "./words.js";

/** @import { Detail, Device, Holder, Named, Session } from "./types.js" */

const MOST_SUGGESTIONS = 100;

/** @param {Session} session */
const mayAct = (session) => session.mayBorrow && !session.readOnly;

/** @type {(session: Session, detail: Detail) => boolean} */
export const mayBorrow = (session, { pool }) => mayAct(session) && pool.exists && pool.decodes;

/** @type {(session: Session, detail: Detail) => boolean} */
export const mayBook = (session, detail) => mayBorrow(session, detail) && Boolean(detail.spec?.maxBookingDays);

/** @type {(session: Session, claim: Named & {borrower?: string}) => boolean} */
const isOurs = (session, { namespace, name, borrower }) =>
  mayAct(session) && name !== "" && (namespace === session.namespace || borrower === session.user);

/**
 * Books if `at` is given. The device is `free` for so many seconds from then.
 * @type {(session: Session, detail: Detail, wish?: {device?: string, at?: number, free?: number}) => void}
 */
export function borrow(session, { pool, spec, devices }, { device, at, free } = {}) {
  const verb = at ? "Book" : "Borrow";
  const most = Math.min(spec?.maxHoldSeconds ?? Infinity, free ?? Infinity);
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const start = at && input({ name: "at", type: "datetime-local", required: true, value: localTime(at) });
  const selector = input({ name: "selector", list: "selectors", value: device && requirement("name", device) });
  ask({
    title: `${verb} ${pool.name}`,
    verb,
    body: [
      start && field("From", start, `In ${zone}, up to ${spec?.maxBookingDays} days ahead.`),
      h(
        "div.pair",
        {},
        lengthField("For", Math.min(3_600, most), most < Infinity ? `At most ${duration(most)}.` : undefined),
        field("How many", input({ name: "count", type: "number", min: 1, required: true, value: 1 })),
      ),
      devices.length > 0 && [
        field("Which", selector, "A selector, such as model=x. Leave it empty for any device."),
        h("datalist", { id: "selectors" }, suggestions(devices)),
      ],
      field("Namespace", input({ name: "namespace", required: true, value: session.namespace })),
    ],
    act: (values) =>
      post("borrow", {
        pool: pool.name,
        namespace: values.namespace,
        count: Number(values.count),
        selector: values.selector ?? "",
        seconds: seconds(values.length),
        at: values.at ? new Date(values.at).toISOString() : null,
      }),
  });
}

export const nextHour = () => new Date(now() + HOUR).setMinutes(0, 0, 0);

/** @type {(session: Session, holder: Holder) => import("./dom.js").Child} */
export function holderActions(session, holder) {
  if (holder.kind !== "Claim" || !holder.borrower || !isOurs(session, holder)) return null;
  const users = someOf(holder.pods.map((pod) => pod.name));
  const effect = users ? `Its units come back once these pods have ended: ${users}.` : "Its units go back to the pool.";
  return [
    holder.expiresAt && !holder.renewed && action("Extend", holder, () => extend(holder)),
    action("Return", holder, () => giveBack(holder, "Return", effect)),
  ];
}

/**
 * For a Claim that is booked, or waits in line.
 * @type {(session: Session, claim: Named & {borrower?: string}) => import("./dom.js").Child}
 */
export function giveUpAction(session, claim) {
  const giveUp = () => giveBack(claim, "Give up", "The Claim is deleted, and loses its place.");
  return isOurs(session, claim) && action("Give up", claim, giveUp);
}

/** @type {(verb: string, claim: Named, act: () => void) => import("./dom.js").Tag} */
const action = (verb, claim, act) => button(verb, act, { key: verb, "aria-label": `${verb} ${qualified(claim)}` });

/** @param {Named} claim */
function extend({ namespace, name }) {
  ask({
    title: `Extend ${name}`,
    verb: "Extend",
    body: lengthField("By", 1_800),
    act: (values) => post("extend", { namespace, name, seconds: seconds(values.length) }),
  });
}

/** @type {(claim: Named, verb: string, effect: string) => void} */
function giveBack({ namespace, name }, verb, effect) {
  const act = () => post("return", { namespace, name });
  ask({ title: `${verb} ${name}?`, verb, harms: true, body: h("p", {}, effect), act });
}

/** @type {(label: string, usual: number, hint?: string) => import("./dom.js").Tag} */
const lengthField = (label, usual, hint = "Such as 30m, 2h or 1d.") =>
  field(label, input({ name: "length", required: true, value: duration(usual) }), hint);

/** @param {string} text */
function seconds(text) {
  const parsed = parseDuration(text);
  if (parsed === 0) throw new Error(`"${text}" is not a length of time. Write it like 30m, 2h or 1h30m.`);
  return parsed;
}

/** @param {number} time */
function localTime(time) {
  return new Date(time - new Date(time).getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

/** @type {(key: string, value: string) => string} */
const requirement = (key, value) => (/^[\w.-]+$/.test(value) ? `${key}=${value}` : `${key}="${value}"`);

/** @param {Device[]} devices */
function suggestions(devices) {
  const pairs = devices.flatMap(({ name, attributes }) => Object.entries({ name, ...attributes }));
  const all = [...new Set(pairs.map(([key, value]) => requirement(key, value)))].sort();
  return all.slice(0, MOST_SUGGESTIONS).map((value) => h("option", { value }));
}
