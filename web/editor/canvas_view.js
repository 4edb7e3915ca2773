import { createElement, syncChildren, updateProperties } from "../shared/dom.js";
import { isJsonEqual } from "../shared/values.js";
import { listEraserTargets } from "./drag_handlers.js";
import { createPhraseField } from "./form_fields.js";
import { getBoundingBox } from "./geometry.js";
import { MAX_REGIONS } from "./limits.js";
import { getRegionColor } from "./palette.js";
import { createRegionElement, formatPercent, positionElement } from "./region_element.js";
import { Viewport } from "./viewport.js";
import { sortFrontToBack } from "./z_order.js";

const HANDLES = ["nw", "n", "ne", "e", "se", "s", "sw", "w"];
/** With more regions, a label shows only its number unless it is selected or hovered. */
const MAX_FULL_LABELS = 16;
/** Labels are stacked if their regions' corners round to the same point on a grid with this many cells per side. */
const LABEL_GRID_SIDE = 50;
const EMPTY_HINT = "Drag to draw a region, then type the object's name. Or drop an image or a layout file here.";
export const BOX_TOOL_HINT = "To draw, choose Box (B)";

const createLayer = (className) => createElement("div", { className });

/** Renders the backdrop, the regions, the selection and the pointer's feedback. */
export class CanvasView {
  #store;
  #canvasSize;
  /** Regions are immutable, so a drag recreates only the elements of the regions that it changes. */
  #elementsByRegion;
  #backdrop = createElement("img", { className: "lc-backdrop", alt: "", hidden: true, draggable: false });
  #regionLayer = createLayer("lc-regions");
  #hint = createElement("p", { className: "lc-hint" });
  #selection = createLayer("lc-selection");
  #marquee = createLayer("lc-marquee");
  #guides = [createLayer("lc-guide lc-guide-x"), createLayer("lc-guide lc-guide-y")];
  #brushOutline = createLayer("lc-brush-outline");
  #hoveredElement;
  #draggedElements = [];
  /** The values from which the regions were last rendered. */
  #renderKey = [];
  /** Contains `canvas` and a margin, in which a drag can start too. */
  element = createLayer("lc-viewport");
  canvas = createLayer("lc-canvas");
  viewport;
  /** The pointer's position in pixels. */
  pointerLabel = createElement("span", { className: "lc-pointer-position" });
  /** The phrase field that covers the selected region's label during a rename. */
  renameField;

  constructor(store) {
    this.#store = store;
    this.viewport = new Viewport(store, this.element, this.canvas);
    const overlays = [this.#selection, this.#marquee, ...this.#guides, this.#brushOutline];
    this.canvas.append(this.#backdrop, this.#hint, this.#regionLayer, ...overlays);
    this.element.append(this.canvas);
    for (const handle of HANDLES) {
      const handleElement = createElement("span", { className: "lc-handle" });
      handleElement.dataset.handle = handle;
      this.#selection.append(handleElement);
    }
    this.renameField = createPhraseField(store, () => store.selectedIndex, {
      className: "lc-rename-field",
      ariaLabel: "Rename region",
      hidden: true,
    });
    // The field stays the active element when only the window loses focus.
    this.renameField.onblur = () => (this.renameField.hidden = document.activeElement !== this.renameField);
    this.#selection.append(this.renameField);
    this.#backdrop.onload = this.#backdrop.onerror = ({ type }) => (this.#backdrop.hidden = type === "error");
    store.addUpdateListener(() => {
      this.#renderInputs();
      this.#renderRegions();
      this.#renderDragOffset();
      this.#renderOverlays();
    });
  }

  /** Returns the index of the region whose label contains `target`, or -1. */
  findLabelIndex(target) {
    return [...this.#regionLayer.children].indexOf(target.closest(".lc-label")?.closest(".lc-region"));
  }

  /** Shows that a drag does `action` to the region at `index`. Both arguments are undefined without a pointer. */
  renderPointer({ action, handle, index } = {}, point = undefined) {
    const { brushWidth, inputs } = this.#store;
    const cursor = handle ?? action ?? "";
    if (this.element.dataset.action !== cursor) this.element.dataset.action = cursor;
    const hoveredElement = this.#regionLayer.children[index];
    if (hoveredElement !== this.#hoveredElement) {
      this.#hoveredElement?.classList.remove("lc-hovered");
      hoveredElement?.classList.add("lc-hovered");
      this.#hoveredElement = hoveredElement;
    }
    const isOnCanvas = point?.every((value) => value >= 0 && value <= 1);
    const pixels = isOnCanvas ? point.map((value, axis) => Math.round(value * inputs.canvasSize[axis])) : [];
    updateProperties(this.pointerLabel, { textContent: pixels.join(", ") });
    updateProperties(this.#brushOutline, { hidden: !isOnCanvas || (action !== "scribble" && action !== "eraser") });
    if (this.#brushOutline.hidden) return;
    const [left, top, width] = [...point, brushWidth].map(formatPercent);
    Object.assign(this.#brushOutline.style, { left, top, width });
  }

  #renderInputs() {
    const { inputs: { canvasSize, backdropUrl }, aspectRatio } = this.#store;
    if (!backdropUrl) {
      this.#backdrop.toggleAttribute("hidden", true);
      this.#backdrop.removeAttribute("src");
    } else if (backdropUrl !== this.#backdrop.getAttribute("src")) {
      this.#backdrop.src = backdropUrl;
    }
    if (isJsonEqual(canvasSize, this.#canvasSize)) return;
    this.#canvasSize = canvasSize;
    this.#elementsByRegion = new WeakMap();
    this.element.style.setProperty("--aspect-ratio", aspectRatio);
  }

  #getRegionElement(region) {
    if (!this.#elementsByRegion.has(region)) {
      this.#elementsByRegion.set(region, createRegionElement(region, this.#canvasSize));
    }
    return this.#elementsByRegion.get(region);
  }

  #renderRegions() {
    const { regions, selection, tool, error } = this.#store;
    const renderKey = [regions, selection, tool, error, this.#canvasSize];
    if (renderKey.every((value, index) => value === this.#renderKey[index])) return;
    this.#renderKey = renderKey;
    const elements = regions.map((region) => this.#getRegionElement(region));
    const eraserTargets = tool === "eraser" && listEraserTargets(this.#store);
    const labelCounts = new Map();
    sortFrontToBack(regions).forEach((index, rank) => {
      const corner = getBoundingBox(regions[index]).slice(0, 2);
      const labelKey = String(corner.map((value) => Math.round(value * LABEL_GRID_SIDE)));
      const labelRow = labelCounts.get(labelKey) ?? 0;
      labelCounts.set(labelKey, labelRow + 1);
      const style = `--color: ${getRegionColor(index)}; --z-order: ${MAX_REGIONS - rank}; --label-row: ${labelRow}`;
      updateProperties(elements[index].content, { style });
      updateProperties(elements[index].label.dataset, { number: index + 1 });
      elements[index].classList.toggle("lc-selected", selection.includes(index));
      elements[index].classList.toggle("lc-inactive", eraserTargets && !eraserTargets.includes(index));
    });
    syncChildren(this.#regionLayer, elements);
    this.#regionLayer.classList.toggle("lc-compact-labels", regions.length > MAX_FULL_LABELS);
    this.#regionLayer.classList.toggle("lc-single-selection", selection.length === 1);
    const hint = tool === "box" || tool === "scribble" ? EMPTY_HINT : BOX_TOOL_HINT;
    updateProperties(this.#hint, { hidden: regions.length > 0, textContent: error?.message ?? hint });
    this.#hint.dataset.code = error?.code ?? "";
  }

  #renderDragOffset() {
    const { selection, dragOffset } = this.#store;
    for (const element of this.#draggedElements) element.style.translate = "";
    this.#draggedElements = dragOffset ? selection.map((index) => this.#regionLayer.children[index]) : [];
    for (const element of this.#draggedElements) element.style.translate = dragOffset.map(formatPercent).join(" ");
  }

  #renderOverlays() {
    const { selectionBox, selectedIndex, marquee, guides, tool } = this.#store;
    this.renameField.renderValue();
    for (const [element, box] of [[this.#selection, selectionBox], [this.#marquee, marquee]]) {
      element.toggleAttribute("hidden", !box);
      if (box) positionElement(element, box);
    }
    updateProperties(this.#marquee, { textContent: selectionBox ? "" : BOX_TOOL_HINT });
    this.#selection.classList.toggle("lc-resizable", tool === "move" && !marquee);
    this.#selection.style.setProperty("--color", getRegionColor(Math.max(selectedIndex, 0)));
    this.#guides.forEach((element, axis) => {
      element.toggleAttribute("hidden", guides[axis] === undefined);
      if (!element.hidden) element.style[axis ? "top" : "left"] = formatPercent(guides[axis]);
    });
  }
}
