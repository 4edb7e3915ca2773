// Records, for each editor in a run, the values of its linked inputs and the image generated from its layout.

import { EDITOR_NODE_TYPE, getEditorKey, resolveNodePath } from "./graph_traversal.js";
import { SIZE_INPUT_NAMES } from "./input_resolution.js";
import { computeInputStamp } from "./input_stamps.js";
import { findDownstreamIds, getUpstreamIds, isPackNodeType } from "./prompt_graph.js";
import { addQueueListener, addRunEventListener } from "./prompt_tracking.js";
import { saveRunResult } from "./result_storage.js";

/** The image with the highest score is the editor's result. An image that was decoded from a latent outranks a mask. */
const DECODED_IMAGE_SCORE = 1;
/** A saved image outranks any preview. */
const SAVED_IMAGE_SCORE = 2;
const LAYOUT_SLOT = 0;

/** For each run, a list of `{ editorId, editorKey, sourceStamp, sizeStamps, scoresByNodeId, bestScore }`. */
const editorsByRun = new WeakMap();

/** Returns the base score of each node that depends on the editor's layout, and on no later editor's. */
function scoreDownstreamNodes(editorId, prompt) {
  const downstreamIds = findDownstreamIds(prompt, editorId, LAYOUT_SLOT);
  for (const id of [...downstreamIds].filter((id) => prompt[id].class_type === EDITOR_NODE_TYPE)) {
    for (const excludedId of findDownstreamIds(prompt, id, LAYOUT_SLOT)) downstreamIds.delete(excludedId);
  }
  const isDecoder = (id) => prompt[id]?.class_type.includes("VAEDecode");
  const getScore = (id) => (getUpstreamIds(prompt[id]).some(isDecoder) ? DECODED_IMAGE_SCORE : 0);
  // The images of the pack's nodes are overlays and plots.
  const candidateIds = [...downstreamIds].filter((id) => !isPackNodeType(prompt[id].class_type));
  return new Map(candidateIds.map((id) => [id, getScore(id)]));
}

function registerEditors(run, prompt) {
  const editorIds = Object.keys(prompt).filter((id) => resolveNodePath(id).at(-1)?.type === EDITOR_NODE_TYPE);
  const editors = editorIds.map((editorId) => {
    const nodePath = resolveNodePath(editorId);
    return {
      editorId,
      editorKey: getEditorKey(nodePath),
      sourceStamp: computeInputStamp(nodePath, "start_from"),
      sizeStamps: SIZE_INPUT_NAMES.map((name) => computeInputStamp(nodePath, name)),
      scoresByNodeId: scoreDownstreamNodes(editorId, prompt),
      bestScore: 0,
    };
  });
  editorsByRun.set(run, editors);
}

function recordOutput(run, { node, display_node, output }) {
  const nodeId = String(display_node ?? node);
  const image = output?.images?.[0];
  for (const editor of editorsByRun.get(run) ?? []) {
    if (nodeId === editor.editorId && output?.canvas) {
      const { canvas, backdrop, start_from } = output;
      const { editorKey, sourceStamp, sizeStamps } = editor;
      const source = start_from && { text: start_from[0], stamp: sourceStamp };
      saveRunResult(run.workflow, editorKey, { size: canvas.slice(0, 2), sizeStamps, input: backdrop?.[0], source });
    }
    if (!image?.filename || image.type === "input" || !editor.scoresByNodeId.has(nodeId)) continue;
    const score = editor.scoresByNodeId.get(nodeId) + (image.type === "output" ? SAVED_IMAGE_SCORE : 0);
    if (score < editor.bestScore) continue;
    editor.bestScore = score;
    saveRunResult(run.workflow, editor.editorKey, { result: image });
  }
}

export function trackEditorResults() {
  addQueueListener(registerEditors);
  addRunEventListener("executed", recordOutput);
}
