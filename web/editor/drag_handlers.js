// What each kind of drag does to the store. Points are `[x, y]` in fractions of the canvas.
//
// A factory receives the store and the `{ start, index, handle, shiftKey, tolerances }` of the press. It returns a
// function that previews the drag for each `(point, tolerances)`, where `tolerances` are those of `snapOffset`.

import { clamp } from "../shared/values.js";
import { eraseSegment, isErasable } from "./erasing.js";
import { clampOffset, createBox, fitRegions, resizeBox, roundPoint } from "./geometry.js";
import { findRegionsInside } from "./hit_testing.js";
import { assignRegionId } from "./layout_json.js";
import { listSnapLines, listSnapTargets, snapOffset } from "./snapping.js";

const MIN_STROKE_POINT_DISTANCE = 0.004;

const clampPoint = (point) => roundPoint(point.map((value) => clamp(value)));
const subtractPoints = ([x, y], [startX, startY]) => [x - startX, y - startY];

function listUnselectedTargets({ regions, selection }) {
  return listSnapTargets(regions.filter((_, index) => !selection.includes(index)));
}

function createBoxHandler(store, press) {
  const index = store.regions.length;
  const region = assignRegionId({ phrase: "" });
  const targets = listSnapTargets(store.regions);
  const snapPoint = (point, tolerances) => snapOffset([[0], [0]], clampPoint(point), targets, tolerances);
  const start = snapPoint(press.start, press.tolerances).offset;
  return (point, tolerances) => {
    // A side that snapped to the opposite one would leave no area.
    const { offset, guides } = snapPoint(point, tolerances);
    const end = offset.map((value, axis) => (value === start[axis] ? clamp(point[axis]) : value));
    store.previewRegion(index, { ...region, box: createBox(start, end) }, guides);
  };
}

export function isAppendingStroke({ selectedRegion, isAppendingStrokes }, shiftKey) {
  return Boolean(selectedRegion?.strokes) && (shiftKey || isAppendingStrokes || !selectedRegion.phrase);
}

function createStrokeHandler(store, { start, shiftKey }) {
  const index = isAppendingStroke(store, shiftKey) ? store.selectedIndex : store.regions.length;
  const region = store.regions[index] ?? assignRegionId({ phrase: "", strokes: [] });
  const points = [clampPoint(start)];
  return (point) => {
    if (Math.hypot(...subtractPoints(clampPoint(point), points.at(-1))) < MIN_STROKE_POINT_DISTANCE) return;
    points.push(clampPoint(point));
    const stroke = { points: [...points], width: store.brushWidth };
    store.previewRegion(index, { ...region, strokes: [...region.strokes, stroke] });
  };
}

/** Returns the indices of the selected scribbles and masks, or else of all. */
export function listEraserTargets({ regions, selection }) {
  const filterErasable = (indices) => indices.filter((index) => isErasable(regions[index]));
  return filterErasable(filterErasable(selection).length ? selection : [...regions.keys()]);
}

function createEraseHandler(store, { start }) {
  const targetIndices = listEraserTargets(store);
  const initialSelection = store.selection;
  /** By the initial index. A region that is entirely erased becomes undefined. */
  const remainders = [...store.regions];
  let previousPoint = start;
  return (point) => {
    for (const index of targetIndices) {
      const segment = [previousPoint, point];
      remainders[index] &&= eraseSegment(remainders[index], segment, store.brushWidth / 2, store.aspectRatio);
    }
    previousPoint = point;
    const regions = remainders.filter(Boolean);
    const selection = initialSelection.map((index) => regions.indexOf(remainders[index])).filter((index) => index >= 0);
    store.setState({ regions, selection });
  };
}

function createMoveHandler(store, { start, index, shiftKey }) {
  if (!store.selection.includes(index)) store.selectRegions(shiftKey ? [...store.selection, index] : [index]);
  const box = store.selectionBox;
  const targets = listUnselectedTargets(store);
  return (point, tolerances) => {
    const unsnappedOffset = clampOffset(box, subtractPoints(point, start));
    const { offset, guides } = snapOffset(listSnapLines(box), unsnappedOffset, targets, tolerances);
    store.setState({ dragOffset: clampOffset(box, offset), guides });
  };
}

function createResizeHandler(store, { start, handle }) {
  const { selectedRegions, selectionBox: box } = store;
  const targets = listUnselectedTargets(store);
  const listMovingSides = (sides) => sides.filter((side) => handle.includes("wnes"[side])).map((side) => box[side]);
  const lines = [listMovingSides([0, 2]), listMovingSides([1, 3])];
  return (point, tolerances) => {
    const { offset, guides } = snapOffset(lines, subtractPoints(point, start), targets, tolerances);
    const regions = store.replaceSelected(fitRegions(selectedRegions, resizeBox(box, handle, offset)));
    store.setState({ regions, guides });
  };
}

function createMarqueeHandler(store, { start, shiftKey }) {
  const keptIndices = shiftKey ? store.selection : [];
  return (point) => {
    const marquee = createBox(clampPoint(start), clampPoint(point));
    const selection = [...new Set([...keptIndices, ...findRegionsInside(store.regions, marquee)])];
    store.setState({ marquee, selection: selection.sort((first, second) => first - second) });
  };
}

/** By action. */
export const DRAG_HANDLER_FACTORIES = {
  box: createBoxHandler,
  scribble: createStrokeHandler,
  eraser: createEraseHandler,
  move: createMoveHandler,
  resize: createResizeHandler,
  marquee: createMarqueeHandler,
};
