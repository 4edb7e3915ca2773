// Shows a clearer label for a combo value that saved workflows depend on.

import { app } from "../../../scripts/app.js";
import { findWidget } from "../comfyui/graph_traversal.js";

const LABELS = new Map([["fail if the layout has their kind", "fail on duplicates"]]);

app.registerExtension({
  name: "LayoutControl.OptionLabels",
  nodeCreated(node) {
    if (node.comfyClass !== "LayoutControlCheck") return;
    findWidget(node, "extra_things").options.getOptionLabel = (value) => LABELS.get(value) ?? value;
  },
});
