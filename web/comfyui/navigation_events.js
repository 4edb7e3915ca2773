// Reports when the canvas shows other node objects: after a load, an undo, a tab switch or subgraph navigation.

import { app } from "../../../scripts/app.js";
import { recordSubgraphOpened } from "./graph_traversal.js";
import { callGuarded } from "./monkeypatches.js";
import { getActiveWorkflow } from "./workspace.js";

const listeners = [];
let frameRequest;

/** While a workflow loads, its nodes are in the graph before its tab is the active one. */
export function isGraphLoading() {
  const { changeTracker, graph } = getActiveWorkflow() ?? {};
  if (!app.canvas.graph || !changeTracker) return true;
  // Frontend 1.47 has one graph and a static flag. Later ones have a graph and a flag for each workflow.
  if (graph && graph !== app.rootGraph) return true;
  return changeTracker.isLoadingGraph ?? changeTracker.constructor.isLoadingGraph;
}

/** Calls `listener()` after each navigation, on the first animation frame on which no graph is loading. */
export const addNavigationListener = (listener) => listeners.push(listener);

export function scheduleNavigationListeners() {
  cancelAnimationFrame(frameRequest);
  frameRequest = requestAnimationFrame(() => {
    if (isGraphLoading()) scheduleNavigationListeners();
    else for (const listener of listeners) callGuarded(listener);
  });
}

export function trackNavigation() {
  const { canvas } = app.canvas;
  canvas.addEventListener("subgraph-opened", ({ detail }) => recordSubgraphOpened(detail));
  canvas.addEventListener("litegraph:set-graph", scheduleNavigationListeners);
  app.extensionManager.workflow.$onAction(({ name, after }) => {
    if (name === "openWorkflow") after(scheduleNavigationListeners);
  });
}
