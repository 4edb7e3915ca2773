// The area that a scribble encloses, by the rule of layout/geometry/rasterization.py.

import { createBitmap, dilateBitmap, findExterior, padBitmap, paintSegment } from "./bitmap.js";
import { listSegments } from "./geometry.js";
import { decodeRunLengths, encodeRunLengths, transformMask } from "./rle.js";

const WORKING_SIDE = 128;
const MAX_ASPECT_RATIO = 8;
/** Half of the widest gap that is closed, in pixels. */
const CLOSING_RADIUS = WORKING_SIDE / 32;
const PADDING = CLOSING_RADIUS + 2;
/** In pixels. A thinner line could have gaps. */
const MIN_STROKE_RADIUS = 0.71;

/** `{ aspectRatio, mask, shapeMask }` by `strokes`, which is immutable. */
const fillCache = new WeakMap();

function createWorkingBitmap(aspectRatio) {
  const scale = WORKING_SIDE / Math.max(Math.min(1, aspectRatio), Math.max(1, aspectRatio) / MAX_ASPECT_RATIO);
  return createBitmap(Math.max(1, Math.round(scale)), Math.max(1, Math.round(scale * aspectRatio)));
}

/** Paints `strokes` into `bitmap`, and returns it. */
function paintStrokes(bitmap, strokes, aspectRatio) {
  for (const { points, width } of strokes) {
    const radius = Math.max(width / 2, MIN_STROKE_RADIUS / bitmap.width);
    for (const segment of listSegments(points)) paintSegment(bitmap, segment, radius, aspectRatio, 1);
  }
  return bitmap;
}

function computeFill(strokes, aspectRatio) {
  const lines = padBitmap(paintStrokes(createWorkingBitmap(aspectRatio), strokes, aspectRatio), PADDING);
  const thickLines = dilateBitmap(lines, CLOSING_RADIUS);
  const thickExterior = findExterior(thickLines);
  const exterior = findExterior(lines);
  const enclosed = createBitmap(lines.height, lines.width);
  let hasInterior = false;
  for (let index = 0; index < enclosed.pixels.length; index++) {
    if (!exterior.pixels[index] && !lines.pixels[index]) enclosed.pixels[index] = 1;
    if (!thickExterior.pixels[index] && !thickLines.pixels[index]) hasInterior = true;
  }
  if (hasInterior) {
    const { pixels: closedExterior } = dilateBitmap(thickExterior, CLOSING_RADIUS + 1);
    for (let index = 0; index < closedExterior.length; index++) if (!closedExterior[index]) enclosed.pixels[index] = 1;
  }
  const { height, width, pixels } = padBitmap(enclosed, -PADDING);
  return { size: [height, width], counts: encodeRunLengths(pixels) };
}

/** Returns a run-length encoded mask, which is empty for an open line. */
export function getScribbleFill(strokes, aspectRatio) {
  if (fillCache.get(strokes)?.aspectRatio !== aspectRatio) {
    fillCache.set(strokes, { aspectRatio, mask: computeFill(strokes, aspectRatio) });
  }
  return fillCache.get(strokes).mask;
}

/** Returns a run-length encoded mask of the strokes and their fill. */
export function rasterizeScribble(strokes, aspectRatio) {
  const fill = getScribbleFill(strokes, aspectRatio);
  const cacheEntry = fillCache.get(strokes);
  if (!cacheEntry.shapeMask) {
    const upsampledFill = transformMask(fill, (point) => point);
    const [height, width] = upsampledFill.size;
    const { pixels } = paintStrokes({ height, width, pixels: decodeRunLengths(upsampledFill) }, strokes, aspectRatio);
    cacheEntry.shapeMask = { size: [height, width], counts: encodeRunLengths(pixels) };
  }
  return cacheEntry.shapeMask;
}
