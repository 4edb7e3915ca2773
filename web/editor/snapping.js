// Snaps a drag to the edges and centers of the canvas and of other regions.

import { getBoundingBox } from "./geometry.js";

const CANVAS_BOX = [0, 0, 1, 1];

/** Returns `[xs, ys]`: the coordinates of the edges and the center of `box`. */
export function listSnapLines(box) {
  return [0, 1].map((axis) => [box[axis], (box[axis] + box[axis + 2]) / 2, box[axis + 2]]);
}

/** Returns `[xs, ys]` for the canvas and `regions`. */
export function listSnapTargets(regions) {
  const lines = [CANVAS_BOX, ...regions.map(getBoundingBox)].map(listSnapLines);
  return [0, 1].map((axis) => lines.flatMap((line) => line[axis]));
}

function findNearestTarget(lines, offset, targets, tolerance) {
  let nearest = { offset, distance: tolerance };
  for (const target of targets) {
    for (const line of lines) {
      const distance = Math.abs(line + offset - target);
      if (distance < nearest.distance) nearest = { offset: target - line, distance, guide: target };
    }
  }
  return nearest;
}

/**
 * Returns `{ offset, guides }`: the nearest offset that moves one of `lines` onto one of `targets`, and that target.
 * Each argument and result has one item per axis. An axis with no target within its tolerance keeps its offset.
 */
export function snapOffset(lines, offset, targets, tolerances) {
  const results = [0, 1].map((axis) => findNearestTarget(lines[axis], offset[axis], targets[axis], tolerances[axis]));
  return { offset: results.map((result) => result.offset), guides: results.map(({ guide }) => guide) };
}
