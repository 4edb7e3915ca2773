// Shows the pack's errors and warnings over the graph. They are not part of any node, so no workflow saves them.

import { app } from "../../../scripts/app.js";
import { resolveNodePath } from "../comfyui/graph_traversal.js";
import { addNavigationListener } from "../comfyui/navigation_events.js";
import { addMessageListener, getNodeStates } from "../comfyui/node_messages.js";
import { formatCodeSpans } from "../shared/code_spans.js";
import { createElement, loadStylesheet, syncChildren } from "../shared/dom.js";

const SHOW_NODE_ZOOM = 0.6;

const container = createElement("div", { className: "lc-notifications" });
/** Cards are reused, so that a render keeps the focus and the text selection, and repeats no screen reader alert. */
let cardsByKey = new Map();

async function showNode(nodeId) {
  const { canvas } = app;
  const node = resolveNodePath(nodeId).at(-1);
  if (!node) return;
  if (canvas.graph !== node.graph) {
    canvas.subgraph = node.graph.isRootGraph ? undefined : node.graph;
    canvas.setGraph(node.graph);
    // A node has no bounds until its graph has been drawn.
    await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
  }
  canvas.animateToBounds(node.boundingRect, { zoom: SHOW_NODE_ZOOM });
}

function createCard({ nodeId, message, isError }) {
  function dismissMessage() {
    const state = getNodeStates().get(nodeId);
    if (isError) state.error = undefined;
    else state.dismissedWarnings.add(message);
    renderNotifications();
  }
  return createElement(
    "section",
    { className: isError ? "lc-notification lc-error" : "lc-notification", role: "alert" },
    createElement("strong", {}, `Node ${nodeId}`),
    createElement("button", { type: "button", onclick: () => showNode(nodeId) }, "Show node"),
    createElement("button", { type: "button", onclick: dismissMessage }, "Close"),
    createElement("p", {}, ...formatCodeSpans(message, (name) => createElement("code", {}, name))),
  );
}

/** Returns `{ nodeId, message, isError }` for each message that was not dismissed, errors first. */
function listNotifications() {
  const errors = [];
  const warnings = [];
  for (const [nodeId, { error, result, dismissedWarnings }] of getNodeStates()) {
    if (error) errors.push({ nodeId, message: error, isError: true });
    for (const message of result.warnings) {
      if (!dismissedWarnings.has(message)) warnings.push({ nodeId, message, isError: false });
    }
  }
  return [...errors, ...warnings];
}

function renderNotifications() {
  const previousCards = cardsByKey;
  cardsByKey = new Map();
  for (const notification of listNotifications()) {
    const key = JSON.stringify(notification);
    const card = previousCards.get(key) ?? createCard(notification);
    const heading = card.querySelector("strong");
    const title = resolveNodePath(notification.nodeId).map((node) => node.title).join(" › ");
    if (title && title !== heading.textContent) heading.textContent = title;
    cardsByKey.set(key, card);
  }
  syncChildren(container, [...cardsByKey.values()]);
}

app.registerExtension({
  name: "LayoutControl.Notices",
  setup() {
    loadStylesheet(new URL("notifications.css", import.meta.url));
    document.body.append(container);
    addMessageListener(renderNotifications);
    addNavigationListener(renderNotifications);
  },
});
