// Connects an editor to its node. The node's widget owns the layout, and a session has only state that is never saved.
// ComfyUI recreates every node on undo and on a tab switch, so a session is keyed by execution id and not by node.

import { app } from "../../../scripts/app.js";
import { Editor } from "../editor/editor.js";
import { isSameLayout, serializeLayout, tryParseLayout } from "../editor/layout_json.js";
import { isJsonEqual } from "../shared/values.js";
import { postForm, queueUpstreamNodes, uploadFile } from "./api_client.js";
import {
  EDITOR_NODE_TYPE,
  findInputOrigin,
  findWidget,
  getEditorKey,
  getExecutionId,
  isMutedOrBypassed,
  resolveNodePath,
} from "./graph_traversal.js";
import { SIZE_INPUT_NAMES, hasSizeWidgets, resolveInputs, roundCanvasSide } from "./input_resolution.js";
import { computeInputStamp } from "./input_stamps.js";
import { LayoutSync } from "./layout_sync.js";
import { amendLastUndoStep } from "./monkeypatches.js";
import { loadRunResult } from "./result_storage.js";
import { openWorkflowFile } from "./workflow_files.js";
import { captureGraphChange, getActiveWorkflow, showErrorToast } from "./workspace.js";

const TYPING_DEBOUNCE_MS = 500;
/** The side of a Flux token, in pixels. */
const FITTED_SIDE_STEP = 16;

const sessionsByWorkflow = new WeakMap();

/** Returns the session of the editor at `nodePath` in the active workflow, and creates it on first use. */
export function getSession(nodePath) {
  const workflow = getActiveWorkflow();
  if (!sessionsByWorkflow.has(workflow)) sessionsByWorkflow.set(workflow, new Map());
  const sessions = sessionsByWorkflow.get(workflow);
  const editorKey = getEditorKey(nodePath);
  if (!sessions.has(editorKey)) sessions.set(editorKey, new EditorSession(workflow, getExecutionId(nodePath)));
  return sessions.get(editorKey);
}

/** A workflow that a script wrote can have a JSON object in place of the string. */
function getWidgetText({ value }) {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}

class EditorSession {
  editor = new Editor(this);
  #layoutSync = new LayoutSync(this.editor.store);
  #workflow;
  #executionId;
  #resolvedInputs;
  /** `{ layout, needsRun, isStale }` for `start_from`, if it is linked. */
  #source;
  /** `{ originNode, targetNode }` of the `start_from` link at the last sync. */
  #sourceLink;
  #isResolvingSource = false;
  #typingTimeout;
  /** `{ text, layout }` of the last run's `start_from`. */
  #parsedSource = {};

  constructor(workflow, executionId) {
    this.#workflow = workflow;
    this.#executionId = executionId;
  }

  /** Empty unless the node is in the active workflow. */
  get #nodePath() {
    const nodePath = this.#workflow === getActiveWorkflow() ? resolveNodePath(this.#executionId) : [];
    return nodePath.at(-1)?.type === EDITOR_NODE_TYPE ? nodePath : [];
  }

  get canvasSize() {
    return this.#resolvedInputs.canvasSize;
  }

  /** Updates the editor from the graph. It runs on each animation frame, and renders nothing if nothing has changed. */
  syncWithGraph() {
    const nodePath = this.#nodePath;
    // The `start_from` links of several editors can form a cycle.
    if (this.#isResolvingSource || !nodePath.length) return;
    const sourceOrigin = findInputOrigin(nodePath, "start_from");
    this.#trackSourceLink(sourceOrigin?.nodePath.at(-1), nodePath.at(-1));
    const runResult = loadRunResult(this.#workflow, getEditorKey(nodePath));
    this.#isResolvingSource = true;
    const source = sourceOrigin && this.#resolveSource(sourceOrigin, runResult);
    this.#isResolvingSource = false;
    this.#source = source;

    const { widget } = findInputOrigin(nodePath, "layout");
    const { needsRun, ...graphInputs } = resolveInputs(nodePath, runResult);
    this.#layoutSync.syncLayout(widget && getWidgetText(widget), source?.layout, graphInputs.canvasSize);
    const resolvedInputs = {
      ...graphInputs,
      canFetch: needsRun || source?.needsRun,
      isLayoutLinked: !widget,
      sourceStatus: source && this.#getSourceStatus(source),
    };
    if (isJsonEqual(resolvedInputs, this.#resolvedInputs)) return;
    this.#resolvedInputs = resolvedInputs;
    this.editor.renderInputs(resolvedInputs);
  }

  /** Writes the displayed layout when the user disconnects `start_from`, because the value has only the last edit. */
  #trackSourceLink(originNode, targetNode) {
    const previousLink = this.#sourceLink;
    this.#sourceLink = originNode && { originNode, targetNode };
    // After an undo, a load or a tab switch, `targetNode` is another object.
    if (originNode || previousLink?.targetNode !== targetNode || isMutedOrBypassed(previousLink.originNode)) return;
    const { value, error, committedLayout } = this.editor.store;
    const isStoreCurrent = !error && value === findInputOrigin(this.#nodePath, "layout").widget?.value;
    if (!isStoreCurrent || isSameLayout(committedLayout, tryParseLayout(value))) return;
    amendLastUndoStep(this.#workflow.changeTracker, () => this.writeValue(serializeLayout(committedLayout)));
  }

  /** Another editor's layout comes from its store. That of any other node comes from the last run. */
  #resolveSource(origin, runResult) {
    if (origin.nodePath.at(-1).type === EDITOR_NODE_TYPE) {
      const upstream = getSession(origin.nodePath);
      upstream.syncWithGraph();
      const { error, committedRegions: regions, caption } = upstream.editor.store;
      const isResolved = !upstream.#isResolvingSource && !upstream.#source?.needsRun && !error;
      if (isResolved) return { layout: { regions, caption } };
    }
    const { text, stamp } = runResult.source ?? {};
    if (text !== this.#parsedSource.text) this.#parsedSource = { text, layout: text && tryParseLayout(text) };
    const isStale = stamp !== computeInputStamp(this.#nodePath, "start_from");
    return { layout: this.#parsedSource.layout, needsRun: true, isStale };
  }

  #getSourceStatus({ layout, isStale }) {
    if (!layout) return { state: "unknown" };
    if (isStale) return { state: "stale" };
    return { state: this.#layoutSync.hasSourceChanged ? "changed" : "current", regionCount: layout.regions.length };
  }

  #setWidgetValue(name, value) {
    const nodePath = this.#nodePath;
    const originWidget = nodePath.length && findInputOrigin(nodePath, name).widget;
    if (!originWidget) return;
    // ComfyUI discards a promoted value when the promotion is removed, so the node's widget gets the value too.
    for (const widget of new Set([findWidget(nodePath.at(-1), name), originWidget])) {
      widget.value = value;
      widget.callback?.(value);
    }
  }

  /** Sets the `layout` widget. While `isTyping`, the graph's undo step is debounced. */
  writeValue(value, { isTyping = false } = {}) {
    this.#setWidgetValue("layout", value);
    this.syncWithGraph();
    clearTimeout(this.#typingTimeout);
    if (isTyping) this.#typingTimeout = setTimeout(captureGraphChange, TYPING_DEBOUNCE_MS);
    else captureGraphChange();
  }

  discardChanges() {
    this.writeValue(serializeLayout({ regions: [], documentFields: this.editor.store.documentFields }));
  }

  readLayoutFile(formFields) {
    return postForm("/layout_control/read", formFields);
  }

  setBackdropMode(mode) {
    this.#nodePath.at(-1).properties.backdrop = mode;
    captureGraphChange();
  }

  /**
   * Uploads the image `file` and makes it the backdrop. The workflow stores only its name, as it does for Load Image.
   * Returns `{ error, code }` if the upload failed.
   */
  async setBackdropFile(file) {
    const reply = await uploadFile(file);
    const node = this.#nodePath.at(-1);
    if (node && !reply.error) {
      node.properties.backdrop_file = reply.name;
      this.setBackdropMode("file");
    }
    return reply;
  }

  /** Opens `file` in a new tab if it is a workflow or has one embedded. Returns whether it did. */
  openWorkflowFile(file) {
    return openWorkflowFile(file);
  }

  #setCanvasSize(size) {
    size.forEach((side, axis) => this.#setWidgetValue(SIZE_INPUT_NAMES[axis], side));
    this.syncWithGraph();
    app.canvas.setDirty(true);
    captureGraphChange();
  }

  applyInputImageSize() {
    if (this.#resolvedInputs.suggestedSize) this.#setCanvasSize(this.#resolvedInputs.suggestedSize);
  }

  /** Gives an unlinked canvas the aspect ratio of an image. The pixel count, which suits the model, is kept. */
  applyAspectRatio(imageSize) {
    const nodePath = this.#nodePath;
    if (!nodePath.length || !hasSizeWidgets(nodePath)) return;
    const scale = Math.sqrt((this.canvasSize[0] * this.canvasSize[1]) / (imageSize[0] * imageSize[1]));
    this.#setCanvasSize(imageSize.map((side) => roundCanvasSide(side * scale, FITTED_SIDE_STEP)));
  }

  fetchInputs() {
    queueUpstreamNodes(this.#executionId).catch((error) => showErrorToast("Fetch failed", String(error)));
  }

  focusGraph() {
    app.canvas.canvas.focus();
  }
}
