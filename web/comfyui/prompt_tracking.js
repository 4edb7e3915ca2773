// Routes execution events to the run that they belong to. The user may be in another workflow tab when they arrive.

import { api } from "../../../scripts/api.js";
import { callGuarded, observeQueuePrompt } from "./monkeypatches.js";
import { getActiveWorkflow } from "./workspace.js";

const MAX_TRACKED_RUNS = 10000;

/** `{ workflow }` by prompt id, for the prompts that this page submitted. */
const runsByPromptId = new Map();
const queueListeners = [];
let pendingSubmissionCount = 0;
/** A quick run's events arrive before the response that has its prompt id. */
const deferredEvents = [];

/** Calls `listener(run, prompt, targetIds)` as each prompt is queued. `targetIds` is set for a partial execution. */
export const addQueueListener = (listener) => queueListeners.push(listener);

/** Calls `listener(run, detail)` for each API event of `type` whose prompt this page submitted. */
export function addRunEventListener(type, listener) {
  api.addEventListener(type, ({ detail }) => deliverEvent(listener, detail));
}

function deliverEvent(listener, detail) {
  const run = runsByPromptId.get(detail?.prompt_id);
  if (run) callGuarded(listener, run, detail);
  else if (pendingSubmissionCount) deferredEvents.push([listener, detail]);
}

async function trackSubmission({ prompt, targetIds, response }) {
  const run = { workflow: getActiveWorkflow() };
  for (const listener of queueListeners) callGuarded(listener, run, prompt, targetIds);
  pendingSubmissionCount++;
  // The caller of `api.queuePrompt` reports a rejected prompt.
  const reply = await Promise.resolve(response).catch(() => undefined);
  pendingSubmissionCount--;
  if (reply?.prompt_id && run.workflow) runsByPromptId.set(reply.prompt_id, run);
  if (runsByPromptId.size > MAX_TRACKED_RUNS) runsByPromptId.delete(runsByPromptId.keys().next().value);
  for (const [listener, detail] of deferredEvents.splice(0)) deliverEvent(listener, detail);
}

export const trackPrompts = () => observeQueuePrompt(trackSubmission);
