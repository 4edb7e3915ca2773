// Pure functions of a prompt in API format.

/** Returns whether a `class_type` is one of this pack's. */
export const isPackNodeType = (type) => /^(LayoutControl|LayoutDiffuse|BoxDiff)/.test(type);

/** Returns the ids of the nodes that are directly linked to the inputs of `node`. */
export const getUpstreamIds = (node) => Object.values(node.inputs).filter(Array.isArray).map(([id]) => String(id));

/** Returns `nodeIds` and the ids of all nodes upstream of them, in the order of `prompt`. */
export function findRequiredNodeIds(prompt, nodeIds) {
  const requiredIds = new Set(nodeIds.map(String));
  for (const id of requiredIds) {
    if (id in prompt) for (const sourceId of getUpstreamIds(prompt[id])) requiredIds.add(sourceId);
  }
  return Object.keys(prompt).filter((id) => requiredIds.has(id));
}

/** Returns the set of the ids of all nodes downstream of output `slot` of the node `nodeId`. */
export function findDownstreamIds(prompt, nodeId, slot) {
  const consumerIds = new Map();
  for (const [id, node] of Object.entries(prompt)) {
    for (const sourceId of getUpstreamIds(node)) consumerIds.set(sourceId, [...(consumerIds.get(sourceId) ?? []), id]);
  }
  const isSlotLink = (value) => Array.isArray(value) && String(value[0]) === nodeId && value[1] === slot;
  const usesSlot = (id) => Object.values(prompt[id].inputs).some(isSlotLink);
  const downstreamIds = new Set(consumerIds.get(nodeId)?.filter(usesSlot));
  for (const id of downstreamIds) for (const consumerId of consumerIds.get(id) ?? []) downstreamIds.add(consumerId);
  return downstreamIds;
}

/** 32-bit FNV-1a. `crypto.subtle` is asynchronous, and absent on plain HTTP. */
function hashText(text) {
  let hash = 0x811c9dc5;
  for (let index = 0; index < text.length; index++) hash = Math.imul(hash ^ text.charCodeAt(index), 0x01000193);
  return hash;
}

/**
 * Returns a map from each node id to a hash of the node's type and inputs, including everything upstream.
 * Like ComfyUI's cache keys, the signatures do not depend on node ids.
 */
export function computeSignatures(prompt) {
  const signatures = new Map();
  function getSignature(id) {
    if (!signatures.has(id)) {
      // The placeholder ends the recursion in a cyclic graph.
      signatures.set(id, 0);
      const { class_type, inputs = {} } = prompt[id];
      const isLink = (value) => Array.isArray(value) && value[0] in prompt;
      const resolveInput = (value) => (isLink(value) ? [getSignature(String(value[0])), value[1]] : value);
      const entries = Object.keys(inputs).sort().map((name) => [name, resolveInput(inputs[name])]);
      signatures.set(id, hashText(JSON.stringify([class_type, entries])));
    }
    return signatures.get(id);
  }
  Object.keys(prompt).forEach(getSignature);
  return signatures;
}
