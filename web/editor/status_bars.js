// The row under the canvas, and the status bar of the `start_from` input.

import { createButton, createElement, createIcon, updateProperties } from "../shared/dom.js";
import { formatCount } from "../shared/values.js";
import { BOX_TOOL_HINT } from "./canvas_view.js";
import { createCoordinateFields } from "./coordinate_fields.js";
import { isSameLayout } from "./layout_json.js";
import { createCommandButton } from "./toolbar.js";

/** By the value of the node's `backdrop` property. */
const BACKDROP_LABELS = { input: "Input image", file: "Dropped image", result: "Last result", none: "No backdrop" };
const STALE_SIZE_HINT = "The linked width or height may have changed. Press Fetch, or run the workflow.";

function createSizeLabel(store) {
  const label = createElement("span", { className: "lc-canvas-size" });
  store.addUpdateListener(() => {
    const { canvasSize, isSizeStale = false } = store.inputs;
    updateProperties(label, {
      textContent: `${canvasSize.join(" × ")}${isSizeStale ? " ?" : ""}`,
      title: isSizeStale ? STALE_SIZE_HINT : "The canvas size in pixels",
    });
    label.classList.toggle("lc-stale", isSizeStale);
  });
  return label;
}

/** A transparent menu covers the icon. */
function createBackdropMenu(store, session) {
  const options = Object.entries(BACKDROP_LABELS).map(([value, label]) => new Option(label, value));
  const select = createElement("select", { ariaLabel: "Backdrop" }, ...options);
  select.onchange = () => session.setBackdropMode(select.value);
  let renderedInputs;
  store.addUpdateListener(() => {
    if (store.inputs === renderedInputs) return;
    renderedInputs = store.inputs;
    options.find(({ value }) => value === "file").hidden = !store.inputs.hasBackdropFile;
    select.value = store.inputs.backdropMode;
    select.title = `The image behind the regions: ${BACKDROP_LABELS[select.value]}`;
  });
  return createElement("span", { className: "lc-icon-button" }, createIcon("image-outline"), select);
}

function createBrushControl(store) {
  const slider = createElement("input", { type: "range", min: 0.01, max: 0.3, step: 0.01, ariaLabel: "Brush width" });
  slider.oninput = () => store.setState({ brushWidth: slider.valueAsNumber });
  const widthLabel = createElement("span");
  const element = createElement("div", { className: "lc-brush-control" }, "Brush", slider, widthLabel);
  store.addUpdateListener(() => {
    updateProperties(element, { hidden: !store.hasBrush });
    updateProperties(slider, { value: store.brushWidth });
    updateProperties(widthLabel, { textContent: `${Math.round(store.brushWidth * store.inputs.canvasSize[0])} px` });
  });
  return element;
}

function createToolHint(store) {
  const label = createElement("span", { className: "lc-tool-hint" }, BOX_TOOL_HINT);
  store.addUpdateListener(() => {
    updateProperties(label, { hidden: store.tool !== "move" || store.selection.length > 0 });
  });
  return label;
}

export function createStatusBar({ store, commands, canvasView }, session) {
  const sizeButton = createCommandButton(store, commands.takeSize, { reservesSpace: false });
  store.addUpdateListener(() => {
    sizeButton.title = `Take its size\nSet width and height to ${store.inputs.suggestedSize?.join(" × ")}`;
  });
  return createElement(
    "div",
    { className: "lc-toolbar lc-status-bar" },
    createBackdropMenu(store, session),
    createSizeLabel(store),
    sizeButton,
    canvasView.pointerLabel,
    createToolHint(store),
    createCoordinateFields(store),
    createBrushControl(store),
    createCommandButton(store, commands.appendStrokes),
  );
}

function hasLocalChanges({ committedLayout, base = { regions: [], caption: "" } }) {
  return !isSameLayout(committedLayout, base);
}

function formatSourceStatus(store, { state, regionCount }) {
  const changesText = hasLocalChanges(store) ? " Your changes are applied to it." : "";
  return {
    unknown: "start_from is not loaded yet. Press Fetch, or run the workflow.",
    stale: "start_from may have changed. Press Fetch to reload it.",
    changed: `start_from has changed.${changesText}`,
    current: `start_from has ${formatCount(regionCount, "region")}.${changesText}`,
  }[state];
}

/** The bar is hidden unless `start_from` is linked. */
export function createSourceStatusBar(store, session) {
  const statusLabel = createElement("span", { role: "status" });
  const discardButton = createButton("Discard changes", "Restore the layout of start_from", () =>
    session.discardChanges(),
  );
  const element = createElement("div", { className: "lc-toolbar lc-source-status" }, statusLabel, discardButton);
  store.addUpdateListener(() => {
    const { sourceStatus } = store.inputs;
    updateProperties(element, { hidden: !sourceStatus });
    if (!sourceStatus || store.dragOffset || store.regions !== store.committedRegions) return;
    element.dataset.state = sourceStatus.state;
    statusLabel.textContent = statusLabel.title = formatSourceStatus(store, sourceStatus);
    discardButton.hidden = !hasLocalChanges(store);
  });
  return element;
}
