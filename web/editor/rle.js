// Run-length encoded masks, as in layout JSON and COCO: `{ size: [height, width], counts }`, where `counts` has the
// lengths of alternating runs of 0 and 1 in column-major order.

import { clamp } from "../shared/values.js";
import { MAX_MASK_SIDE } from "./limits.js";

/** A smaller mask is upsampled when it is transformed, so that it can move by less than one of its pixels. */
const MIN_TRANSFORMED_SIDE = 512;

/** Calls `visitRun(x, top, bottom)` for each vertical run of set pixels. `bottom` is exclusive. */
export function forEachRun({ size: [height], counts }, visitRun) {
  let start = 0;
  counts.forEach((count, index) => {
    const end = start + count;
    const isSet = index % 2 === 1;
    // A run can continue in the next column.
    for (let offset = start; isSet && offset < end; offset = (Math.floor(offset / height) + 1) * height) {
      const top = offset % height;
      visitRun(Math.floor(offset / height), top, Math.min(height, top + end - offset));
    }
    start = end;
  });
}

/** Returns the pixels in column-major order. */
export function decodeRunLengths({ size: [height, width], counts }) {
  const pixels = new Uint8Array(height * width);
  let start = 0;
  counts.forEach((count, index) => pixels.fill(index % 2, start, (start += count)));
  return pixels;
}

export function encodeRunLengths(pixels) {
  const counts = [];
  for (let start = 0; start < pixels.length; start += counts.at(-1)) {
    const nextValue = 1 - (counts.length % 2);
    const end = pixels.indexOf(nextValue, start);
    counts.push((end < 0 ? pixels.length : end) - start);
  }
  return counts;
}

/**
 * Returns `[outputSide, mapSpan]` for one axis. `transform` maps fractions of the axis, and `mapSpan(start, end)` maps
 * a span of input pixels to a span of at least one output pixel.
 */
function createAxisMapping(inputSide, transform) {
  const outputSide = Math.min(inputSide * Math.ceil(MIN_TRANSFORMED_SIDE / inputSide), MAX_MASK_SIDE);
  const offset = Math.round(transform(0) * outputSide);
  const scale = ((transform(1) - transform(0)) * outputSide) / inputSide;
  function mapSpan(start, end) {
    const outputStart = clamp(offset + Math.round(start * scale), 0, outputSide - 1);
    return [outputStart, clamp(offset + Math.round(end * scale), outputStart + 1, outputSide)];
  }
  return [outputSide, mapSpan];
}

/** Returns `mask` resampled by `transform`, which translates and scales `[x, y]` points in fractions of the canvas. */
export function transformMask(mask, transform) {
  const [height, mapRows] = createAxisMapping(mask.size[0], (y) => transform([0, y])[1]);
  const [width, mapColumns] = createAxisMapping(mask.size[1], (x) => transform([x, 0])[0]);
  const pixels = new Uint8Array(height * width);
  forEachRun(mask, (x, top, bottom) => {
    const [startColumn, endColumn] = mapColumns(x, x + 1);
    const [startRow, endRow] = mapRows(top, bottom);
    for (let column = startColumn; column < endColumn; column++) {
      pixels.fill(1, column * height + startRow, column * height + endRow);
    }
  });
  return { size: [height, width], counts: encodeRunLengths(pixels) };
}
