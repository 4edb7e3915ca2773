// Pure functions of regions in layout JSON form. Coordinates are fractions of the canvas, and a box is
// `[x0, y0, x1, y1]`.

import { clamp } from "../shared/values.js";
import { forEachRun, transformMask } from "./rle.js";

/** As a fraction of the canvas width. */
export const DEFAULT_BRUSH_WIDTH = 0.06;
export const MIN_REGION_SIDE = 0.01;

const COORDINATE_SCALE = 1e4;
const COPY_OFFSET = 0.04;
const DIAGONALS = [[1, 1], [-1, -1], [-1, 1], [1, -1]];
/** The token side of SDXL and of most transformers, in pixels. The editor does not know the model. */
const TOKEN_SIDE = 16;
/** The side of the square with the minimum area, in pixels, by the rule of patches/diagnostics.py. */
export const MIN_BOX_SIDE = 2 * TOKEN_SIDE;

/** By `strokes` or `mask`, which are immutable. */
const boundingBoxCache = new WeakMap();

const roundCoordinate = (value) => Math.round(value * COORDINATE_SCALE) / COORDINATE_SCALE;

export const roundPoint = (point) => point.map(roundCoordinate);

/** Returns the box with these two opposite corners. */
export function createBox([ax, ay], [bx, by]) {
  return [Math.min(ax, bx), Math.min(ay, by), Math.max(ax, bx), Math.max(ay, by)].map(roundCoordinate);
}

/** Returns `region` with `transform([x, y])`, a translation and a scaling, applied to its shape. */
export function transformRegion(region, transform) {
  const { box, mask } = region;
  if (box) return { ...region, box: createBox(transform(box.slice(0, 2)), transform(box.slice(2))) };
  if (mask) return { ...region, mask: transformMask(mask, transform) };
  const transformStroke = (stroke) => ({ ...stroke, points: stroke.points.map(transform).map(roundPoint) });
  return { ...region, strokes: region.strokes.map(transformStroke) };
}

/** Returns the bounding box of the shape, without a scribble's brush width. It is infinite for an empty shape. */
export function getBoundingBox(region) {
  if (region.box) return createBox(region.box.slice(0, 2), region.box.slice(2));
  const shape = region.strokes ?? region.mask ?? region;
  if (!boundingBoxCache.has(shape)) boundingBoxCache.set(shape, computeBoundingBox(region));
  return boundingBoxCache.get(shape);
}

function computeBoundingBox(region) {
  let [x0, y0, x1, y1] = [Infinity, Infinity, -Infinity, -Infinity];
  function includePoint(x, y) {
    [x0, y0, x1, y1] = [Math.min(x0, x), Math.min(y0, y), Math.max(x1, x), Math.max(y1, y)];
  }
  for (const stroke of region.strokes ?? []) for (const [x, y] of stroke.points) includePoint(x, y);
  if (region.mask) {
    const [height, width] = region.mask.size;
    forEachRun(region.mask, (x, top, bottom) => {
      includePoint(x / width, top / height);
      includePoint((x + 1) / width, bottom / height);
    });
  }
  return [x0, y0, x1, y1];
}

/** Returns the bounding box, padded for a scribble by half the width of its first stroke. */
export function getPaddedBoundingBox(region) {
  const padding = (region.strokes?.[0].width ?? 0) / 2;
  const [x0, y0, x1, y1] = getBoundingBox(region);
  return [x0 - padding, y0 - padding, x1 + padding, y1 + padding];
}

/** Returns the bounding box of all `regions`. */
export function getUnionBox(regions) {
  const boxes = regions.map(getBoundingBox);
  return [0, 1, 2, 3].map((side) => (side < 2 ? Math.min : Math.max)(...boxes.map((box) => box[side])));
}

export const getBoxArea = ([x0, y0, x1, y1]) => (x1 - x0) * (y1 - y0);

export const offsetBox = (box, offset) => box.map((value, side) => value + offset[side % 2]);

export function doBoxesOverlap([x0, y0, x1, y1], [left, top, right, bottom]) {
  return left < x1 && x0 < right && top < y1 && y0 < bottom;
}

export function containsBox([x0, y0, x1, y1], [left, top, right, bottom]) {
  return x0 <= left && y0 <= top && right <= x1 && bottom <= y1;
}

/** Returns a function that gives the distance of a point from a segment, as a fraction of the canvas width. */
export function createSegmentDistance([ax, ay], [bx, by], aspectRatio) {
  const [segmentX, segmentY] = [bx - ax, (by - ay) / aspectRatio];
  const squaredLength = segmentX ** 2 + segmentY ** 2;
  return (x, y) => {
    const dx = x - ax;
    const dy = (y - ay) / aspectRatio;
    const fraction = squaredLength && clamp((dx * segmentX + dy * segmentY) / squaredLength);
    return Math.sqrt((dx - fraction * segmentX) ** 2 + (dy - fraction * segmentY) ** 2);
  };
}

/** Returns the `[start, end]` segments of a polyline. The first has zero length, so that a single point has one. */
export const listSegments = (points) => points.map((point, index) => [points[index - 1] ?? point, point]);

/** Returns the part of the offset that keeps `box` on the canvas. */
export function clampOffset([x0, y0, x1, y1], [dx, dy]) {
  return [clamp(dx, -x0, 1 - x1), clamp(dy, -y0, 1 - y1)];
}

/** Moves `regions` together, at most to the edge of the canvas. Returns `regions` itself if they cannot move. */
export function translateRegions(regions, offset) {
  const [dx, dy] = clampOffset(getUnionBox(regions), offset);
  return dx || dy ? regions.map((region) => transformRegion(region, ([x, y]) => [x + dx, y + dy])) : regions;
}

/** `handle` names the sides of the box that move by `dx` and `dy`, as compass directions such as "n" or "se". */
export function resizeBox([x0, y0, x1, y1], handle, [dx, dy]) {
  return [
    handle.includes("w") ? clamp(Math.min(x0 + dx, x1 - MIN_REGION_SIDE)) : x0,
    handle.includes("n") ? clamp(Math.min(y0 + dy, y1 - MIN_REGION_SIDE)) : y0,
    handle.includes("e") ? clamp(Math.max(x1 + dx, x0 + MIN_REGION_SIDE)) : x1,
    handle.includes("s") ? clamp(Math.max(y1 + dy, y0 + MIN_REGION_SIDE)) : y1,
  ];
}

/** Rounding can reduce a side to 0, and the server rejects a box without area. */
function ensureBoxArea([x0, y0, x1, y1]) {
  const step = 1 / COORDINATE_SCALE;
  const start = [x0, y0].map((value) => Math.min(value, 1 - step));
  return createBox(start, [Math.max(x1, start[0] + step), Math.max(y1, start[1] + step)]);
}

/** Moves and scales `regions` together, so that their bounding box becomes the given one. */
export function fitRegions(regions, [left, top, right, bottom]) {
  const [x0, y0, x1, y1] = getUnionBox(regions);
  // The quotient is NaN for a straight stroke, whose bounding box has a side of 0.
  const transform = ([x, y]) => [
    left + ((x - x0) / (x1 - x0) || 0) * (right - left),
    top + ((y - y0) / (y1 - y0) || 0) * (bottom - top),
  ];
  return regions
    .map((region) => transformRegion(region, transform))
    .map((region) => (region.box ? { ...region, box: ensureBoxArea(region.box) } : region));
}

/** Returns `copies`, moved diagonally by the least distance at which the first coincides with none of `regions`. */
export function offsetCopies(copies, regions) {
  const [unionBox, firstBox] = [getUnionBox(copies), getBoundingBox(copies[0])];
  const occupiedBoxes = regions.map(getBoundingBox);
  const isOccupied = (box) =>
    occupiedBoxes.some((other) => other.every((value, side) => Math.abs(value - box[side]) < COPY_OFFSET / 2));
  for (let distance = 0; distance < 1; distance += COPY_OFFSET) {
    for (const [signX, signY] of DIAGONALS) {
      const offset = clampOffset(unionBox, [signX * distance, signY * distance]);
      if (!isOccupied(offsetBox(firstBox, offset))) return translateRegions(copies, offset);
    }
  }
  return copies;
}

/** Scribbles and masks are never too small, because sampling dilates them. */
export function isRegionTooSmall({ box }, canvasSize) {
  if (!box) return false;
  const getSide = (axis) => Math.max(Math.round(Math.abs(box[axis + 2] - box[axis]) * canvasSize[axis]), TOKEN_SIDE);
  return getSide(0) * getSide(1) < MIN_BOX_SIDE ** 2;
}
