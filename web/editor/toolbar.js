// The row of icon buttons above the canvas.

import { createElement, createIcon, updateProperties } from "../shared/dom.js";

/** Command names by group. */
const BUTTON_GROUPS = {
  tools: ["move", "box", "scribble", "eraser", "pan"],
  view: ["snap", "zoomOut", "zoomIn", "fit"],
  selection: ["toFront", "toBack", "duplicate", "delete"],
  files: ["fetch", "save", "open"],
  history: ["undo", "redo", "enlarge", "close"],
};

/** The commands that exist only in the enlarged view, or only outside it. */
const VIEW_SPECIFIC_COMMANDS = new Set(["pan", "zoomOut", "zoomIn", "fit", "enlarge", "close"]);

/** With `reservesSpace`, the button keeps its width while it is hidden, so that its siblings do not move. */
export function createCommandButton(store, command, { reservesSpace = true } = {}) {
  const { label, hint, icon, keys, execute, isVisible, isEnabled, isPressed } = command;
  const title = [keys ? `${label} (${keys[0]})` : label, hint].filter(Boolean).join("\n");
  const properties = { type: "button", className: "lc-icon-button", ariaLabel: label, title, onclick: execute };
  const button = createElement("button", properties, createIcon(icon));
  store.addUpdateListener(() => {
    const [isHidden, disabled] = [isVisible, isEnabled].map((predicate) => predicate?.() === false);
    updateProperties(button, { [reservesSpace ? "inert" : "hidden"]: isHidden, disabled, ariaPressed: isPressed?.() });
  });
  return button;
}

export function createToolbar(store, commands) {
  const createToolbarButton = (name) =>
    createCommandButton(store, commands[name], { reservesSpace: !VIEW_SPECIFIC_COMMANDS.has(name) });
  const buttons = Object.entries(BUTTON_GROUPS).flatMap(([group, names]) => [
    ...names.map(createToolbarButton),
    createElement("span", { className: `lc-gap lc-after-${group}` }),
  ]);
  return createElement("div", { className: "lc-toolbar lc-main-toolbar" }, ...buttons.slice(0, -1));
}
