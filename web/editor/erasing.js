// Erases along a segment. `radius` is a fraction of the canvas width.

import { paintSegment } from "./bitmap.js";
import {
  createBox,
  createSegmentDistance,
  doBoxesOverlap,
  getBoundingBox,
  listSegments,
  roundPoint,
} from "./geometry.js";
import { decodeRunLengths, encodeRunLengths, transformMask } from "./rle.js";
import { getScribbleFill, rasterizeScribble } from "./scribble_fill.js";

/** The precision of a cut, as a fraction of the canvas. */
const SAMPLE_SPACING = 0.002;

export const isErasable = (region) => !region.box;

/** Returns the parts of `stroke` whose brush stays outside the eraser, or `[stroke]` if that is all of it. */
function splitStroke(stroke, getDistance, radius) {
  const isErased = ([x, y]) => getDistance(x, y) < radius + stroke.width / 2;
  const parts = [];
  let currentPart;
  let previousSample;
  let hasChanged = false;
  for (const [[x0, y0], [x1, y1]] of listSegments(stroke.points)) {
    const sampleCount = Math.ceil(Math.hypot(x1 - x0, y1 - y0) / SAMPLE_SPACING) || 1;
    for (let step = 1; step <= sampleCount; step++) {
      const sample = roundPoint([x0 + ((x1 - x0) * step) / sampleCount, y0 + ((y1 - y0) * step) / sampleCount]);
      if (isErased(sample)) {
        if (currentPart && currentPart.at(-1) !== previousSample) currentPart.push(previousSample);
        currentPart = undefined;
        hasChanged = true;
      } else if (!currentPart) {
        currentPart = [sample];
        parts.push(currentPart);
      } else if (step === sampleCount) {
        currentPart.push(sample);
      }
      previousSample = sample;
    }
  }
  return hasChanged ? parts.map((points) => ({ ...stroke, points })) : [stroke];
}

function eraseScribble(region, segment, radius, aspectRatio) {
  const getDistance = createSegmentDistance(...segment, aspectRatio);
  const strokes = region.strokes.flatMap((stroke) => splitStroke(stroke, getDistance, radius));
  if (!strokes.length) return undefined;
  const isUnchanged =
    strokes.length === region.strokes.length && strokes.every((stroke) => region.strokes.includes(stroke));
  return isUnchanged ? region : { ...region, strokes };
}

function eraseMask(region, segment, radius, aspectRatio) {
  const [x0, y0, x1, y1] = createBox(...segment);
  const eraserBox = [x0 - radius, y0 - radius * aspectRatio, x1 + radius, y1 + radius * aspectRatio];
  if (!doBoxesOverlap(eraserBox, getBoundingBox(region))) return region;
  // The identity transform upsamples a coarse mask.
  const mask = transformMask(region.mask, (point) => point);
  const [height, width] = mask.size;
  const pixels = decodeRunLengths(mask);
  if (!paintSegment({ height, width, pixels }, segment, radius, aspectRatio, 0)) return region;
  return pixels.includes(1) ? { ...region, mask: { ...mask, counts: encodeRunLengths(pixels) } } : undefined;
}

/** Strokes cannot represent a partial fill, so the scribble becomes a mask once the eraser touches it. */
function eraseFilledScribble(region, segment, radius, aspectRatio) {
  const { strokes, ...fields } = region;
  const maskRegion = { ...fields, mask: rasterizeScribble(strokes, aspectRatio) };
  const remainder = eraseMask(maskRegion, segment, radius, aspectRatio);
  return remainder === maskRegion ? region : remainder;
}

/** Returns what remains of a scribble or a mask: `region` itself if it is untouched, and undefined if nothing does. */
export function eraseSegment(region, segment, radius, aspectRatio) {
  if (region.mask) return eraseMask(region, segment, radius, aspectRatio);
  const hasFill = getScribbleFill(region.strokes, aspectRatio).counts.length > 1;
  return (hasFill ? eraseFilledScribble : eraseScribble)(region, segment, radius, aspectRatio);
}
