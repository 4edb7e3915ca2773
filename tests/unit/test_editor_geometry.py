"""The editor's pure geometry, run in Node.js."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from layout_control.layout.formats.parsing.rle import decode_rle
from layout_control.layout.geometry.rasterization import rasterize_shape
from layout_control.layout.regions import Scribble, Stroke

from tools.paths import ROOT

NODE = shutil.which("node")
pytestmark = pytest.mark.skipif(not NODE and not os.environ.get("CI"), reason="Node.js is not on PATH")

CALL_FUNCTION = """
import { readFileSync } from "node:fs";
const [module, name, calls] = JSON.parse(readFileSync(0, "utf8"));
const { [name]: target } = await import(`./web/editor/${module}.js`);
console.log(JSON.stringify(calls.map((args) => target(...args))));
"""
BACKGROUND, SUBJECT, OTHER = ({"box": box} for box in ([0, 0, 1, 1], [0.2, 0.2, 0.4, 0.4], [0.3, 0.3, 0.7, 0.7]))


def call_javascript(module, name, *calls):
    """Return the result of the exported function `name` for each argument list in `calls`."""
    command = [NODE, "--input-type=module", "--eval", CALL_FUNCTION]
    return json.loads(subprocess.check_output(command, input=json.dumps([module, name, calls]), cwd=ROOT, text=True))


def create_arc(gap, aspect_ratio=1, width=0.02):
    """Return a stroke on a circle of radius 0.3 of the height, whose ends are `gap` radians apart."""
    angles = np.linspace(gap / 2, 2 * np.pi - gap / 2, 40)
    points = np.c_[0.5 + 0.3 * np.cos(angles) / aspect_ratio, 0.5 + 0.3 * np.sin(angles)]
    return {"points": points.tolist(), "width": width}


def test_scribble_fill_matches_the_rasterizer():
    cases = [([create_arc(gap, ratio)], ratio) for gap in (0, 0.15, 0.6, 3) for ratio in (1, 2, 0.75)]
    for ([stroke], _), fill in zip(cases, call_javascript("scribble_fill", "getScribbleFill", *cases), strict=True):
        height, width = fill["size"]
        expected = rasterize_shape(Scribble((Stroke(tuple(stroke["points"]), stroke["width"]),)), height, width)
        if expected[height // 2, width // 2]:
            actual = decode_rle(fill).bitmap
            assert (actual & expected).sum() / (actual | expected).sum() > 0.9
        else:
            assert fill["counts"] == [height * width]


def test_hit_test_uses_shapes_and_prefers_visible_then_small_regions():
    diagonal_mask = {"mask": {"size": [2, 2], "counts": [0, 1, 2, 1]}}
    cases = [
        ([{"strokes": [create_arc(0.1)]}, {"strokes": [create_arc(2)]}], [0.5, 0.5], [0]),
        ([{"strokes": [create_arc(0.1)]}], [0.22, 0.22], []),
        ([diagonal_mask], [0.75, 0.25], []),
        ([diagonal_mask], [0.75, 0.75], [0]),
        ([SUBJECT, BACKGROUND], [0.35, 0.35], [0, 1]),
        ([SUBJECT | {"depth": 2}, OTHER | {"depth": 1}, BACKGROUND], [0.35, 0.35], [1, 2, 0]),
    ]
    calls = ([regions, point, 1, 0.005] for regions, point, _ in cases)
    actual = call_javascript("hit_testing", "findRegionsAt", *calls)
    assert actual == [expected for *_, expected in cases]


def test_eraser_clears_only_its_path_in_a_mask_and_removes_empty_regions():
    full_mask, dot = {"mask": {"size": [1, 1], "counts": [0, 1]}}, {"strokes": [{"points": [[0.5, 0.5]], "width": 0.1}]}
    line = [[0.5, 0], [0.5, 1]]
    calls = [full_mask, line, 0.125, 2], [full_mask, line, 1, 1], [dot, line, 0.01, 1], [dot, [[0, 0], [1, 0]], 0.1, 1]
    split_mask, *results = call_javascript("erasing", "eraseSegment", *calls)
    assert decode_rle(split_mask["mask"]).bitmap.mean(axis=0).tolist() == [1] * 192 + [0] * 128 + [1] * 192
    assert results == [None, None, dot]


@pytest.mark.parametrize("aspect_ratio", [1, 2])
def test_eraser_turns_a_filled_scribble_into_a_mask_only_where_it_touches(aspect_ratio):
    points = [[0.2, 0.2], [0.8, 0.2], [0.8, 0.8], [0.2, 0.8], [0.2, 0.2]]
    region = {"phrase": "pond", "strokes": [{"points": points, "width": 0.04}]}
    calls = ([region, [point, point], 0.05, aspect_ratio] for point in ([0.5, 0.5], [0.2, 0.5], [0.05, 0.5]))
    with_hole, with_notch, untouched = call_javascript("erasing", "eraseSegment", *calls)
    assert untouched == region and set(with_hole) == {"phrase", "mask"}
    for result, expected in ((with_hole, [0, 1, 1, 0, 1]), (with_notch, [0, 0, 1, 1, 1])):
        bitmap = decode_rle(result["mask"]).bitmap
        row = bitmap[len(bitmap) // 2]
        assert [row[int(x * len(row))] for x in (0.1, 0.19, 0.35, 0.5, 0.81)] == expected


def test_copy_in_a_corner_coincides_with_no_region():
    corner, first_copy = {"box": [0.8, 0.8, 1, 1]}, {"box": [0.76, 0.76, 0.96, 0.96]}
    calls = [[corner], [corner]], [[first_copy], [corner, first_copy]], [[corner], []]
    expected = [[first_copy], [{"box": [0.72, 0.72, 0.92, 0.92]}], [corner]]
    assert call_javascript("geometry", "offsetCopies", *calls) == expected


def test_scaling_a_selection_leaves_each_box_an_area():
    (regions,) = call_javascript("geometry", "fitRegions", [[BACKGROUND, {"box": [0.99, 0, 1, 1]}], [0.999, 0, 1, 1]])
    assert regions[1]["box"] == [0.9999, 0, 1, 1]


def test_size_warning_counts_a_thin_side_as_one_token():
    sizes = [(32, 32), (31, 32), (2, 64), (2, 63)]
    calls = ([{"box": [0, 0, width / 512, height / 256]}, [512, 256]] for width, height in sizes)
    assert call_javascript("geometry", "isRegionTooSmall", *calls) == [False, True, False, True]


def test_reordering_gives_a_background_a_depth_only_if_the_move_crosses_it():
    regions = [BACKGROUND, SUBJECT, OTHER]
    results = call_javascript("z_order", "reorderRegions", [regions, 2, 1], [regions, 0, 2])
    assert [[region.get("depth") for region in result] for result in results] == [[None, 2, 1], [3, 1, 2]]


def test_selection_follows_changed_regions_and_drops_removed_ones():
    dog, moved_dog, cat = SUBJECT | {"phrase": "dog"}, OTHER | {"phrase": "dog"}, BACKGROUND | {"phrase": "cat"}
    cases = [
        ([0], [cat], [dog, cat], [1]),
        ([1], [dog, moved_dog], [dog], []),
        ([0, 1], [moved_dog, cat | {"phrase": "lynx"}], [dog, cat], [0, 1]),
        ([0], [dog], [cat], []),
    ]
    assert call_javascript("selection", "remapSelection", *(case[:3] for case in cases)) == [case[3] for case in cases]
