"""The scale benchmark's rows: graphs in ComfyUI's API format, and requests to the editor's routes."""

import json
from typing import Any, NamedTuple

import nodes
from layout_control.layout.editor.state import BASE_KEY
from layout_control.layout.formats.named.layout_json import serialize_layout
from layout_control.layout.regions import Layout

from ...comfyui.workflows import Workflow
from ...paths import TOY_UNET
from .inputs import COCO_FILENAME, DATASET_NAME, IMAGE_SIDE, TABLE_FILENAME, edit_layout

STEPS = 2
SAMPLING_RESOLUTION = 512
TRAINING_RESOLUTION = 256

# Links to the outputs of `create_setup_nodes`.
LAYOUT = ["layout", 0]
EDITED_LAYOUT = ["edited_layout", 0]
CHANGED_SOURCE = ["changed_source", 0]
IMAGES = ["images", 0]
DETECTIONS = ["detections", 0]
MODEL = ["checkpoint", 0]
CLIP = ["checkpoint", 1]
VAE = ["checkpoint", 2]
CROP_INPUTS: dict[str, Any] = {"layout": LAYOUT, "image": IMAGES, "resolution": SAMPLING_RESOLUTION}


class GraphWorkload(NamedTuple):
    timed_nodes: Workflow
    """The last node is the graph's output. A link to any other key refers to a setup node, which is not timed."""
    unique_input: str = "run"
    """The input that gets a new value in each run, which invalidates ComfyUI's cache.

    The default is an input of no node: ComfyUI does not pass it on, but includes it in the cache key.
    """


class RouteWorkload(NamedTuple):
    route: str
    files: dict[str, str]
    """The contents of the multipart form's files, by field name."""


def create_setup_nodes(layout: Layout) -> Workflow:
    """Return the nodes that supply the workloads' inputs. They require the files of `write_input_files`."""
    prompt = ", ".join(f"a {region.phrase}" for region in layout[::2]) + " on a white background"
    return {
        "layout": _create_node("LayoutControlEditor", layout=serialize_layout(layout)),
        "edited_layout": _create_node("LayoutControlEditor", layout=serialize_layout(edit_layout(layout))),
        "changed_source": _create_node("LayoutControlEditor", layout=serialize_layout(layout[1:])),
        "images": {"class_type": "ScaleSource", "inputs": {"name": "images"}},
        "detections": {"class_type": "ScaleSource", "inputs": {"name": "detections"}},
        "crops": _create_node("LayoutControlCropRegions", **CROP_INPUTS),
        "checkpoint": _create_node("CheckpointLoaderSimple", ckpt_name=TOY_UNET.name),
        "positive": _create_node("LayoutControlTextEncode", clip=CLIP, layout=LAYOUT, text=prompt),
        "negative": _create_node("CLIPTextEncode", clip=CLIP, text=""),
        "latent": _create_node("EmptyLatentImage", width=SAMPLING_RESOLUTION, height=SAMPLING_RESOLUTION),
    }


def create_workloads(layout: Layout, coco_json: str) -> dict[str, GraphWorkload | RouteWorkload]:
    """Return the workloads by row name."""
    image_size: dict[str, Any] = {"width": IMAGE_SIDE, "height": IMAGE_SIDE}
    sampler_inputs: dict[str, Any] = {
        "positive": ["positive", 0],
        "negative": ["negative", 0],
        "latent_image": ["latent", 0],
        "steps": STEPS,
        "sampler_name": "euler",
        "scheduler": "normal",
    }
    edited_state = json.loads(serialize_layout(edit_layout(layout)))
    edited_state["extra"] = {BASE_KEY: json.loads(serialize_layout(layout))["regions"]}
    return {
        "Layout Editor, edits on a changed source": _create_node_workload(
            "LayoutControlEditor", layout=json.dumps(edited_state), start_from=CHANGED_SOURCE, **image_size
        ),
        "The editor opens a COCO file": RouteWorkload("/layout_control/read", {"layout": coco_json}),
        "Layout Import, all of COCO as boxes": _create_node_workload(
            "LayoutControlImport", text="", file=COCO_FILENAME, index=-1, polygons_as_boxes=True
        ),
        "Layout Import, all scenes of a table": _create_node_workload(
            "LayoutControlImport", text="", file=TABLE_FILENAME, index=-1
        ),
        "Layout Export": _create_node_workload("LayoutControlExport", layout=LAYOUT, **image_size),
        "Layout Preview, on the batch": _create_node_workload("LayoutControlPreview", layout=LAYOUT, image=IMAGES),
        "Layout Edit Mask": _create_node_workload(
            "LayoutControlEditMask", before=LAYOUT, after=EDITED_LAYOUT, **image_size
        ),
        "Layout Fit": _create_node_workload("LayoutControlFit", layout=LAYOUT, width=IMAGE_SIDE),
        "Crop Regions, on the batch": _create_node_workload("LayoutControlCropRegions", **CROP_INPUTS),
        "Paste Regions, on the batch": _create_node_workload(
            "LayoutControlPasteRegions", image=IMAGES, crops=["crops", 0], placements=["crops", 3]
        ),
        "Layout Check, boxes for the batch": _create_node_workload(
            "LayoutControlCheck", layout=LAYOUT, images=IMAGES, boxes=DETECTIONS
        ),
        "Layout Save Dataset": _create_node_workload(
            "LayoutControlSaveDataset", unique_input="folder", layout=LAYOUT, images=IMAGES
        ),
        "KSampler alone": _create_node_workload("KSampler", model=MODEL, **sampler_inputs),
        "Layout Apply, sampled": GraphWorkload(
            {
                "apply": _create_node("LayoutControlApply", model=MODEL),
                "sampler": _create_node("KSampler", model=["apply", 0], **sampler_inputs),
            }
        ),
        "BoxDiff Sampler, `strict`": _create_node_workload(
            "BoxDiffSampler", model=MODEL, method="strict", **sampler_inputs
        ),
        "Train LayoutDiffuse Adapter": _create_node_workload(
            "LayoutDiffuseTrain",
            unique_input="name",
            model=MODEL,
            clip=CLIP,
            vae=VAE,
            folder=DATASET_NAME,
            resolution=TRAINING_RESOLUTION,
            steps=STEPS,
            batch_size=1,
        ),
    }


def _create_node(class_type: str, /, **inputs: Any) -> dict[str, Any]:
    """Return a node in API format, with defaults for the required inputs that `inputs` omits."""
    required_inputs = nodes.NODE_CLASS_MAPPINGS[class_type].INPUT_TYPES()["required"]
    defaults = {
        name: spec[1]["default"] for name, spec in required_inputs.items() if len(spec) > 1 and "default" in spec[1]
    }
    return {"class_type": class_type, "inputs": defaults | inputs}


def _create_node_workload(class_type: str, /, *, unique_input: str = "run", **inputs: Any) -> GraphWorkload:
    return GraphWorkload({"timed": _create_node(class_type, **inputs)}, unique_input)
