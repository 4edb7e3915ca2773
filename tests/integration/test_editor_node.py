"""The Layout Editor node without a browser, and the nodes that use a region's prompt and depth."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.annotation_files import create_layout_json, raises_located_error
from helpers.editor_values import CAT, DOG, HEN, create_editor_value, create_layout
from helpers.messages import get_notice_codes, raises_layout_error
from layout_control.layout.regions import Box, Mask, Region, Scribble, Stroke
from layout_control.layout.visualization.overlays import format_overlay_label
from layout_control.nodes.regions import LayoutControlBox, LayoutControlScribble

from tools.comfyui.in_process import call_node


def run_editor(**inputs):
    return call_node("LayoutControlEditor", **inputs)[0]


def test_editor_interprets_pixels_on_its_own_size():
    text = create_layout_json({"box": [100, 100, 400, 200]}).replace("1, 1]", "9, 9]")
    layout, width, height = call_node("LayoutControlEditor", width=400, height=200, layout=text)
    assert layout[1].shape == Box(0.25, 0.5, 1, 1)
    assert (width, height) == (400, 200)


def test_editor_error_locates_invalid_region():
    with raises_located_error("mixed_coordinate_units", ["Region 1 ('cat')"], other_location="Region 2 ('dog')"):
        run_editor(layout=create_layout_json({"box": [100, 100, 400, 200]}))
    with raises_located_error("not_finite_number", ["Region 2 ('dog')"], value="n/a"):
        run_editor(layout=create_layout_json({"box": [0, 0, "n/a", 1]}))


def test_editor_passes_unedited_regions_through_exactly():
    mask = Region("pond", Mask.from_bitmap(np.random.default_rng(0).random((37, 53)) < 0.3), depth=1 / 3)
    stroke = Stroke(((1 / 3, 1 / 7), (0.9, 0.123456789)), 0.0123456)
    scribble = Region("river", Scribble((stroke,)), strength=0.7, prompt="wide")
    source, edited = (create_layout(mask, scribble, region, caption="a farm") for region in (DOG, CAT))
    assert run_editor(start_from=source) == source
    assert run_editor(layout=create_editor_value(create_layout(HEN)), start_from=source).regions == (*source, HEN)
    assert run_editor(layout=create_editor_value(edited, source), start_from=source) == edited
    assert run_editor(layout=create_editor_value(create_layout(CAT), source)) == create_layout(CAT)


def test_editor_merges_edits_into_changed_or_empty_source():
    wolf = replace(DOG, phrase="wolf")
    value = create_editor_value(create_layout(wolf, CAT), create_layout(DOG, CAT))
    assert run_editor(layout=value, start_from=create_layout(HEN, DOG)).regions == (HEN, wolf)
    assert run_editor(layout=value, start_from=create_layout()).regions == (wolf,)


def test_editor_warns_of_deletion_applied_to_renamed_region(caplog):
    value = create_editor_value(create_layout(CAT), create_layout(DOG, CAT))
    assert run_editor(layout=value, start_from=create_layout(replace(DOG, phrase="car"), CAT)).regions == (CAT,)
    assert get_notice_codes(caplog) == ["editor_source_changed", "edit_applied_to_renamed_region"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_editor_rejects_unnamed_region_unless_disabled(toy_model, version):
    def run_with_unnamed_region(strength):
        region = {"phrase": " ", "box": [0, 0, 1, 1], "strength": strength}
        return run_editor(layout=json.dumps({"version": version, "regions": [region]}), start_from=create_layout(DOG))

    with raises_layout_error("unnamed_editor_region", number=2):
        run_with_unnamed_region(strength=1)
    layout = run_with_unnamed_region(strength=0)
    _, prompt, _ = call_node("LayoutControlTextEncode", clip=toy_model.clip, layout=layout, text="a dog")
    assert len(layout) == 2
    assert prompt == "a dog"


def test_edit_mask_for_depth_change_covers_only_reassigned_overlap():
    before = create_layout(Region("dog", Box(0, 0, 0.5, 1), depth=1), Region("cat", Box(0.25, 0.5, 1, 1), depth=2))

    def compute_edit_mask(*depths):
        after = create_layout(*(replace(region, depth=depth) for region, depth in zip(before, depths, strict=True)))
        return call_node("LayoutControlEditMask", before=before, after=after, width=8, height=8, margin=0)[0][0].numpy()

    overlap = np.zeros((8, 8))
    overlap[4:, 2:4] = 1
    assert np.array_equal(compute_edit_mask(2, 1), overlap)
    assert not compute_edit_mask(-5, 0).any()


def test_edit_mask_covers_changed_lettering_and_ignores_id():
    sign = Region("sign", Box(0, 0, 0.5, 0.5), text="OPEN", id="a")

    def count_mask_pixels(**changes):
        layouts = {"before": create_layout(sign), "after": create_layout(replace(sign, **changes))}
        return call_node("LayoutControlEditMask", **layouts, width=8, height=8, margin=0)[0].sum()

    assert count_mask_pixels(text="CLOSED") == 16
    assert count_mask_pixels(id="b") == 0


def test_box_and_scribble_nodes_set_lettering_and_keep_caption():
    inputs = {"phrase": "sign", "text": "{OPEN|24 h}"}
    layout = call_node("LayoutControlBox", layout=create_layout(caption="a bakery"), **inputs)
    layout = call_node("LayoutControlScribble", mask=torch.ones(1, 8, 8), layout=layout, **inputs)
    assert ([region.text for region in layout], layout.caption) == (["{OPEN|24 h}"] * 2, "a bakery")
    assert format_overlay_label(replace(layout[0], text="FRESH\nBREAD")) == 'sign "FRESH BREAD"'


@pytest.mark.parametrize(("depth", "expected"), [("", None), (" 2.5 ", 2.5), ("0", 0), (0, 0), (-3.0, -3)])
def test_box_and_scribble_nodes_set_prompt_and_depth(depth, expected):
    inputs = {"phrase": "dog", "prompt": "a (pug:1.2)\nasleep", "depth": depth}
    layout = call_node("LayoutControlBox", **inputs)
    layout = call_node("LayoutControlScribble", mask=torch.ones(2, 8, 8), layout=layout, **inputs)
    assert [(region.prompt, region.depth) for region in layout] == [("a (pug:1.2)\nasleep", expected)] * 3


@pytest.mark.parametrize("node", [LayoutControlBox, LayoutControlScribble])
def test_region_node_optional_inputs_keep_their_order(node):
    assert list(node.INPUT_TYPES()["optional"]) == ["layout", "prompt", "depth", "text"]
