// Operations on bitmaps: `{ height, width, pixels }`, where `pixels` is a column-major array of 0 and 1.

import { clamp } from "../shared/values.js";
import { createSegmentDistance } from "./geometry.js";

export const createBitmap = (height, width) => ({ height, width, pixels: new Uint8Array(height * width) });

/**
 * Sets the pixels within `radius` of a segment to `value`, and returns whether any changed. The bitmap covers the
 * canvas, and `radius` is a fraction of its width.
 */
export function paintSegment({ height, width, pixels }, [start, end], radius, aspectRatio, value) {
  const getDistance = createSegmentDistance(start, end, aspectRatio);
  const getPixelRange = (axis, padding, side) => [
    clamp(Math.floor((Math.min(start[axis], end[axis]) - padding) * side), 0, side),
    clamp(Math.ceil((Math.max(start[axis], end[axis]) + padding) * side), 0, side),
  ];
  const [left, right] = getPixelRange(0, radius, width);
  const [top, bottom] = getPixelRange(1, radius * aspectRatio, height);
  let hasChanged = false;
  for (let x = left; x < right; x++) {
    for (let y = top; y < bottom; y++) {
      if (pixels[x * height + y] === value || getDistance((x + 0.5) / width, (y + 0.5) / height) > radius) continue;
      pixels[x * height + y] = value;
      hasChanged = true;
    }
  }
  return hasChanged;
}

/** Returns `bitmap` with `padding` empty pixels on each side. A negative `padding` crops it. */
export function padBitmap({ height, width, pixels }, padding) {
  const padded = createBitmap(height + 2 * padding, width + 2 * padding);
  const inset = Math.max(-padding, 0);
  for (let x = inset; x < width - inset; x++) {
    const column = pixels.subarray(x * height + inset, (x + 1) * height - inset);
    padded.pixels.set(column, (x + padding) * padded.height + padding + inset);
  }
  return padded;
}

/** Returns `bitmap` with every pixel set that is within `radius` pixels of a set one. */
export function dilateBitmap({ height, width, pixels }, radius) {
  const dilated = pixels.slice();
  const hasEmptyNeighbor = (index) =>
    pixels[index - 1] === 0 || pixels[index + 1] === 0 || pixels[index - height] === 0 || pixels[index + height] === 0;
  for (let index = 0; index < pixels.length; index++) {
    if (!pixels[index] || !hasEmptyNeighbor(index)) continue;
    const x = Math.floor(index / height);
    const y = index % height;
    for (let column = Math.max(x - radius, 0); column <= Math.min(x + radius, width - 1); column++) {
      const extent = Math.floor(Math.sqrt(radius ** 2 - (column - x) ** 2));
      dilated.fill(1, column * height + Math.max(y - extent, 0), column * height + Math.min(y + extent + 1, height));
    }
  }
  return { height, width, pixels: dilated };
}

/** Returns the empty pixels that are connected to the first one. The border of `bitmap` must be empty. */
export function findExterior({ height, width, pixels }) {
  const exterior = createBitmap(height, width);
  const isUnvisited = (index) => pixels[index] === 0 && !exterior.pixels[index];
  const stack = [0];
  // A run may continue in the next column, because the border pixels are all connected.
  while (stack.length) {
    let start = stack.pop();
    if (!isUnvisited(start)) continue;
    let end = start;
    while (isUnvisited(start - 1)) start--;
    while (isUnvisited(end)) end++;
    exterior.pixels.fill(1, start, end);
    for (const offset of [-height, height]) {
      for (let index = start + offset; index < end + offset; index++) {
        if (isUnvisited(index) && (index === start + offset || !isUnvisited(index - 1))) stack.push(index);
      }
    }
  }
  return exterior;
}
