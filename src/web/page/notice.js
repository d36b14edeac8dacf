// What came of the last action. It stays until it is closed, since it may name a device or a time.

import { h, redraw } from "./dom.js";
import { prose } from "./prose.js";

let message = "";

/** @param {string} text */
export function say(text) {
  message = text.trim();
  redraw();
}

export function notice() {
  const close = h("button", { type: "button", onclick: () => say("") }, "Close");
  return h("div", { role: "status" }, message && h("div.notice", {}, h("p.verbatim", {}, prose(message)), close));
}
