// What the browser keeps between visits. Where it refuses, values last as long as the tab.

/** @type {Map<string, string>} */
const unsaved = new Map();

/** @param {string} name */
export function recall(name) {
  try {
    return unsaved.get(name) ?? localStorage.getItem(`berth.${name}`);
  } catch {
    return null;
  }
}

/** @type {(name: string, value: string) => void} */
export function remember(name, value) {
  try {
    localStorage.setItem(`berth.${name}`, value);
  } catch {
    unsaved.set(name, value);
  }
}
