// The stacking order of overlapping regions. The region with the lower depth is in front.

import { containsBox, doBoxesOverlap, getPaddedBoundingBox } from "./geometry.js";

/** The sign of the change in depth. */
export const TO_FRONT = -1;
export const TO_BACK = 1;

export const hasDepth = ({ depth }) => String(depth ?? "").trim() !== "";

export const getDepth = (region) => Number(region.depth) || 0;

/** Returns the indices of `regions` by increasing depth, followed by those without a depth. */
export function sortFrontToBack(regions) {
  const getSortKey = (index) => (hasDepth(regions[index]) ? getDepth(regions[index]) : Number.MAX_VALUE);
  return [...regions.keys()].sort((first, second) => getSortKey(first) - getSortKey(second));
}

/**
 * Returns `regions` with the depths 1, 2, ... after the one at `sourceRank` in `sortFrontToBack` order has moved to
 * `targetRank`. A region without a depth that the move does not cross stays without one if it contains a later region,
 * so that a background does not occlude its subjects.
 */
export function reorderRegions(regions, sourceRank, targetRank) {
  const previousOrder = sortFrontToBack(regions);
  const order = previousOrder.toSpliced(sourceRank, 1).toSpliced(targetRank, 0, previousOrder[sourceRank]);
  const boxes = order.map((index) => getPaddedBoundingBox(regions[index]));
  const isBackground = (index, rank) =>
    index === previousOrder[rank] &&
    !hasDepth(regions[index]) &&
    boxes.slice(rank + 1).some((box) => containsBox(boxes[rank], box));
  const stackedIndices = order.filter((index, rank) => !isBackground(index, rank));
  const depths = new Map(stackedIndices.map((index, rank) => [index, rank + 1]));
  return regions.map((region, index) => (depths.has(index) ? { ...region, depth: depths.get(index) } : region));
}

/**
 * Returns `regions` with the one at `targetIndex` moved `TO_FRONT` or `TO_BACK`. A region without a depth neither
 * occludes nor is occluded, so those that overlap the target get the depth 0.
 */
export function restackRegion(regions, targetIndex, direction) {
  const targetBox = getPaddedBoundingBox(regions[targetIndex]);
  const getSignedDepth = (region) => direction * getDepth(region);
  const maxOtherDepth = Math.max(0, ...regions.toSpliced(targetIndex, 1).map(getSignedDepth));
  return regions.map((region, index) => {
    if (index === targetIndex) {
      return getSignedDepth(region) > maxOtherDepth ? region : { ...region, depth: direction * (maxOtherDepth + 1) };
    }
    const needsDepth = !hasDepth(region) && doBoxesOverlap(targetBox, getPaddedBoundingBox(region));
    return needsDepth ? { ...region, depth: 0 } : region;
  });
}
