"""Layout Export's outputs in ComfyUI's own prompt builders, segmentation nodes and layer nodes."""

import importlib
import random
from dataclasses import replace
from types import SimpleNamespace

import comfy.model_management
import pytest
import torch
from helpers.annotation_files import run_import
from helpers.layouts import PHRASES
from layout_control.layout.regions import Box, Layout, Region

from tools.comfyui.in_process import call_node

SIZE = {"width": 320, "height": 200}
STALL = Layout(
    (
        Region("slate", Box(0.25, 0.1, 0.75, 0.45), prompt='a "rustic" [1: slate]', text='the "best"\nPLUMS', depth=1),
        Region("lamp", Box(0, 0, 0.1, 0.1), strength=0),
        Region("basket", Box(0.125, 0.35, 0.6, 0.9), prompt="a basket,\nfull of plums", depth=2),
    ),
    "a market stall with [3: a basket], at dawn",
)


def execute_core_node(module_name, class_name, **inputs):
    """Return the node's outputs. Skip the test if this version of ComfyUI does not have the node."""
    module_path = f"comfy_extras.nodes_{module_name}"
    module = importlib.util.find_spec(module_path) and importlib.import_module(module_path)
    if not hasattr(module, class_name):
        pytest.skip(f"This version of ComfyUI has no {class_name}.")
    return getattr(module, class_name).execute(**inputs).args


def export_layout(layout, **inputs):
    outputs = call_node("LayoutControlExport", layout=layout, **inputs)
    return SimpleNamespace(**dict(zip(("elements", "caption", "boxes", "layer_boxes"), outputs[2:], strict=True)))


def build_ideogram_prompt(caption, elements):
    inputs = {"element": elements, "style": {"style": "none"}, "background": caption, "high_level_description": caption}
    (prompt,) = execute_core_node("json_prompt", "BuildJsonPromptIdeogram", **inputs)
    return execute_core_node("string", "ConvertDictionaryToString", dictionary=prompt)[0]


def build_flux_prompt(caption, elements):
    return execute_core_node("flux", "Flux3LayoutPrompt", prompt=caption, element=elements)[0]


def build_moss_prompt(caption, elements):
    return execute_core_node("moss_image", "MOSSImageLayoutPrompt", prompt=caption, element=elements, **SIZE)[0]


@pytest.fixture(params=[build_ideogram_prompt, build_flux_prompt, build_moss_prompt])
def round_trip_layout(request):
    """A function that exports a layout, builds a box prompt from it, and returns that prompt's imported layout."""

    def run_round_trip(layout):
        exported = export_layout(layout)
        size = SIZE if request.param is build_moss_prompt else {}
        result = run_import(request.param(exported.caption, exported.elements), **size)
        assert result.warnings == []
        return result.images[0].layout

    return run_round_trip


def test_box_prompt_keeps_caption_prompts_lettering_and_depth_order(round_trip_layout):
    slate, _, basket = STALL
    assert round_trip_layout(STALL) == Layout(
        (replace(basket, phrase="a basket, full of plums"), replace(slate, phrase='a "rustic" slate', prompt="")),
        "a market stall with a basket, at dawn",
    )


def test_box_prompt_round_trips_random_text_and_adjacent_boxes(round_trip_layout):
    rng = random.Random(0)
    for _ in range(60):
        edges = [0, *(edge / 1000 for edge in sorted(rng.sample(range(50, 1000, 37), rng.randint(0, 4)))), 1]
        regions = (
            Region(rng.choice(PHRASES), Box(x0, 0.25, x1, 0.5), text=rng.choice(["", "42", " A ", '12" PIE', *PHRASES]))
            for x0, x1 in zip(edges, edges[1:], strict=False)
        )
        expected = Layout(tuple(regions), rng.choice(["", "1984", "{a|b}", "[2024: a year]", *PHRASES]))
        actual = round_trip_layout(expected)
        assert actual.caption == expected.caption
        for actual_region, expected_region in zip(actual, expected, strict=True):
            assert replace(actual_region, shape=expected_region.shape) == expected_region
            assert actual_region.shape.corners == pytest.approx(expected_region.shape.corners, abs=1 / SIZE["width"])


def test_elements_equal_those_of_create_bounding_boxes():
    exported = export_layout(STALL, **SIZE)
    elements = call_node("CreateBoundingBoxes", **SIZE, editor_state=exported.boxes[0])[2]
    assert [list(element.items()) for element in elements] == [list(element.items()) for element in exported.elements]


def test_bounding_boxes_round_trip_through_from_boxes():
    slate, _, basket = STALL
    boxes = export_layout(STALL, image=torch.zeros(2, SIZE["height"], SIZE["width"], 3)).boxes
    layout = call_node("LayoutControlFromBoxes", boxes=boxes, phrases="", index=1, **SIZE)
    assert layout.regions == (basket, replace(slate, prompt='a "rustic" slate'))


@pytest.fixture
def image():
    """The values have 8 bits, as those of the compositor do."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (1, SIZE["height"], SIZE["width"], 3), generator=generator) / 255


def test_bounding_boxes_crop_and_label_each_image_of_batch(image):
    layout = Layout((Region("dog", Box(0.2, 0.1, 0.6, 0.6)),))
    images = torch.cat([image, 1 - image])
    inputs = {"image": images, "bboxes": export_layout(layout, image=images).boxes}
    (crops,) = execute_core_node("sdpose", "CropByBBoxes", **inputs, output_width=128, output_height=100, padding=0)
    assert torch.equal(crops, images[:, 20:120, 64:192])
    (drawn,) = execute_core_node("rtdetr", "DrawBBoxes", **inputs | {"image": torch.zeros_like(images)})
    assert drawn[:, 70, 64].any(-1).all() and not drawn[:, 70, 128].any()


def segment_boxes(image, boxes, monkeypatch):
    """Return the masks of the SAM3 Detect node, with a network that segments exactly the box that it is given."""

    def forward_segment(frame, box_inputs):
        (x0, y0), (x1, y1) = box_inputs[0]
        y, x = torch.arange(frame.shape[2])[:, None] + 0.5, torch.arange(frame.shape[3]) + 0.5
        return torch.where((x0 < x) & (x < x1) & (y0 < y) & (y < y1), 1.0, -1.0)[None, None]

    monkeypatch.setattr(comfy.model_management, "load_model_gpu", lambda _: None)
    network = SimpleNamespace(forward_segment=forward_segment)
    model = SimpleNamespace(model=SimpleNamespace(diffusion_model=network, get_dtype=lambda: torch.float32))
    inputs = {"model": model, "image": image, "bboxes": boxes, "refine_iterations": 0, "individual_masks": True}
    return execute_core_node("sam3", "SAM3_Detect", **inputs)[0]


@pytest.fixture
def expected_masks():
    """The basket's mask and the slate's."""
    masks = torch.zeros(2, SIZE["height"], SIZE["width"])
    masks[0, 70:180, 40:192] = masks[1, 20:90, 80:240] = 1
    return masks


def test_bounding_boxes_give_one_sam3_mask_per_enabled_region(image, expected_masks, monkeypatch):
    assert torch.equal(segment_boxes(image, export_layout(STALL, image=image).boxes, monkeypatch), expected_masks)
    assert not len(segment_boxes(image, export_layout(Layout(), image=image).boxes, monkeypatch))


def test_layer_boxes_give_one_named_layer_per_object_at_its_position(image, expected_masks):
    (background,) = execute_core_node("compositor", "AddLayer", image=torch.zeros_like(image), name="background")
    (transparency,) = execute_core_node("mask", "InvertMask", mask=expected_masks)
    (cutouts,) = execute_core_node("compositing", "JoinImageWithAlpha", image=image, alpha=transparency)
    boxes = export_layout(STALL, image=image).layer_boxes
    (layers,) = execute_core_node(
        "compositor", "LayersFromBoundingBoxes", image=cutouts, bboxes=boxes, layers=background
    )
    assert [(layer["name"], layer["z_index"]) for layer in layers["layers"]] == [
        ("background", 0),
        ("basket", 1),
        ("slate", 2),
    ]
    composite, _ = execute_core_node("compositor", "ImageCompositor", layers=layers)
    assert torch.allclose(composite, image * expected_masks.amax(0)[..., None], atol=1e-4)
