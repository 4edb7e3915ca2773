// Registers the widget of the Layout Editor node.

import { app } from "../../../scripts/app.js";
import {
  DEFAULT_NODE_SIZE,
  addEditorWidget,
  enablePromotedEditors,
  installEditorListeners,
} from "../comfyui/editor_widget.js";
import { trackEditorResults } from "../comfyui/execution_results.js";
import { EDITOR_NODE_TYPE } from "../comfyui/graph_traversal.js";
import { linkSizeToSource } from "../comfyui/input_resolution.js";
import { isGraphLoading } from "../comfyui/navigation_events.js";
import { loadStylesheet } from "../shared/dom.js";

function initializeEditorNode(node) {
  node.setSize(DEFAULT_NODE_SIZE);
  const { onConnectionsChange } = node;
  node.onConnectionsChange = function (...args) {
    const [, , isConnected, , slot] = args;
    const isNewSource = isConnected && slot?.name === "start_from" && !app.configuringGraph && !isGraphLoading();
    // The graph is still being changed, and a paste may link `width` and `height` next.
    if (isNewSource) queueMicrotask(() => this.graph && linkSizeToSource(this));
    return onConnectionsChange?.apply(this, args);
  };
}

app.registerExtension({
  name: "LayoutControl.Editor",
  init() {
    loadStylesheet(new URL("../editor/editor.css", import.meta.url));
  },
  setup() {
    trackEditorResults();
    installEditorListeners();
  },
  getCustomWidgets: () => ({
    LAYOUT_CONTROL_EDITOR: (node, name, [, options]) => ({
      widget: addEditorWidget(node, name, { value: options.default }),
    }),
  }),
  nodeCreated(node) {
    if (node.comfyClass === EDITOR_NODE_TYPE) initializeEditorNode(node);
    if (node.subgraph) enablePromotedEditors(node);
  },
});
