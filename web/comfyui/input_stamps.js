// A stamp is a hash of the values upstream of an input. A result from a run is stale if its stamp has changed since.

import { collectUpstreamValues, findInputOrigin } from "./graph_traversal.js";

/** For each node, `{ values, stamp }` by input name. Stamps are needed on each frame, and a value can be megabytes. */
const cachesByNode = new WeakMap();

/** Stamps are stored in localStorage, so another hash function would mark every stored result as stale. */
function hashValues(values) {
  const text = values.join("\n");
  let hash = 0;
  for (let index = 0; index < text.length; index++) hash = (Math.imul(hash, 31) + text.charCodeAt(index)) | 0;
  return hash;
}

export function computeInputStamp(nodePath, name) {
  const node = nodePath.at(-1);
  if (!cachesByNode.has(node)) cachesByNode.set(node, {});
  const cache = cachesByNode.get(node);
  const values = collectUpstreamValues(findInputOrigin(nodePath, name));
  const cachedValues = cache[name]?.values;
  if (cachedValues?.length !== values.length || values.some((value, index) => !Object.is(value, cachedValues[index]))) {
    cache[name] = { values, stamp: hashValues(values) };
  }
  return cache[name].stamp;
}
