"""Loads a template with only its model files, phrases and size changed, and measures where its objects are drawn."""

import json
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from layout_control.layout.formats import read_layout
from layout_control.layout.geometry.rasterization import rasterize_guidance_area
from layout_control.layout.regions import Box, Region, build_layout
from scipy import ndimage

from docs.queue_layouts import request_json
from tools.comfyui.workflows import find_nodes, load_template, set_inputs
from tools.paths import ROOT, TOY_ADAPTER, TOY_FLUX, TOY_UNET, get_toy_lora_path
from tools.toy_models.lora.textures import TEXTURES
from tools.toy_models.shapes import COLORS, SceneObject, render_silhouette
from tools.toy_models.unet.detector import PALETTE
from tools.toy_models.unet.scenes import MAX_SIDE

TEMPLATES = sorted(path.stem for path in (ROOT / "workflows" / "api").glob("*.json"))
"""Includes the variants that exist only in API format."""
RED_CIRCLE, BLUE_SQUARE, GREEN_TRIANGLE = "red circle", "blue square", "green triangle"
BACKGROUND = "white background"
"""The phrase for regions such as sky and grass, which the toy model cannot draw. Its adapter must skip them."""
DEFAULT_PHRASES = (RED_CIRCLE, BLUE_SQUARE)
PHRASE_OVERRIDES = {
    "boxdiff_aurora": (BACKGROUND, BACKGROUND, BACKGROUND, BACKGROUND, RED_CIRCLE),
    "boxdiff_import": (RED_CIRCLE, BLUE_SQUARE, GREEN_TRIANGLE),
    "layoutdiffuse_apply": (BACKGROUND, BACKGROUND, RED_CIRCLE, BLUE_SQUARE),
    "layoutdiffuse_edit": (BACKGROUND, BACKGROUND, RED_CIRCLE, BLUE_SQUARE),
    "move_object": (BACKGROUND, BACKGROUND, RED_CIRCLE, BLUE_SQUARE),
    "two_characters_sdxl": (RED_CIRCLE, "blue circle"),
}
"""By template name, one phrase per region in order."""
PROMPT_OVERRIDES = {
    "two_characters_sdxl": "two circles on a white background",
    "layoutdiffuse_train": f"{RED_CIRCLE}, {BLUE_SQUARE}",
}
TOY_FLUX_PROMPT = "a grey sky and beige ground"
TOY_MODEL_FILES = {"ckpt_name": TOY_UNET.name, "adapter_name": TOY_ADAPTER.name, "gligen_name": "seeded.safetensors"}
SHORT_SIDE_PIXELS = 256
SIZE_NODE_TYPES = ("LayoutControlEditor", "LayoutControlInstruction", "EmptyLatentImage")
TEXT_GENERATOR = "TextGenerateV2"
TOY_REPLY = """Here is the layout:
```json
{"version": 3, "caption": "a grey sky and beige ground", "regions": [
  {"phrase": "red circle", "prompt": "a red circle", "box": [0.08, 0.06, 0.46, 0.48]},
  {"phrase": "blue square", "prompt": "a blue square", "box": [0.52, 0.44, 0.94, 0.92]}
]}
```"""
"""Replaces the output of `TEXT_GENERATOR`, because the toy models have no language model."""
CHECKPOINT_OUTPUT_INDICES = {"UNETLoader": 0, "DualCLIPLoader": 1, "CLIPLoader": 1, "VAELoader": 2}
"""For each loader node of a DiT template, the output of the toy Flux's checkpoint loader that replaces it."""
TOY_NODE_REPLACEMENTS = {
    "EmptyHunyuanLatentVideo": ("EmptyLatentImage", ("width", "height", "batch_size")),
    "ModelSamplingSD3": ("ModelSamplingAuraFlow", ("model", "shift")),  # Flux's timesteps end at 1, not at 1000.
    "SaveWEBM": ("SaveImage", ("images", "filename_prefix")),
}
"""The type that replaces each of Wan's nodes for the toy Flux, and the inputs that it keeps."""
TEMPLATE_COMFYUI_VERSION = (0, 50)
"""From this version on, ComfyUI must have every template's nodes."""


@cache
def fetch_node_definitions(address):
    return request_json(f"{address}/api/object_info")


def skip_if_nodes_are_missing(address, workflow):
    """Skip the test if `workflow` has node types that were added after the server's version of ComfyUI."""
    if missing_types := {node["class_type"] for node in workflow.values()} - fetch_node_definitions(address).keys():
        version = request_json(f"{address}/api/system_stats")["system"]["comfyui_version"]
        assert tuple(map(int, version.split(".")[:2])) < TEMPLATE_COMFYUI_VERSION, missing_types
        pytest.skip(f"ComfyUI {version} has no {', '.join(sorted(missing_types))}.")


def get_node_inputs(workflow, node_type):
    """Return the mutable `inputs` of each node of this type."""
    return [node["inputs"] for node in workflow.values() if node["class_type"] == node_type]


def is_dit_workflow(workflow):
    return bool(get_node_inputs(workflow, "VAELoader"))


def get_final_layout(workflow):
    """Return the layout of the image that the workflow samples last."""
    if replies := get_node_inputs(workflow, "PrimitiveStringMultiline"):
        return read_layout(replies[0]["value"]).layout
    if editors := get_node_inputs(workflow, "LayoutControlEditor"):
        return read_layout(editors[-1]["layout"]).layout
    (import_inputs,) = get_node_inputs(workflow, "LayoutControlImport")
    (box_inputs,) = get_node_inputs(workflow, "LayoutControlBox")
    x, y = box_inputs["x"], box_inputs["y"]
    box = Box(x, y, x + box_inputs["width"], y + box_inputs["height"])
    return build_layout([*read_layout(import_inputs["text"]).layout, Region(box_inputs["phrase"], box)])


def load_toy_template(name):
    """Return the template in API format, for the toy UNet or the toy Flux. Its sampler settings are unchanged."""
    workflow = set_inputs(load_template(name), **TOY_MODEL_FILES)
    for node in find_nodes(workflow, TEXT_GENERATOR).values():
        node.update(class_type="PrimitiveStringMultiline", inputs={"value": TOY_REPLY})
    for node_type, (toy_node_type, input_names) in TOY_NODE_REPLACEMENTS.items():
        for node in find_nodes(workflow, node_type).values():
            node.update(class_type=toy_node_type, inputs={key: node["inputs"][key] for key in input_names})
    is_dit = is_dit_workflow(workflow)
    phrases = PHRASE_OVERRIDES.get(name, DEFAULT_PHRASES)
    replacements = dict(zip((region.phrase for region in get_final_layout(workflow)), phrases, strict=True))
    prompt = TOY_FLUX_PROMPT if is_dit else PROMPT_OVERRIDES.get(name, _create_prompt(phrases))
    for node in workflow.values():
        _replace_text_inputs(node, replacements, prompt)
        _reduce_resolution(node)
    for inputs, texture in zip(get_node_inputs(workflow, "LayoutControlRegionLoRA"), TEXTURES, strict=False):
        inputs["lora_name"] = get_toy_lora_path("flux" if is_dit else "unet", texture).name
    return _substitute_toy_flux(workflow) if is_dit else workflow


def _create_prompt(phrases):
    objects = " and ".join(f"a {phrase}" for phrase in phrases if phrase != BACKGROUND)
    return f"{objects} on a {BACKGROUND}"


def _substitute_toy_flux(workflow):
    """Return the workflow with one checkpoint loader in place of its model, text encoder and VAE loaders."""
    output_indices = {
        node_id: CHECKPOINT_OUTPUT_INDICES[node["class_type"]]
        for node_id, node in workflow.items()
        if node["class_type"] in CHECKPOINT_OUTPUT_INDICES
    }
    for node in workflow.values():
        for name, value in node["inputs"].items():
            if isinstance(value, list) and value[0] in output_indices:
                node["inputs"][name] = ["flux", output_indices[value[0]]]
    loader = {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": TOY_FLUX.name}}
    return {node_id: node for node_id, node in workflow.items() if node_id not in output_indices} | {"flux": loader}


def _replace_text_inputs(node, replacements, prompt):
    """`replacements` maps each of the template's phrases to the toy model's."""
    node_type, inputs = node["class_type"], node["inputs"]
    if node_type == "LayoutControlEditor":
        layout = json.loads(inputs["layout"])
        for region in layout["regions"] + layout.get("extra", {}).get("start_from", []):
            region["phrase"] = replacements[region["phrase"]]
            region.pop("text", None)
            if "prompt" in region:
                region["prompt"] = f"a {region['phrase']}"
        inputs["layout"] = json.dumps(layout)
    elif node_type == "LayoutControlImport" and isinstance(inputs["text"], str):
        for phrase, replacement in replacements.items():
            inputs["text"] = inputs["text"].replace(phrase, replacement)
    elif (
        node_type in ("LayoutControlBox", "LayoutControlRegionLoRA")
        or node_type == "LayoutControlRegionImage"
        and inputs["phrase"]
    ):
        inputs["phrase"] = replacements[inputs["phrase"]]
    elif node_type == "LayoutDiffuseApply":
        inputs["skip"] = "\n".join([BACKGROUND, *(replacements[phrase] for phrase in inputs["skip"].splitlines())])
    elif node_type.endswith("TextEncode") and isinstance(inputs["text"], str) and inputs["text"]:
        inputs["text"] = "" if node["_meta"]["title"] == "Negative prompt" else prompt


def _reduce_resolution(node):
    node_type, inputs = node["class_type"], node["inputs"]
    if node_type == "LayoutDiffuseTrain":
        inputs["resolution"] = SHORT_SIDE_PIXELS
    elif node_type in SIZE_NODE_TYPES and isinstance(inputs["width"], int):
        scale = SHORT_SIDE_PIXELS / min(inputs["width"], inputs["height"])
        inputs.update({side: 64 * round(inputs[side] * scale / 64) for side in ("width", "height")})


class PlacementMetrics(NamedTuple):
    inside_fraction: float
    """The fraction of the pixels of the object's color that are inside its region."""
    fill_ratio: float
    """The number of those pixels, over the area of the largest such shape that fits and that the toy model can draw."""


def measure_placements(pixels, layout, palette=PALETTE):
    """Return the `PlacementMetrics` of each object, by phrase. `pixels` has shape (height, width, 3).

    Objects are segmented by color. `detect_shapes` would reject a circle that is stretched to fill an elongated box.
    """
    color_indices = ((pixels[..., None, :].astype(np.float32) - palette) ** 2).sum(-1).argmin(-1)
    metrics = {}
    for region in layout:
        if region.phrase == BACKGROUND:
            continue
        color, shape_name = region.phrase.split()
        object_mask = color_indices == list(COLORS).index(color)
        region_mask = rasterize_guidance_area(region.shape, *color_indices.shape)
        side = min(2 * int(ndimage.distance_transform_cdt(np.pad(region_mask, 1)).max()), MAX_SIDE[1])
        max_area = np.count_nonzero(render_silhouette(SceneObject(shape_name, color, (0, 0, side, side)), (side, side)))
        inside_area = np.count_nonzero(object_mask & region_mask)
        metrics[region.phrase] = PlacementMetrics(
            inside_fraction=inside_area / max(np.count_nonzero(object_mask), 1), fill_ratio=inside_area / max_area
        )
    return metrics


def substitute_toy_detector(workflow):
    """Replace RT-DETR and its loader with the toy model's detector node, in place, and return `workflow`."""
    (detector,) = (node for node in workflow.values() if node["class_type"] == "RTDETR_detect")
    del workflow[detector["inputs"]["model"][0]]
    detector.update(class_type="SmallShapeFinder", inputs={"image": detector["inputs"]["image"]})
    return workflow


def create_dataset_workflow(megapixels=0, **inputs):
    """Return `labelled_dataset` for the toy model. `megapixels=0` keeps each layout's size, which suits most tests."""
    workflow = substitute_toy_detector(load_template("labelled_dataset"))
    return set_inputs(workflow, **TOY_MODEL_FILES, cfg=3, megapixels=megapixels, **inputs)
