// Shows the report and the images of a node's last run. The report is in a text area that no workflow saves.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { findWidget, getExecutionId, getSubgraphPath, listGraphs } from "../comfyui/graph_traversal.js";
import { addNavigationListener, isGraphLoading } from "../comfyui/navigation_events.js";
import { addMessageListener, getNodeStates } from "../comfyui/node_messages.js";
import { formatCodeSpans } from "../shared/code_spans.js";

const WIDGET_NAME = "report";
const LABELS = {
  LayoutControlTextEncode: "After a run: the words matched to each region",
  LayoutControlImport: "After a run: the detected format and assumptions",
  LayoutControlCheck: "After a run: missing, misplaced or extra objects",
  LayoutControlSaveDataset: "After a run: the saved files",
  LayoutDiffuseTrain: "After a run: the training summary and skipped data",
};
/** For a node without output in a successful run. ComfyUI skips the nodes after a Layout Check that keeps no image. */
const SKIPPED_REPORTS = {
  LayoutControlCheck: "Nothing was checked: no image reached this node in the last run.",
  LayoutControlSaveDataset: "Nothing was saved: no image reached this node in the last run.",
};
const MIN_HEIGHT = 70;
const MAX_HEIGHT = 130;
/** Layout Check reports several lines per image, so its report gets the height that `skip` does not need. */
const CHECK_MIN_HEIGHT = 220;

function formatReport(nodeType, { result, status }) {
  if (!result.output) return (status === "succeeded" && SKIPPED_REPORTS[nodeType]) || "";
  const text = result.output.text?.join("\n") ?? "";
  // Text Encode's report is the user's prompt.
  return nodeType === "LayoutControlTextEncode" ? text : formatCodeSpans(text, (name) => `“${name}”`).join("");
}

/** Replaces the frontend's previews for `node` if they are of another run. No extension point clears them. */
function syncImagePreviews(node, nodeId, output) {
  const locatorId = node.graph.isRootGraph ? String(node.id) : `${node.graph.id}:${node.id}`;
  const images = output?.images ?? [];
  const serializeFileNames = (files = []) => JSON.stringify(files.map(({ filename }) => filename));
  if (serializeFileNames(app.nodeOutputs[locatorId]?.images) === serializeFileNames(images)) return;
  node.imgs = undefined;
  app.nodeOutputs[locatorId] = { ...output, images };
  // Under Nodes 2.0, frontend 1.47 observes only the event, and later ones only the assignment.
  api.dispatchCustomEvent("executed", { node: nodeId, display_node: nodeId, output: { ...output, images } });
  app.canvas.setDirty(true);
}

function renderReports() {
  if (isGraphLoading()) return;
  const states = getNodeStates();
  for (const graph of listGraphs()) {
    const nodes = graph.nodes.filter(({ comfyClass }) => comfyClass in LABELS);
    const subgraphPath = nodes.length ? getSubgraphPath(graph) : [];
    // A subgraph definition may have no instance.
    if (!graph.isRootGraph && !subgraphPath.length) continue;
    for (const node of nodes) {
      const nodeId = getExecutionId([...subgraphPath, node]);
      const state = states.get(nodeId);
      const value = state ? formatReport(node.comfyClass, state) : "";
      // Frontend 1.47 shares a widget's state, including its label, between workflows in API format.
      Object.assign(findWidget(node, WIDGET_NAME), { label: LABELS[node.comfyClass], value });
      if (state && state.status !== "running") syncImagePreviews(node, nodeId, state.result.output);
    }
  }
}

function addReportWidget(node, label) {
  const { widget } = app.widgets.STRING(node, WIDGET_NAME, ["STRING", { multiline: true, placeholder: label }], app);
  const isCheck = node.comfyClass === "LayoutControlCheck";
  const skipWidget = isCheck && findWidget(node, "skip");
  if (skipWidget) skipWidget.options.getMaxHeight = () => MIN_HEIGHT;
  Object.assign(widget, { serialize: false, label });
  Object.assign(widget.options, {
    serialize: false,
    read_only: true,
    hideInPanel: true,
    getMinHeight: () => (isCheck ? CHECK_MIN_HEIGHT : MIN_HEIGHT),
    getMaxHeight: () => (isCheck ? undefined : MAX_HEIGHT),
  });
  Object.assign(widget.element, { readOnly: true, ariaLabel: label, spellcheck: false });
  widget.element.style.opacity = 0.75;
  node.expandToFitContent();
}

app.registerExtension({
  name: "LayoutControl.Reports",
  setup() {
    addMessageListener(renderReports);
    addNavigationListener(renderReports);
  },
  nodeCreated(node) {
    if (node.comfyClass in LABELS) addReportWidget(node, LABELS[node.comfyClass]);
  },
});
