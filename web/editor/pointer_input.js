// Mouse, pen and touch input on the canvas. Points are `[x, y]` in fractions of the canvas.

import { DRAG_HANDLER_FACTORIES, isAppendingStroke } from "./drag_handlers.js";
import { MIN_REGION_SIDE } from "./geometry.js";
import { findRegionsAt, selectDragTarget } from "./hit_testing.js";

export const DRAG_THRESHOLD_PIXELS = 4;
const HIT_TOLERANCE_PIXELS = 2;
const SNAP_TOLERANCE_PIXELS = 5;
export const MIDDLE_BUTTON = 1;

function isBoxDegenerate({ box }) {
  return Math.min(box[2] - box[0], box[3] - box[1]) < MIN_REGION_SIDE / 2;
}

export class PointerInput {
  #canvasView;
  #store;
  #startRename;
  /** `{ downEvent, press, initialRegions, initialSelection, handleDrag }`. A click has no `handleDrag`. */
  #gesture;
  /** The last event of a pointer that is over the canvas. */
  #hoverEvent;
  #isPanKeyDown = false;

  constructor(canvasView, store, startRename) {
    this.#canvasView = canvasView;
    this.#store = store;
    this.#startRename = startRename;
    const { element } = canvasView;
    const addGestureListener = (type, listener) =>
      element.addEventListener(type, (event) => {
        if (event.pointerId === this.#gesture?.downEvent.pointerId) listener(event);
      });
    element.addEventListener("pointerdown", (event) => this.#startGesture(event));
    element.addEventListener("pointermove", (event) => this.#renderHover(event));
    element.addEventListener("pointerleave", () => this.#renderHover(undefined));
    addGestureListener("pointermove", (event) => this.#updateGesture(event));
    addGestureListener("pointerup", () => this.#finishGesture());
    for (const type of ["pointercancel", "lostpointercapture"]) {
      addGestureListener(type, ({ target }) => {
        if (target === element) this.cancelGesture();
      });
    }
    store.addUpdateListener(() => {
      if (!this.#gesture) {
        this.#renderHover(this.#hoverEvent);
      } else if (this.#gesture.initialRegions !== store.committedRegions) {
        // A drag cannot continue after an external change has replaced the regions.
        this.#gesture = undefined;
        store.discardPreview();
      }
    });
  }

  get isActive() {
    return Boolean(this.#gesture);
  }

  setPanKey(isDown) {
    this.#isPanKeyDown = isDown;
    this.#renderHover(this.#hoverEvent);
  }

  cancelGesture() {
    const gesture = this.#gesture;
    this.#gesture = undefined;
    if (gesture) this.#store.discardPreview(gesture.initialSelection);
  }

  /** Measures the canvas for each event, so that the result is correct at any zoom. Ctrl suspends snapping. */
  #measurePointer({ clientX, clientY, ctrlKey, metaKey }) {
    const { left, top, width, height } = this.#canvasView.canvas.getBoundingClientRect();
    const snapPixels = this.#store.isSnapping && !ctrlKey && !metaKey ? SNAP_TOLERANCE_PIXELS : 0;
    return {
      point: [(clientX - left) / width, (clientY - top) / height],
      tolerances: [snapPixels / width, snapPixels / height],
      hitTolerance: HIT_TOLERANCE_PIXELS / width,
    };
  }

  /** Returns what a drag from the position of `event` does. The cursor and the drag both use the result. */
  #resolvePress(event) {
    const store = this.#store;
    const { regions, tool, selection, aspectRatio } = store;
    const { point: start, tolerances, hitTolerance } = this.#measurePointer(event);
    const findHits = () => findRegionsAt(regions, start, aspectRatio, hitTolerance);
    const press = { start, tolerances, findHits, shiftKey: event.shiftKey };
    if (tool === "pan" || this.#isPanKeyDown || event.button === MIDDLE_BUTTON) return { ...press, action: "pan" };
    const { handle } = event.target.dataset;
    if (handle) return { ...press, action: "resize", handle };
    const labelIndex = this.#canvasView.findLabelIndex(event.target);
    if (labelIndex >= 0) return { ...press, action: "move", index: labelIndex, isOnLabel: true };
    if (tool === "move") {
      const index = selectDragTarget(regions, findHits(), selection);
      return { ...press, action: index === undefined ? "marquee" : "move", index };
    }
    const addsRegion = tool === "box" || (tool === "scribble" && !isAppendingStroke(store, event.shiftKey));
    return { ...press, action: addsRegion && store.isFull ? "none" : tool };
  }

  #renderHover(event) {
    this.#hoverEvent = event;
    if (this.#gesture) return;
    const press = event && this.#resolvePress(event);
    this.#canvasView.renderPointer(press, press?.start);
  }

  #startGesture(event) {
    const isAccepted = event.button === 0 || (event.button === MIDDLE_BUTTON && this.#store.isEnlarged);
    if (!isAccepted || this.#gesture || event.target === this.#canvasView.renameField) return;
    event.preventDefault();
    const { committedRegions: initialRegions, selection: initialSelection } = this.#store;
    const press = this.#resolvePress(event);
    this.#gesture = { downEvent: event, press, initialRegions, initialSelection };
    this.#canvasView.element.setPointerCapture(event.pointerId);
    // A click erases too.
    if (press.action === "eraser" || press.action === "pan") this.#applyDrag(event);
  }

  #updateGesture(event) {
    const { downEvent, handleDrag } = this.#gesture;
    const distance = Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY);
    if (handleDrag || distance > DRAG_THRESHOLD_PIXELS) this.#applyDrag(event);
  }

  #applyDrag(event) {
    const gesture = this.#gesture;
    const { press } = gesture;
    if (press.action === "none") return;
    const { point, tolerances } = this.#measurePointer(event);
    gesture.handleDrag ??=
      press.action === "pan"
        ? this.#canvasView.viewport.createPanHandler(press.start)
        : DRAG_HANDLER_FACTORIES[press.action](this.#store, press);
    gesture.handleDrag(point, tolerances);
    this.#canvasView.renderPointer(press, point);
  }

  #finishGesture() {
    const gesture = this.#gesture;
    this.#gesture = undefined;
    if (gesture.handleDrag) this.#finishDrag(gesture);
    else this.#handleClick(gesture.press);
  }

  #handleClick({ index, isOnLabel, shiftKey, findHits }) {
    const store = this.#store;
    const hitIndices = isOnLabel ? [index] : findHits();
    if (shiftKey) {
      if (hitIndices.length) store.toggleSelection(hitIndices[0]);
      return;
    }
    // Repeated clicks at one point cycle through the regions there.
    const nextIndex = hitIndices[(hitIndices.indexOf(store.selectedIndex) + 1) % hitIndices.length];
    store.selectRegions(hitIndices.length ? [nextIndex] : []);
    if (isOnLabel) this.#startRename();
  }

  #finishDrag({ press: { action }, initialRegions, initialSelection }) {
    const store = this.#store;
    if (store.dragOffset) return store.translateSelection(store.dragOffset);
    if (store.regions === initialRegions) return store.discardPreview();
    if (action === "box" && isBoxDegenerate(store.selectedRegion)) return store.discardPreview(initialSelection);
    store.commitChanges();
    if ((action === "box" || action === "scribble") && !store.selectedRegion?.phrase) this.#startRename();
  }
}
