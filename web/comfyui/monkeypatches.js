// Every change that the pack makes to the frontend's own objects. No supported frontend has an extension point for
// these. Each patch installs once, and tests/browser/test_frontend_contracts.py tests each internal that it uses.

import { api } from "../../../scripts/api.js";

/** Calls `callback`. If it throws, logs the error and returns undefined. */
export function callGuarded(callback, ...args) {
  try {
    return callback(...args);
  } catch (error) {
    console.error("Layout Control:", error);
  }
}

/** Replaces `target[name]` with `createWrapper(original)`, unless the method is missing or already wrapped. */
function wrapMethod(target, name, createWrapper) {
  // The marker is on `target`, because another extension may wrap the wrapper.
  const marker = Symbol.for(`LayoutControl.wrapped.${name}`);
  if (target[marker] || typeof target[name] !== "function") return;
  Object.defineProperty(target, marker, { value: true });
  target[name] = createWrapper(target[name]);
}

/**
 * Calls `onSubmit({ prompt, targetIds, response })` for each submitted prompt, where `response` is a promise of the
 * server's reply. No event links a prompt id to a workflow tab. The arguments and the result are passed on unchanged.
 */
export function observeQueuePrompt(onSubmit) {
  wrapMethod(api, "queuePrompt", (original) => function (...args) {
    const response = original.apply(this, args);
    callGuarded(onSubmit, { prompt: args[1]?.output ?? {}, targetIds: args[2]?.partialExecutionTargets, response });
    return response;
  });
}

/** Sorts the templates of the pack `packName` by name. The server lists them in the file system's arbitrary order. */
export function sortPackTemplates(packName) {
  wrapMethod(api, "getWorkflowTemplates", (original) => async function (...args) {
    const namesByPack = await original.apply(this, args);
    callGuarded(() => namesByPack[packName]?.sort());
    return namesByPack;
  });
}

/**
 * Shows promoted widgets of `widgetType` on `subgraphNode`, as `addWidget(name, valueStore)` creates them.
 * The frontend creates a DOM element for a promoted widget only if it is a text area.
 */
export function enablePromotedDomWidgets(subgraphNode, widgetType, addWidget) {
  function createWidget(input, widgetId) {
    // The input owns the widget, so it must not be appended to `subgraphNode.widgets` as well.
    subgraphNode.addCustomWidget = (widget) => widget;
    try {
      const widget = addWidget(input.name, subgraphNode._projectPromotedWidget(input));
      return Object.defineProperty(widget, "widgetId", { value: widgetId });
    } finally {
      delete subgraphNode.addCustomWidget;
    }
  }
  wrapMethod(subgraphNode, "createPromotedHostWidget", (original) => function (...args) {
    const [input, widgetId, sourceWidget] = args;
    const isHandled = sourceWidget?.type === widgetType && this.graph?.getNodeById(this.id) === this;
    return (isHandled && callGuarded(createWidget, input, widgetId)) || original.apply(this, args);
  });
}

/**
 * Keeps a DOM widget visible and as wide as its node. The properties panel writes its own width to `width`, and a link
 * to the widget's input, including a promotion, sets the other two properties, which hide the widget.
 */
export function pinWidgetLayout(widget) {
  for (const property of ["width", "computedDisabled", "connectionSuppressed"]) {
    Object.defineProperty(widget, property, { configurable: true, get: () => undefined, set() {} });
  }
}

/** Merges the change that `applyChange` makes and captures into the last undo step of `changeTracker`. */
export function amendLastUndoStep(changeTracker, applyChange) {
  changeTracker.captureCanvasState();
  const intermediateState = changeTracker.activeState;
  applyChange();
  if (changeTracker.undoQueue?.at(-1) === intermediateState) changeTracker.undoQueue.pop();
}
