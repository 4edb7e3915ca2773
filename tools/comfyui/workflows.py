"""Loads the workflow templates in API format, and retargets them to the toy models."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from ..paths import ROOT, TOY_ADAPTER, TOY_UNET

type Workflow = dict[str, Any]

TOY_TEMPLATE = "small_model"
TOY_PHRASES = ("red circle", "blue square", "green triangle", "yellow cross", "purple circle")
TOY_INPUTS = {"ckpt_name": TOY_UNET.name, "adapter_name": TOY_ADAPTER.name, "cfg": 3.0, "resolution": 256}
IMAGE_SIZE_NODE_TYPES = ("LayoutControlEditor", "EmptyLatentImage")


def load_template(name: str) -> Workflow:
    return dict(json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_bytes()))


@cache
def find_template_files() -> dict[str, Path]:
    """Return the files that ComfyUI lists as templates, in order, keyed by the name of each one's API file."""
    paths = sorted((ROOT / "workflows").glob("*.json"))
    return {Path(json.loads(path.read_bytes())["extra"]["api_file"]).stem: path for path in paths}


def find_nodes(workflow: Workflow, node_type: str) -> Workflow:
    """Return the nodes whose `class_type` is `node_type`, keyed by node id."""
    return {node_id: node for node_id, node in workflow.items() if node["class_type"] == node_type}


def set_inputs(workflow: Workflow, node_types: tuple[str, ...] = (), /, **values: Any) -> Workflow:
    """Set widget `values` in place, on all nodes or only those of `node_types`. Linked inputs are not changed."""
    for node in workflow.values():
        if not node_types or node["class_type"] in node_types:
            widget_names = [name for name, value in node["inputs"].items() if not isinstance(value, list)]
            node["inputs"].update({name: values[name] for name in widget_names if name in values})
    return workflow


def retarget_to_toy_model(workflow: Workflow) -> Workflow:
    """Select the toy UNet and its adapter in place, at 256 x 256 px and with phrases from their vocabulary."""
    for editor in find_nodes(workflow, "LayoutControlEditor").values():
        layout = json.loads(editor["inputs"]["layout"])
        for region, phrase in zip(layout["regions"], TOY_PHRASES, strict=False):
            region["phrase"] = phrase
        editor["inputs"]["layout"] = json.dumps(layout)
    set_inputs(workflow, **TOY_INPUTS)
    return set_inputs(workflow, IMAGE_SIZE_NODE_TYPES, width=256, height=256)
