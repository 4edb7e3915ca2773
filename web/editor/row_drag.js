// Dragging a row of the region list by its number, which sets the depths.

import { clamp } from "../shared/values.js";
import { DRAG_THRESHOLD_PIXELS } from "./pointer_input.js";
import { reorderRegions } from "./z_order.js";

/** Pixels per frame, for each row height by which the pointer is beyond the list. */
const SCROLL_SPEED = 4;

/** `getRowElements()` returns the rows from top to bottom. */
export function addRowDragListeners(store, list, getRowElements) {
  list.addEventListener("pointerdown", (downEvent) => {
    const swatch = downEvent.target.closest(".lc-swatch");
    if (!swatch || downEvent.button !== 0) return;
    const initialRegions = store.regions;
    const rows = getRowElements();
    const sourceRank = rows.indexOf(swatch.parentElement);
    const controller = new AbortController();
    let targetRank = sourceRank;
    let pointerY;
    let isDrag = false;

    function clearDropMarker() {
      delete rows[targetRank].dataset.dropSide;
    }
    function updateTarget() {
      const { top, bottom } = list.getBoundingClientRect();
      const firstRow = rows[0].getBoundingClientRect();
      const visibleY = clamp(pointerY, top, bottom - 1);
      clearDropMarker();
      targetRank = clamp(Math.floor((visibleY - firstRow.top) / firstRow.height), 0, rows.length - 1);
      if (targetRank !== sourceRank) rows[targetRank].dataset.dropSide = targetRank < sourceRank ? "above" : "below";
      list.scrollTop += (SCROLL_SPEED * (pointerY - visibleY)) / firstRow.height;
    }
    function stopDrag() {
      controller.abort();
      clearDropMarker();
    }
    function renderFrame() {
      if (controller.signal.aborted) return;
      if (store.regions !== initialRegions || !list.isConnected) return stopDrag();
      updateTarget();
      requestAnimationFrame(renderFrame);
    }
    function trackPointer({ clientY }) {
      pointerY = clientY;
      if (isDrag || Math.abs(clientY - downEvent.clientY) <= DRAG_THRESHOLD_PIXELS) return;
      isDrag = true;
      renderFrame();
    }
    function commitDrag() {
      const isValid = isDrag && store.regions === initialRegions;
      if (isValid) updateTarget();
      stopDrag();
      if (!isValid || targetRank === sourceRank) return;
      store.commitChanges({ regions: reorderRegions(initialRegions, sourceRank, targetRank) });
    }

    const options = { signal: controller.signal, capture: true };
    swatch.setPointerCapture(downEvent.pointerId);
    swatch.addEventListener("pointermove", trackPointer, options);
    swatch.addEventListener("pointerup", commitDrag, options);
    swatch.addEventListener("lostpointercapture", stopDrag, options);
    window.addEventListener("keydown", ({ key }) => key === "Escape" && stopDrag(), options);
  });
}
