// Finds regions by their shapes. A `tolerance` is a fraction of the canvas width.

import {
  containsBox,
  createSegmentDistance,
  doBoxesOverlap,
  getBoundingBox,
  getBoxArea,
  getPaddedBoundingBox,
  listSegments,
} from "./geometry.js";
import { forEachRun } from "./rle.js";
import { getScribbleFill } from "./scribble_fill.js";
import { getDepth, hasDepth } from "./z_order.js";

/** A selected region with a larger relative area does not take a drag from the region on top of it. */
const MAX_SELECTED_AREA_RATIO = 2;

const getArea = (region) => getBoxArea(getPaddedBoundingBox(region));

function doesMaskOverlap(mask, box) {
  const [height, width] = mask.size;
  let hasOverlap = false;
  forEachRun(mask, (x, top, bottom) => {
    hasOverlap ||= doBoxesOverlap(box, [x / width, top / height, (x + 1) / width, bottom / height]);
  });
  return hasOverlap;
}

function containsPoint(region, [x, y], aspectRatio, tolerance) {
  const probe = [x - tolerance, y - tolerance * aspectRatio, x + tolerance, y + tolerance * aspectRatio];
  const getDistance = (segment) => createSegmentDistance(...segment, aspectRatio)(x, y);
  const isNearStroke = ({ points, width }) =>
    listSegments(points).some((segment) => getDistance(segment) <= width / 2 + tolerance);
  if (region.strokes?.some(isNearStroke)) return true;
  if (!doBoxesOverlap(probe, getBoundingBox(region))) return false;
  return Boolean(region.box) || doesMaskOverlap(region.mask ?? getScribbleFill(region.strokes, aspectRatio), probe);
}

/** Returns the indices of the regions at `point`: the visible before the occluded, then the smaller, then the newer. */
export function findRegionsAt(regions, point, aspectRatio, tolerance) {
  const indices = [...regions.keys()].filter((index) => containsPoint(regions[index], point, aspectRatio, tolerance));
  const frontDepth = Math.min(...indices.map((index) => regions[index]).filter(hasDepth).map(getDepth));
  const getOcclusion = (region) => (hasDepth(region) ? getDepth(region) - frontDepth : 0);
  const compareRegions = (first, second) =>
    getOcclusion(first) - getOcclusion(second) || getArea(first) - getArea(second);
  return indices.reverse().sort((first, second) => compareRegions(regions[first], regions[second]));
}

/** Returns the one of `hitIndices` that a drag moves, if there is any. */
export function selectDragTarget(regions, hitIndices, selection) {
  const isPreferred = (index) =>
    selection.includes(index) && getArea(regions[index]) <= MAX_SELECTED_AREA_RATIO * getArea(regions[hitIndices[0]]);
  return hitIndices.find(isPreferred) ?? hitIndices[0];
}

/** Returns the indices of the regions that are entirely inside `box`. */
export function findRegionsInside(regions, box) {
  return [...regions.keys()].filter((index) => containsBox(box, getBoundingBox(regions[index])));
}
