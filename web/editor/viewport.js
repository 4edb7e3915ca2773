// Zoom and pan of the canvas in the enlarged view.

import { clamp } from "../shared/values.js";

const MAX_ZOOM = 16;
const ZOOM_PER_WHEEL_PIXEL = 0.002;

export class Viewport {
  #canvas;
  #zoom = 1;
  /** The point at the center of the viewport, in fractions of the canvas. */
  #center = [0.5, 0.5];

  constructor(store, element, canvas) {
    this.#canvas = canvas;
    const handleWheel = (event) => {
      if (!store.isEnlarged) return;
      event.preventDefault();
      const { left, top, width, height } = canvas.getBoundingClientRect();
      const anchor = [(event.clientX - left) / width, (event.clientY - top) / height];
      this.multiplyZoom(Math.exp(-event.deltaY * ZOOM_PER_WHEEL_PIXEL), anchor);
    };
    element.addEventListener("wheel", handleWheel, { passive: false });
  }

  /** The canvas point `anchor` keeps its position on the screen. */
  multiplyZoom(factor, anchor = this.#center) {
    const zoom = clamp(this.#zoom * factor, 1, MAX_ZOOM);
    if (zoom === 1) return this.resetZoom();
    const center = anchor.map((value, axis) => value + ((this.#center[axis] - value) * this.#zoom) / zoom);
    this.#setTransform(zoom, center);
  }

  resetZoom() {
    this.#setTransform(1, [0.5, 0.5]);
  }

  /** Returns a drag handler that keeps the canvas point `start` under the pointer. */
  createPanHandler(start) {
    return (point) =>
      this.#setTransform(this.#zoom, this.#center.map((value, axis) => value + start[axis] - point[axis]));
  }

  #setTransform(zoom, center) {
    this.#zoom = zoom;
    this.#center = center.map((value) => clamp(value));
    this.#canvas.style.setProperty("--zoom", zoom);
    this.#canvas.style.translate = this.#center.map((value) => `${-100 * value}%`).join(" ");
  }
}
