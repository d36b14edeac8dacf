// The server's sentences, which are written for a terminal.

import { h } from "./dom.js";
import { moment } from "./words.js";

/** @import { Child } from "./dom.js" */

const UTC_TIME = /(?:\b[A-Z][a-z]{2} )?(\d{4}-\d\d-\d\d) (\d\d:\d\d)(:\d\d)? UTC/g;

/**
 * What stands between backticks becomes code, and a time in UTC becomes the reader's.
 * @type {(text: string) => Child}
 */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, at) => (at % 2 === 1 ? h("code", {}, part) : part.replace(UTC_TIME, local)));

/** @type {(whole: string, day: string, time: string, seconds?: string) => string} */
function local(whole, day, time, seconds = ":00") {
  const parsed = Date.parse(`${day}T${time}Z`);
  return Number.isNaN(parsed) ? whole : moment(parsed) + (seconds === ":00" ? "" : seconds);
}
