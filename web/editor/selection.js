// Keeps the selection on the same regions when an undo or another external change replaces the layout.

import { isJsonEqual } from "../shared/values.js";

const getShape = ({ box, strokes, mask }) => box ?? strokes ?? mask;

/** From the strongest evidence that two versions are the same region to the weakest. */
const MATCH_PREDICATES = [
  (first, second) => first.id && first.id === second.id,
  (first, second) => isJsonEqual(getShape(first), getShape(second)),
  (first, second) => first.phrase === second.phrase,
];

/** Returns the indices in `regions` of the `selection` in `previousRegions`, without those that were removed. */
export function remapSelection(selection, previousRegions, regions) {
  if (!selection.length) return selection;
  // Unchanged regions are paired first, so that a removed copy does not pass the selection to its original.
  const indicesByJson = Map.groupBy(regions.keys(), (index) => JSON.stringify(regions[index]));
  const newIndices = previousRegions.map((region) => indicesByJson.get(JSON.stringify(region))?.shift());
  const unpairedIndices = new Set(regions.keys()).difference(new Set(newIndices));
  for (const isMatch of MATCH_PREDICATES) {
    previousRegions.forEach((region, index) => {
      newIndices[index] ??= unpairedIndices.values().find((candidate) => isMatch(region, regions[candidate]));
      unpairedIndices.delete(newIndices[index]);
    });
  }
  return selection.map((index) => newIndices[index]).filter((index) => index !== undefined);
}
