// Tracks the error, warnings and report of each node in a workflow's last run.
//
// The frontend's node outputs are not sufficient: it drops those of a quick run, keeps stale ones for a skipped node,
// and never receives the warnings of a cached node. Results are therefore stored by input signature, like ComfyUI's
// cache entries.

import { api } from "../../../scripts/api.js";
import { logWarning } from "../shared/errors.js";
import { resolveNodePath } from "./graph_traversal.js";
import { callGuarded } from "./monkeypatches.js";
import { computeSignatures, findRequiredNodeIds, isPackNodeType } from "./prompt_graph.js";
import { addQueueListener, addRunEventListener } from "./prompt_tracking.js";
import { getActiveWorkflow } from "./workspace.js";

const NOTICES_KEY = "layout_control_notices";
/** `LayoutError` and its subclasses. The prefix depends on the pack's directory name. */
const PACK_EXCEPTION_TYPE = /\.layout\.errors\.\w+$/;
const MAX_STORED_RESULTS = 10000;
const MAX_HISTORY_ITEMS = 200;

/** `{ warnings, output }` by signature, least recently used first. `output` is `{ text, images }`. */
const resultsBySignature = new Map();
/** For each run, `{ signatures, isPartial, states }`. Both maps are by node id, for the run's required nodes. */
const plansByRun = new WeakMap();
/** For each workflow, `{ result, error, status, dismissedWarnings }` by node id. */
const statesByWorkflow = new WeakMap();
const listeners = [];

/** The node states of the active workflow. A `status` is the run's: "running", "succeeded" or "stopped". */
export const getNodeStates = () => statesByWorkflow.get(getActiveWorkflow()) ?? new Map();

export const addMessageListener = (listener) => listeners.push(listener);

function notifyListeners() {
  for (const listener of listeners) callGuarded(listener);
}

/** A node that another node expanded into has an id such as "12.0.0.3", and only node 12 is in the graph. */
const getDisplayId = (executionId) => String(executionId).split(".")[0];

const createResult = () => ({ warnings: new Set(), output: undefined });

function recordOutput(result, output) {
  for (const warning of output[NOTICES_KEY] ?? []) result.warnings.add(warning);
  result.output = { text: output.text, images: output.images };
}

/** Returns the newest result of each signature in ComfyUI's history. */
async function fetchHistoryResults() {
  const history = await (await api.fetchApi(`/history?max_items=${MAX_HISTORY_ITEMS}`)).json();
  const results = new Map();
  for (const { prompt: [, , prompt, extraData], outputs, status } of Object.values(history)) {
    const cachedIds = new Set(status?.messages.find(([type]) => type === "execution_cached")?.[1].nodes);
    const signatures = computeSignatures(prompt);
    const getResult = (id) => results.get(signatures.get(getDisplayId(id))) ?? createResult();
    for (const [id, signature] of signatures) {
      if (!cachedIds.has(id) || !results.has(signature)) results.set(signature, createResult());
    }
    for (const [id, output] of Object.entries(outputs)) recordOutput(getResult(id), output ?? {});
    for (const { node, message } of extraData[NOTICES_KEY] ?? []) getResult(node).warnings.add(message);
  }
  return results;
}

/** Fills in `results`, by signature, for nodes that were cached before this page loaded or by another client. */
async function restoreResults(results) {
  const historyResults = await fetchHistoryResults();
  for (const [signature, result] of results) {
    const { warnings, output } = historyResults.get(signature) ?? createResult();
    for (const warning of warnings) result.warnings.add(warning);
    result.output ??= output;
  }
  notifyListeners();
}

function planRun(run, prompt, targetIds) {
  const plan = { signatures: new Map(), isPartial: Boolean(targetIds?.length), states: new Map() };
  plansByRun.set(run, plan);
  if (!Object.values(prompt).some(({ class_type }) => isPackNodeType(class_type))) return;
  const isOutputNode = (id) => resolveNodePath(id).at(-1)?.constructor.nodeData?.output_node;
  const signatures = computeSignatures(prompt);
  const outputIds = plan.isPartial ? targetIds : Object.keys(prompt).filter(isOutputNode);
  for (const id of findRequiredNodeIds(prompt, outputIds)) plan.signatures.set(id, signatures.get(id));
}

/** Replaces the workflow's node states with the run's. A partial execution replaces only those of its own nodes. */
function startRun(run, cachedIds) {
  const { signatures, isPartial, states } = plansByRun.get(run);
  const previousStates = statesByWorkflow.get(run.workflow) ?? new Map();
  const runResults = new Map();
  const unknownResults = new Map();
  for (const [id, signature] of signatures) {
    const isCached = cachedIds.has(id);
    const knownResult = (isCached ? resultsBySignature : runResults).get(signature);
    const result = knownResult ?? createResult();
    if (isCached && !knownResult) unknownResults.set(signature, result);
    runResults.set(signature, result);
    resultsBySignature.delete(signature);
    resultsBySignature.set(signature, result);
    const previous = previousStates.get(id);
    const dismissedWarnings = previous?.result === result ? previous.dismissedWarnings : new Set();
    states.set(id, { result, status: "running", dismissedWarnings });
  }
  while (resultsBySignature.size > MAX_STORED_RESULTS) {
    resultsBySignature.delete(resultsBySignature.keys().next().value);
  }
  statesByWorkflow.set(run.workflow, new Map([...(isPartial ? previousStates : []), ...states]));
  if (!unknownResults.size) return;
  restoreResults(unknownResults).catch((error) => logWarning("history_request_failed", { route: "/history" }, error));
}

const getRunState = (run, executionId) => plansByRun.get(run).states.get(getDisplayId(executionId));

function finishRun(run, status) {
  for (const state of plansByRun.get(run).states.values()) state.status = status;
}

const EVENT_HANDLERS = {
  execution_cached: (run, { nodes }) => startRun(run, new Set(nodes)),
  executed(run, { node, output }) {
    const state = getRunState(run, node);
    if (state && output) recordOutput(state.result, output);
  },
  "layout_control.notice": (run, { node, message }) => getRunState(run, node)?.result.warnings.add(message),
  execution_success: (run) => finishRun(run, "succeeded"),
  execution_interrupted: (run) => finishRun(run, "stopped"),
  execution_error(run, { node_id, exception_type, exception_message }) {
    finishRun(run, "stopped");
    const state = getRunState(run, node_id);
    if (state && PACK_EXCEPTION_TYPE.test(exception_type)) state.error = exception_message.trim();
  },
};

export function trackNodeMessages() {
  addQueueListener(planRun);
  // Node ids restart at 1 in a cleared graph.
  api.addEventListener("graphCleared", () => {
    statesByWorkflow.delete(getActiveWorkflow());
    notifyListeners();
  });
  for (const [type, handleEvent] of Object.entries(EVENT_HANDLERS)) {
    addRunEventListener(type, (run, detail) => {
      handleEvent(run, detail);
      notifyListeners();
    });
  }
}
