"""The nodes that create regions, and the nodes that convert them to previews and masks."""

import json
import math
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.messages import raises_layout_error
from layout_control.layout.geometry.rasterization import dilate_thin_shape, rasterize_shape
from layout_control.layout.regions import Box, Layout, Region, Scribble, Stroke, build_layout

from tools.comfyui.in_process import call_node


def create_edit_mask(before, after, width=8, height=8, margin=0):
    layouts = {"before": build_layout(before), "after": build_layout(after)}
    mask, _ = call_node("LayoutControlEditMask", **layouts, width=width, height=height, margin=margin)
    return mask[0]


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_box_node_appends_to_layout_and_clips_to_image():
    first = call_node("LayoutControlBox", phrase=" a  dog ", x=0.75, width=0.5)
    second = call_node("LayoutControlBox", phrase="cat", strength=0.5, layout=first)
    assert second.regions == (
        Region("a dog", Box(0.75, 0.25, 1, 0.75)),
        Region("cat", Box(0.25, 0.25, 0.75, 0.75), 0.5),
    )
    assert len(first) == 1


def test_scribble_node_fills_outlines_and_keeps_holes_in_batch():
    outline, inverted = torch.zeros(200, 300), torch.ones(200, 300)
    outline[50:150, 50:150] = 1
    outline[54:146, 54:146] = 0
    inverted[50:150, 50:150] = 0
    layout = call_node("LayoutControlScribble", phrase="it", mask=torch.stack([outline, inverted]))
    _, masks = call_node("LayoutControlPreview", layout=layout, width=300, height=200)
    assert torch.equal(masks, torch.stack([1 - inverted, inverted]))


@pytest.mark.parametrize(
    ("node_id", "inputs", "code"),
    [
        ("LayoutControlBox", {"phrase": " "}, "empty_phrase"),
        ("LayoutControlBox", {"phrase": "dog", "width": 0.0}, "empty_box"),
        ("LayoutControlBox", {"phrase": "dog", "x": math.nan}, "not_finite_number"),
        ("LayoutControlBox", {"phrase": "dog", "strength": math.nan}, "region_strength_out_of_range"),
        ("LayoutControlScribble", {"phrase": "dog", "mask": torch.zeros(1, 64, 64)}, "empty_mask"),
    ],
)
def test_region_node_error_identifies_invalid_region(node_id, inputs, code):
    with raises_layout_error(code) as raised:
        call_node(node_id, **inputs)
    assert raised.value.message.locations == (f"Region 1 ({inputs['phrase']!r})",)


def test_preview_draws_on_each_image_and_preserves_other_pixels():
    images = torch.full((2, 128, 256, 3), 0.2)
    preview, masks = call_node("LayoutControlPreview", layout=(Region("dog", Box(0.5, 0.5, 1, 1)),), image=images)
    assert torch.allclose(preview[:, :, :100], images[:, :, :100])
    assert (preview[:, 100, 128, 0] == 1).all()
    assert masks.shape == (1, 128, 256)
    assert masks[0, 64:, 128:].all() and masks.mean() == 0.25


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_preview_masks_use_memory_only_inside_regions():
    layout = (Region("it", Box(0, 0, 0.1, 0.1)),) * 100
    initial_bytes = get_resident_bytes()
    _, masks = call_node("LayoutControlPreview", layout=layout, width=2000, height=1000)
    assert masks.sum() == 100 * 200 * 100 and masks.dtype == torch.float32
    assert get_resident_bytes() - initial_bytes < masks.nbytes / 4


def test_edit_mask_covers_old_and_new_areas_of_changed_regions():
    sky = Region("sky", Box(0, 0, 1, 0.25))
    dog, moved_dog = Region("dog", Box(0, 0.5, 0.25, 1)), Region("dog", Box(0.5, 0.5, 1, 1))
    before = sky, dog
    move_mask = create_edit_mask(before, (moved_dog, sky))
    assert move_mask[4].tolist() == [1, 1, 0, 0, 1, 1, 1, 1] and not move_mask[:4].any()
    removal_mask = create_edit_mask(before, (sky,))
    assert removal_mask.sum() == 8
    assert torch.equal(create_edit_mask(before, (sky, Region("cat", dog.shape))), removal_mask)
    assert not create_edit_mask(before, (dog, sky)).any()
    assert create_edit_mask(before, (sky,), margin=1).sum() == 15


def test_edit_mask_dilates_thin_line():
    line = Scribble((Stroke(((0.1, 0.5), (0.9, 0.5)), 0.005),))
    mask = create_edit_mask((), (Region("river", line),), width=768, height=512)
    assert np.array_equal(mask, rasterize_shape(dilate_thin_shape(line, 512, 768), 512, 768))
    assert mask[:, 384].sum() == pytest.approx(512 / 8, abs=8)


def test_disabled_region_is_excluded_from_coco_export_and_masks():
    enabled, disabled = Region("dog", Box(0, 0, 0.5, 0.5)), Region("cat", Box(0.5, 0.5, 1, 1), strength=0)
    layout_json, coco_json, *_ = call_node("LayoutControlExport", layout=Layout((disabled, enabled)))
    assert json.loads(layout_json)["regions"][0]["strength"] == 0
    assert coco_json == call_node("LayoutControlExport", layout=Layout((enabled,)))[1]
    _, masks = call_node("LayoutControlPreview", layout=(disabled, enabled), width=8, height=8)
    assert masks.sum((1, 2)).tolist() == [0, 16]
    assert not create_edit_mask((enabled,), (enabled, disabled)).any()
    assert not create_edit_mask((disabled,), (Region("cat", enabled.shape, strength=0),)).any()
    assert create_edit_mask((enabled,), (Region("dog", enabled.shape, strength=0),)).sum() == 16


def test_region_mask_is_union_of_visible_areas_with_phrase():
    layout = (
        Region("cat", Box(0, 0, 0.5, 0.5), depth=1),
        Region("dog", Box(0.25, 0, 1, 0.5), depth=0),
        Region("Cat", Box(0.75, 0.5, 1, 1), strength=0.2),
        Region("cat", Box(0, 0.5, 0.25, 1), strength=0),
    )
    mask = call_node("LayoutControlRegionMask", layout=layout, phrase="cat", width=4, height=2)
    assert mask.tolist() == [[[1, 0, 0, 0], [0, 0, 0, 1]]]
    assert not call_node("LayoutControlRegionMask", layout=layout[3:], phrase="cat").any()
    with raises_layout_error("phrase_not_in_layout", phrase="cow", available="'cat', 'dog', 'Cat'"):
        call_node("LayoutControlRegionMask", layout=layout, phrase="cow")
