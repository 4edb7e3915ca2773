// The position and size of the selection in pixels.

import { createElement } from "../shared/dom.js";
import { clamp } from "../shared/values.js";
import { createField } from "./form_fields.js";
import { fitRegions, getUnionBox, translateRegions } from "./geometry.js";

const FIELDS = [
  { symbol: "X", label: "Left edge", axis: 0 },
  { symbol: "Y", label: "Top edge", axis: 1 },
  { symbol: "W", label: "Selection width", axis: 0, isSize: true },
  { symbol: "H", label: "Selection height", axis: 1, isSize: true },
];

/** The regions shrink once they reach the end of the axis. */
function setPosition(regions, axis, position) {
  const box = getUnionBox(regions);
  const offset = position - box[axis];
  if (box[axis + 2] + offset <= 1) return translateRegions(regions, [0, 0].with(axis, offset));
  return fitRegions(regions, box.with(axis, position).with(axis + 2, 1));
}

/** The regions grow toward the start of the axis once they reach its end. */
function setSize(regions, axis, size) {
  const box = getUnionBox(regions);
  const start = Math.min(box[axis], 1 - size);
  return fitRegions(regions, box.with(axis, start).with(axis + 2, start + size));
}

function createCoordinateField(store, { symbol, label, axis, isSize }) {
  /** Each keystroke transforms the regions from before the first, because scaling to "3" and then "300" is lossy. */
  let initialRegions;
  let lastResult;
  function getText() {
    const box = store.selectionBox;
    if (!box) return "";
    return Math.round((isSize ? box[axis + 2] - box[axis] : box[axis]) * store.inputs.canvasSize[axis]);
  }
  function commitText(text, field) {
    if (!text) return;
    if (store.regions !== lastResult) initialRegions = store.selectedRegions;
    const side = store.inputs.canvasSize[axis];
    const fraction = (isSize ? clamp(Number(text), 1, side) : clamp(Number(text), 0, side - 1)) / side;
    const regions = store.replaceSelected((isSize ? setSize : setPosition)(initialRegions, axis, fraction));
    store.commitChanges({ regions }, field);
    lastResult = store.regions;
  }
  const field = createField(store, { properties: { type: "number", ariaLabel: label }, getText, commitText });
  field.addEventListener("focus", () => {
    lastResult = undefined;
    field.select();
  });
  store.addUpdateListener(field.renderValue);
  return createElement("label", { title: `${label} in pixels` }, symbol, field);
}

export function createCoordinateFields(store) {
  const fields = FIELDS.map((field) => createCoordinateField(store, field));
  const element = createElement("div", { className: "lc-coordinates" }, ...fields);
  store.addUpdateListener(() => element.toggleAttribute("hidden", !store.selection.length || store.hasBrush));
  return element;
}
