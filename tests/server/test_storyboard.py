"""A storyboard from one spreadsheet, and the detailer's lists, on a real server."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from helpers.templates import get_node_inputs, load_toy_template, measure_placements
from layout_control.layout.regions import Box, Region
from PIL import Image
from scipy import ndimage

from docs.queue_layouts import download_images, queue_prompt, wait_for_history_entry
from tools.comfyui.workflows import find_nodes, set_inputs
from tools.paths import ROOT
from tools.toy_models.shapes import COLORS
from tools.toy_models.unet.detector import PALETTE

CIRCLE, SQUARE = "red circle", "blue square"
FRAMES = [
    (256, {CIRCLE: Box(0.05, 0.1, 0.45, 0.5), SQUARE: Box(0.55, 0.5, 0.95, 0.9)}),
    (256, {SQUARE: Box(0.05, 0.05, 0.4, 0.4), CIRCLE: Box(0.5, 0.45, 0.95, 0.9)}),
    (256, {CIRCLE: Box(0.3, 0.3, 0.7, 0.7)}),
    (320, {SQUARE: Box(0.05, 0.5, 0.37, 0.9), CIRCLE: Box(0.6, 0.1, 0.92, 0.5)}),
]
"""Each frame's width and boxes."""
TABLE = "scene,caption,phrase,x0,y0,x1,y1,width,height\n" + "\n".join(
    f"frame{number},a {' and a '.join(boxes)} on a white background,{phrase},{str(box.corners)[1:-1]},{width},256"
    for number, (width, boxes) in enumerate(FRAMES, 1)
    for phrase, box in boxes.items()
)


def create_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def run_workflow(server, workflow):
    """Return the saved images and the history entry."""
    entry = wait_for_history_entry(server.address, queue_prompt(server.address, workflow))
    png_files = download_images(server.address, entry["outputs"])
    return [np.asarray(Image.open(io.BytesIO(png_bytes))) for png_bytes in png_files], entry


def get_center(image, box):
    """Return the middle half of `box` in each dimension, as floats."""
    height, width, _ = image.shape
    x_margin, y_margin = box.width / 4, box.height / 4
    rows = slice(round((box.y0 + y_margin) * height), round((box.y1 - y_margin) * height))
    return image[rows, round((box.x0 + x_margin) * width) : round((box.x1 - x_margin) * width)].astype(float)


def measure_stripe_contrast(image, box):
    """Return the variation between rows minus that between columns, which is near 0 for dots and for no texture."""
    brightness = get_center(image, box).max(-1)
    return brightness.mean(1).std() - brightness.mean(0).std()


def count_color_pixels(image, color):
    """Erosion discards the thin strips where a blurred edge passes through other palette colors."""
    color_indices = ((image[..., None, :] - PALETTE) ** 2).sum(-1).argmin(-1)
    return np.count_nonzero(ndimage.binary_erosion(color_indices == list(COLORS).index(color)))


@pytest.fixture(scope="module")
def storyboard_workflow(server):
    """The circle has the stripes LoRA. The square has the dots LoRA, a conditioning and a cutout with a yellow core."""
    cutout = Image.new("RGBA", (120, 120))
    cutout.paste(COLORS["blue"], (10, 10, 110, 110))
    cutout.paste(COLORS["yellow"], (30, 30, 90, 90))
    cutout.save(server.base_directory / "input" / "character.png")
    workflow = set_inputs(load_toy_template("two_loras_sdxl"), cfg=3, steps=12)
    (sampler,), (decoder,) = get_node_inputs(workflow, "KSampler"), get_node_inputs(workflow, "VAEDecode")
    (encoder,), (latent,) = (get_node_inputs(workflow, name) for name in ("CLIPTextEncode", "EmptyLatentImage"))
    workflow["file"] = create_node("LoadImage", image="character.png")
    workflow["text"] = create_node("CLIPTextEncode", clip=encoder["clip"], text=f"a {SQUARE}")
    workflow["override"] = create_node(
        "LayoutControlRegionConditioning",
        conditioning=sampler["positive"],
        phrase=SQUARE,
        region_conditioning=["text", 0],
    )
    inputs = {"image": ["file", 0], "mask": ["file", 1], "width": latent["width"], "height": latent["height"]}
    workflow["cutout"] = create_node(
        "LayoutControlRegionImage", conditioning=["override", 0], vae=decoder["vae"], phrase=SQUARE, **inputs
    )
    sampler["positive"] = ["cutout", 0]
    return workflow


@pytest.mark.slow
def test_storyboard_keeps_characters_in_script_and_in_graph(server, storyboard_workflow, tmp_path):
    (tmp_path / "frames.csv").write_text(TABLE)
    (tmp_path / "workflow.json").write_text(json.dumps(storyboard_workflow))
    command = [sys.executable, ROOT / "docs" / "queue_layouts.py", "workflow.json", "out", "frames.csv"]
    subprocess.run([*command, "--server", server.address], cwd=tmp_path, check=True, timeout=600)
    images = [np.asarray(Image.open(path)) for path in sorted((tmp_path / "out").iterdir())]
    for image, (width, boxes) in zip(images, FRAMES, strict=True):
        assert image.shape == (256, width, 3)
        placements = measure_placements(image, [Region(*item) for item in boxes.items()])
        assert all(metrics.inside_fraction > 0.8 for metrics in placements.values())
        assert measure_stripe_contrast(image, boxes[CIRCLE]) > 10
        if SQUARE in boxes:
            assert np.median(get_center(image, boxes[SQUARE]), (0, 1)) == pytest.approx(COLORS["yellow"], abs=15)
        else:
            assert count_color_pixels(image, "blue") == count_color_pixels(image, "yellow") == 0

    (editor_id,) = find_nodes(storyboard_workflow, "LayoutControlEditor")
    serialized = json.dumps(storyboard_workflow)
    for editor_output, import_output in enumerate((2, 3, 4)):
        serialized = serialized.replace(json.dumps([editor_id, editor_output]), json.dumps(["import", import_output]))
    workflow = set_inputs(json.loads(serialized), ("LayoutControlTextEncode",), text="")
    del workflow[editor_id]
    workflow["import"] = create_node("LayoutControlImport", text=TABLE, index=-1, width=0, height=0)
    graph_images, _ = run_workflow(server, workflow)
    assert all(np.array_equal(*pair) for pair in zip(graph_images, images, strict=True))


@pytest.mark.slow
def test_detailer_follows_detected_objects_with_their_own_loras(server):
    """The image's objects are away from their regions, and the model's LoRAs hold the layout of those regions."""
    image = Image.new("RGB", (256, 256), (238, 238, 238))
    drawn_boxes = {"red": (140, 150, 230, 240), "blue": (20, 10, 110, 100)}
    for color, box in drawn_boxes.items():
        image.paste(COLORS[color], box)
    image.save(server.base_directory / "input" / "drawn.png")
    workflow = json.loads(json.dumps(load_toy_template("detail_regions")).replace(CIRCLE, "red square"))
    (crop,), (paste,) = (get_node_inputs(workflow, f"LayoutControl{name}Regions") for name in ("Crop", "Paste"))
    workflow["file"] = create_node("LoadImage", image="drawn.png")
    workflow["detector"] = create_node("SmallShapeFinder", image=["file", 0])
    settings = {"keep": "the best", "min_iou": 0.5, "extra_things": "never fail"}
    workflow["check"] = create_node(
        "LayoutControlCheck", layout=crop["layout"], images=["file", 0], boxes=["detector", 0], **settings
    )
    crop.update(layout=["check", 1], image=["check", 0])
    paste["image"] = ["check", 0]
    set_inputs(workflow, ("LayoutControlRegionLoRA",), strength=1.5)
    (result,), entry = run_workflow(server, set_inputs(workflow, cfg=3, steps=12, denoise=0.6))

    red_box, blue_box = (Box(*np.divide(box, 256)) for box in drawn_boxes.values())
    assert measure_stripe_contrast(result, red_box) > 5 > abs(measure_stripe_contrast(result, blue_box))
    assert get_center(result, blue_box)[..., 2].std() > 5
    assert not count_color_pixels(result[128:], "blue") and not count_color_pixels(result[:128], "red")
    assert np.array_equal(result[110:140], np.asarray(image)[110:140])
    assert not entry["prompt"][3].get("layout_control_notices")


def test_detailer_saves_unchanged_image_without_enabled_regions(server):
    workflow = set_inputs(load_toy_template("detail_regions"), steps=1)
    (editor,) = get_node_inputs(workflow, "LayoutControlEditor")
    regions = [region | {"strength": 0} for region in json.loads(editor["layout"])["regions"]]
    editor.update(layout=json.dumps({"version": 3, "regions": regions}), width=64, height=64)
    (paste,) = get_node_inputs(workflow, "LayoutControlPasteRegions")
    workflow["original"] = create_node("SaveImage", images=paste["image"], filename_prefix="original")
    (first, second), _ = run_workflow(server, workflow)
    assert np.array_equal(first, second)
