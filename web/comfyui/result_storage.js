// Stores each editor's last run result in localStorage, so that it survives a reload without being part of the workflow
// or of its undo history.
//
// A run result is `{ size, sizeStamps, input, source: { text, stamp }, result }`: the canvas size with the stamps of
// `width` and `height`, the input image, the layout JSON of `start_from` with its stamp, and the output image. These
// field names are stored.

import { logWarning } from "../shared/errors.js";

const STORAGE_KEY = "LayoutControl.LastRuns";
/** In characters. ComfyUI stores unsaved workflows under the same quota. */
const MAX_STORAGE_LENGTH = 300_000;

/** For each workflow, `{ entryKey, runResult }` by editor key. */
const cachesByWorkflow = new WeakMap();

const getEntryKey = (workflow, editorKey) => `${workflow.path} ${editorKey}`;

function readEntries() {
  try {
    return new Map(JSON.parse(localStorage.getItem(STORAGE_KEY)));
  } catch {
    return new Map();
  }
}

/** Appends the entry, and evicts the oldest ones to stay within `MAX_STORAGE_LENGTH`. */
function writeEntry(entryKey, runResult) {
  const otherEntries = readEntries();
  otherEntries.delete(entryKey);
  const isSmallEnough = JSON.stringify(runResult).length < MAX_STORAGE_LENGTH / 2;
  const entries = [...otherEntries, [entryKey, isSmallEnough ? runResult : { ...runResult, source: undefined }]];
  while (JSON.stringify(entries).length > MAX_STORAGE_LENGTH) entries.shift();
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(entries));
  } catch (error) {
    logWarning("storage_write_failed", { key: STORAGE_KEY }, error);
  }
}

/** `editorKey` identifies the editor within `workflow`. Returns an empty object if it has never run. */
export function loadRunResult(workflow, editorKey) {
  if (!cachesByWorkflow.has(workflow)) cachesByWorkflow.set(workflow, new Map());
  const cache = cachesByWorkflow.get(workflow);
  const entryKey = getEntryKey(workflow, editorKey);
  if (!cache.has(editorKey)) cache.set(editorKey, { entryKey, runResult: readEntries().get(entryKey) ?? {} });
  const cached = cache.get(editorKey);
  // Saving a workflow can change its path.
  if (cached.entryKey !== entryKey) {
    cached.entryKey = entryKey;
    writeEntry(entryKey, cached.runResult);
  }
  return cached.runResult;
}

export function saveRunResult(workflow, editorKey, changes) {
  writeEntry(getEntryKey(workflow, editorKey), Object.assign(loadRunResult(workflow, editorKey), changes));
}
