// The DOM of one region on the canvas.

import { createElement, createIcon, createSvgElement } from "../shared/dom.js";
import { MIN_BOX_SIDE, getBoundingBox, isRegionTooSmall } from "./geometry.js";
import { UNNAMED_PHRASE, isRegionDisabled } from "./layout_json.js";
import { forEachRun } from "./rle.js";
import { getScribbleFill } from "./scribble_fill.js";

const SIZE_WARNING =
  `Too small for most models, so the object may be missing. Enlarge it to ${MIN_BOX_SIDE} × ${MIN_BOX_SIDE} px ` +
  "or an equal area, or use a larger canvas.";

export const formatPercent = (fraction) => `${100 * fraction}%`;

export function needsSizeWarning(region, canvasSize) {
  return !isRegionDisabled(region) && isRegionTooSmall(region, canvasSize);
}

export function createSizeWarning() {
  return createIcon("alert", { title: SIZE_WARNING, role: "img", ariaLabel: "Too small" });
}

export function positionElement(element, [x0, y0, x1, y1]) {
  Object.assign(element.style, {
    left: formatPercent(x0),
    top: formatPercent(y0),
    width: formatPercent(x1 - x0),
    height: formatPercent(y1 - y0),
  });
  // These classes keep the label inside the canvas.
  element.classList.toggle("lc-near-top", y0 < 0.07);
  element.classList.toggle("lc-near-right", x0 > 0.7);
}

function createStrokesSvg(strokes, aspectRatio) {
  const polylines = strokes.map(({ points, width }) =>
    createSvgElement("polyline", {
      // The first point is repeated, so that a stroke of one point renders as a dot.
      points: [points[0], ...points].map(([x, y]) => `${x},${y / aspectRatio}`).join(" "),
      "stroke-width": width,
    }),
  );
  return createSvgElement("svg", { viewBox: `0 0 1 ${1 / aspectRatio}` }, ...polylines);
}

function createMaskSvg(mask) {
  const [height, width] = mask.size;
  const subpaths = [];
  forEachRun(mask, (x, top, bottom) => subpaths.push(`M${x} ${top}h1V${bottom}h-1z`));
  const attributes = { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" };
  return createSvgElement("svg", attributes, createSvgElement("path", { d: subpaths.join("") }));
}

function createShapeSvg({ strokes, mask }, aspectRatio) {
  const layers = strokes
    ? [createMaskSvg(getScribbleFill(strokes, aspectRatio)), createStrokesSvg(strokes, aspectRatio)]
    : [createMaskSvg(mask)];
  return createSvgElement("svg", { class: "lc-shape" }, ...layers);
}

/**
 * Returns an element with the properties `label` and `content`, on which the caller sets `data-number` and the CSS
 * variables. On the element itself, the variables would make each translation restyle its descendants.
 */
export function createRegionElement(region, canvasSize) {
  const phrase = createElement("span", {}, region.phrase || UNNAMED_PHRASE);
  const label = createElement("span", { className: "lc-label" }, phrase);
  label.classList.toggle("lc-unnamed", !region.phrase);
  if (needsSizeWarning(region, canvasSize)) label.prepend(createSizeWarning());
  const bounds = createElement("div", { className: region.box ? "lc-bounds lc-box" : "lc-bounds" }, label);
  if (region.text) bounds.dataset.lettering = region.text;
  positionElement(bounds, getBoundingBox(region));
  const content = createElement("div", {}, bounds);
  const element = createElement("div", { className: "lc-region", label, content }, content);
  element.classList.toggle("lc-disabled", isRegionDisabled(region));
  if (!region.box) content.prepend(createShapeSvg(region, canvasSize[0] / canvasSize[1]));
  return element;
}
