// The list of regions, front to back. The rows are in index order in the DOM, because moving one would blur its field.

import { createElement, createIcon, syncChildren, updateProperties } from "../shared/dom.js";
import { clamp } from "../shared/values.js";
import { createSizeWarning, needsSizeWarning } from "./region_element.js";
import { getDisableChanges, getEnableChanges, getStrengthChanges, isRegionDisabled } from "./layout_json.js";
import { MAX_STRENGTH } from "./limits.js";
import { getRegionColor } from "./palette.js";
import { createPhraseField, createRegionField } from "./form_fields.js";
import { addRowDragListeners } from "./row_drag.js";
import { hasDepth, sortFrontToBack } from "./z_order.js";

function createDepthField(store, index) {
  const title = "Depth. Where regions overlap, the lower depth is in front. Leave it empty for no occlusion";
  return createRegionField(store, {
    properties: { type: "number", className: "lc-depth", step: "any", title, ariaLabel: "Depth" },
    getIndex: () => index,
    formatValue: (region) => (hasDepth(region) ? region.depth : ""),
    parseChanges: (text) => ({ depth: text ? Number(text) : undefined }),
  });
}

function createStrengthField(store, index) {
  const range = { min: 0, max: MAX_STRENGTH, step: 0.1 };
  return createRegionField(store, {
    properties: { type: "number", className: "lc-strength", ...range, title: "Strength", ariaLabel: "Strength" },
    getIndex: () => index,
    formatValue: (region) => region.strength ?? 1,
    parseChanges: (text) =>
      text && getStrengthChanges(store.regions[index] ?? {}, clamp(Number(text), 0, MAX_STRENGTH)),
  });
}

/** Returns `{ element, phraseField, renderRegion(region, rank) }`. */
function createRow(store, index) {
  const phraseField = createPhraseField(store, () => index, { className: "lc-phrase", ariaLabel: "Region's name" });
  const depthField = createDepthField(store, index);
  const strengthField = createStrengthField(store, index);
  const checkbox = createElement("input", { type: "checkbox", title: "Turn this region on or off", ariaLabel: "On" });
  const badges = ["text-long", "format-quote-close"].map((name) => createIcon(name));
  const sizeWarning = createSizeWarning();
  const title = "Drag up or down to set the depth. Shift-click to select several";
  const swatch = createElement("span", { className: "lc-swatch", title }, createIcon("drag-vertical"), `${index + 1}`);
  const children = [swatch, checkbox, phraseField, sizeWarning, ...badges, depthField, strengthField];
  const element = createElement("li", {}, ...children);
  let renderedRegion;

  checkbox.onchange = () => {
    const region = store.regions[index];
    store.updateRegion(index, checkbox.checked ? getEnableChanges(region) : getDisableChanges(region));
  };
  element.addEventListener("focusin", () => store.selectRegions([index]));
  element.onpointerdown = ({ shiftKey, ctrlKey, metaKey, target }) => {
    if ((shiftKey || ctrlKey || metaKey) && !target.matches("input")) store.toggleSelection(index);
    else store.selectRegions([index]);
  };

  function renderRegion(region, rank) {
    const style = `--color: ${getRegionColor(index)}; order: ${rank}`;
    updateProperties(element, { ariaCurrent: store.selection.includes(index), style });
    updateProperties(sizeWarning, { hidden: !needsSizeWarning(region, store.inputs.canvasSize) });
    if (region === renderedRegion) return;
    renderedRegion = region;
    for (const field of [phraseField, depthField, strengthField]) field.renderValue();
    checkbox.checked = !isRegionDisabled(region);
    element.classList.toggle("lc-disabled", isRegionDisabled(region));
    [region.prompt, region.text].forEach((text, badgeIndex) => {
      Object.assign(badges[badgeIndex], { hidden: !text, title: text ?? "" });
    });
  }
  return { element, phraseField, renderRegion };
}

/** Scrolls only `list`. `scrollIntoView` would scroll the graph too. */
function scrollToRow(list, { offsetTop, offsetHeight }) {
  list.scrollTop = clamp(list.scrollTop, offsetTop + offsetHeight - list.clientHeight, offsetTop);
}

export function createRegionList(store) {
  const list = createElement("ol", { className: "lc-region-list" });
  const rows = [];
  const markOffscreenRows = (entries) =>
    entries.forEach(({ target, isIntersecting }) => target.classList.toggle("lc-offscreen", !isIntersecting));
  const observer = new IntersectionObserver(markOffscreenRows, { root: list });
  /** The rank of each selected region at the last update, by index. */
  let previousRanks = new Map();
  const headers = ["depth", "strength"].map((name) => createElement("span", { className: `lc-${name}` }, name));
  const headerRow = createElement("div", { className: "lc-column-headers", ariaHidden: true }, ...headers);
  const getOrderedRows = () => sortFrontToBack(store.regions).map((index) => rows[index]);
  addRowDragListeners(store, list, () => getOrderedRows().map(({ element }) => element));
  list.onkeydown = (event) => {
    const step = event.target.matches(".lc-phrase") && { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step || event.isComposing) return;
    event.preventDefault();
    const orderedRows = getOrderedRows();
    orderedRows[orderedRows.indexOf(rows[store.selectedIndex]) + step]?.phraseField.focus({ preventScroll: true });
  };
  store.addUpdateListener(() => {
    // A move changes no row until it ends.
    if (store.dragOffset) return;
    headerRow.toggleAttribute("hidden", !store.regions.length);
    const selectedRanks = new Map();
    sortFrontToBack(store.regions).forEach((index, rank) => {
      if (store.selection.includes(index)) selectedRanks.set(index, rank);
      if (!rows[index]) {
        rows[index] = createRow(store, index);
        observer.observe(rows[index].element);
      }
      rows[index].renderRegion(store.regions[index], rank);
    });
    syncChildren(list, store.regions.map((_, index) => rows[index].element));
    // Scrolls to the rows that were just selected or moved. The first takes precedence if they do not all fit.
    const changedIndices = [...selectedRanks.keys()].filter((key) => selectedRanks.get(key) !== previousRanks.get(key));
    if (changedIndices.length) for (const end of [-1, 0]) scrollToRow(list, rows[changedIndices.at(end)].element);
    previousRanks = selectedRanks;
  });
  return createElement("div", { className: "lc-region-table" }, headerRow, list);
}
