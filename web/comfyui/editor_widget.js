// Creates the editor's DOM widget, and mounts the right editor in each such widget of the displayed graph.

import { app } from "../../../scripts/app.js";
import { isTextField } from "../editor/keyboard_input.js";
import { MIDDLE_BUTTON } from "../editor/pointer_input.js";
import { createElement } from "../shared/dom.js";
import { getSession } from "./editor_session.js";
import { EDITOR_NODE_TYPE, getSubgraphPath, resolvePromotedWidgetOwner } from "./graph_traversal.js";
import { enablePromotedDomWidgets, pinWidgetLayout } from "./monkeypatches.js";
import { addNavigationListener, isGraphLoading } from "./navigation_events.js";

const WIDGET_TYPE = "layout_control_editor";
const MIN_WIDGET_HEIGHT = 520;
export const DEFAULT_NODE_SIZE = [460, 780];

/** For the session of each mounted editor, the node that displays it. */
let mountedNodesBySession = new Map();
let frameRequest;

/** Adds a DOM widget, the only custom kind that both renderers display. Its value is kept in `valueStore.value`. */
export function addEditorWidget(node, name, valueStore) {
  const container = createElement("div", { className: "lc-container", title: "" });
  const widget = node.addDOMWidget(name, WIDGET_TYPE, container, {
    getValue: () => valueStore.value,
    setValue: (value) => (valueStore.value = value),
    getMinHeight: () => MIN_WIDGET_HEIGHT,
    hideOnZoom: false,
    hideInPanel: true,
  });
  pinWidgetLayout(widget);
  forwardPanAndZoom(widget.element);
  // A node can be created long before it is added to a graph, and a promoted widget is created after.
  const { onAdded } = node;
  node.onAdded = function (...args) {
    startPolling();
    return onAdded?.apply(this, args);
  };
  if (node.graph) startPolling();
  return widget;
}

export function enablePromotedEditors(subgraphNode) {
  enablePromotedDomWidgets(subgraphNode, WIDGET_TYPE, (name, valueStore) => {
    if (subgraphNode.size[1] < MIN_WIDGET_HEIGHT) subgraphNode.setSize(DEFAULT_NODE_SIZE);
    return addEditorWidget(subgraphNode, name, valueStore);
  });
}

/** Nodes 2.0 keeps the first element that it received for a node id, even after the node object is replaced. */
function findContainer(node, widget, widgetIndex) {
  if (widget.element.isConnected) return widget.element;
  const containers = document.querySelectorAll(`.lg-node[data-node-id="${CSS.escape(node.id)}"] .lc-container`);
  return containers[widgetIndex] ?? widget.element;
}

function syncEditors() {
  const { graph } = app.canvas;
  const subgraphPath = getSubgraphPath(graph);
  const nodesBySession = new Map();
  for (const node of graph.nodes) {
    if (node.type !== EDITOR_NODE_TYPE && !node.subgraph) continue;
    const editorWidgets = node.widgets.filter(({ type, element }) => type === WIDGET_TYPE && element);
    for (const [widgetIndex, widget] of editorWidgets.entries()) {
      const slot = node.inputs.findIndex((input) => input.widget?.name === widget.name);
      const editorPath = resolvePromotedWidgetOwner([...subgraphPath, node], slot);
      if (editorPath.at(-1).type !== EDITOR_NODE_TYPE) continue;
      const session = getSession(editorPath);
      session.syncWithGraph();
      session.editor.mountElement(findContainer(node, widget, widgetIndex));
      nodesBySession.set(session, node);
    }
  }
  for (const session of mountedNodesBySession.keys()) if (!nodesBySession.has(session)) session.editor.unmountElement();
  mountedNodesBySession = nodesBySession;
}

/** Returns the session of the mounted editor that contains `element`, if there is one. */
function findSession(element) {
  return [...mountedNodesBySession.keys()].find(({ editor }) => editor.element.contains(element));
}

function isScrollEvent({ target, ctrlKey }) {
  const scrollArea = target.closest?.(".lc-editor :is(.lc-region-list, .lc-import-dialog, textarea)");
  return !ctrlKey && scrollArea && scrollArea.scrollHeight > scrollArea.clientHeight;
}

/** Captures on the window, to run before ComfyUI's listeners on the document and on the node. */
function addCaptureListener(type, listener, options) {
  window.addEventListener(type, listener, { capture: true, ...options });
}

function interceptInputEvents() {
  addCaptureListener("wheel", (event) => isScrollEvent(event) && event.stopPropagation(), { passive: true });
  addCaptureListener("paste", (event) => {
    findSession(document.activeElement)?.editor.handleDataTransfer(event, event.clipboardData);
  });
  // On Linux, releasing the middle button pastes the primary selection into the focused element, even after a pan.
  for (const type of ["pointerup", "auxclick"]) {
    addCaptureListener(type, (event) => {
      const { activeElement } = document;
      const isOnFocusedField = event.target === activeElement && isTextField(activeElement);
      if (event.button === MIDDLE_BUTTON && findSession(activeElement) && !isOnFocusedField) event.preventDefault();
    });
  }
  addCaptureListener("cut", (event) => findSession(document.activeElement)?.editor.copyRegions(event));
  addCaptureListener("copy", (event) => {
    const session = findSession(document.activeElement);
    if (session?.editor.copyRegions(event)) return;
    const node = mountedNodesBySession.get(session);
    if (node && !node.selected) app.canvas.selectNode(node);
  });
  // An edit must not apply to the state of the previous animation frame.
  for (const type of ["pointerdown", "keydown", "drop"]) {
    addCaptureListener(type, ({ target }) => findSession(target)?.syncWithGraph());
  }
}

/** Under the classic renderer, the graph canvas does not receive wheel and middle-button events over a DOM widget. */
function forwardPanAndZoom(container) {
  function forwardEvent(event) {
    event.preventDefault();
    app.canvas.canvas.dispatchEvent(new event.constructor(event.type, event));
  }
  container.addEventListener("wheel", forwardEvent, { passive: false });
  container.addEventListener("pointerdown", (event) => {
    if (event.button === MIDDLE_BUTTON) forwardEvent(event);
  });
}

/**
 * No set of events covers every change to a node, its links and its upstream nodes, so the editors read the graph on
 * each animation frame. Polling stops when the displayed graph has no editor.
 */
function startPolling() {
  frameRequest ??= requestAnimationFrame(() => {
    frameRequest = undefined;
    if (isGraphLoading()) return startPolling();
    try {
      syncEditors();
    } finally {
      if (mountedNodesBySession.size) startPolling();
    }
  });
}

export function installEditorListeners() {
  interceptInputEvents();
  addNavigationListener(startPolling);
}
