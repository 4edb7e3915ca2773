"""The windows, weights and layouts of a detailer's crops."""

import math
import random

import numpy as np
import pytest
from helpers.layouts import create_random_layout
from layout_control.layout.geometry.rasterization import rasterize_shape
from layout_control.layout.geometry.size import Size
from layout_control.layout.prompt.prompt_selection import select_global_prompt
from layout_control.layout.region_crops import MIN_PADDING, SIZE_STEP, plan_crops
from layout_control.layout.regions import Box, Layout, Region, get_enabled_regions

SIZE = Size(200, 200)
LEFT, RIGHT = Box(0.1, 0.1, 0.4, 0.4), Box(0.6, 0.6, 0.9, 0.9)
LARGE, NESTED = Box(0.1, 0.1, 0.9, 0.9), Box(0.4, 0.4, 0.6, 0.6)


def plan_all_crops(*regions, caption=""):
    return plan_crops(Layout(regions, caption), range(len(regions)), SIZE, 256)


def test_crop_contains_region_and_fades_out_inside_window():
    rng = random.Random(0)
    for _ in range(80):
        layout, size = create_random_layout(rng)[:1], Size(rng.randint(100, 500), rng.randint(100, 500))
        crops, _ = plan_crops(layout, range(len(layout)), size, 512, rng.choice([MIN_PADDING, 0.5, 4]))
        for region, crop in zip(layout, crops, strict=True):
            bitmap, (rows, columns) = rasterize_shape(region.shape, *size), crop.window
            window_height, window_width = bitmap[crop.window].shape
            assert (window_height, window_width) == (rows.stop - rows.start, columns.stop - columns.start)
            assert bitmap[crop.window].sum() == bitmap.sum()
            assert (rasterize_shape(crop.layout[0].shape, window_height, window_width) >= bitmap[crop.window]).all()
            assert crop.size.height % SIZE_STEP == crop.size.width % SIZE_STEP == 0
            assert math.prod(crop.size) == pytest.approx(512**2, rel=0.1)
            assert crop.size.width / crop.size.height == pytest.approx(window_width / window_height, rel=0.08)
            edges = crop.weights[0], crop.weights[-1], crop.weights[:, 0], crop.weights[:, -1]
            margins = rows.start, size.height - rows.stop, columns.start, size.width - columns.stop
            assert crop.weights.max() == 1
            assert all(edge.max() < 0.01 for edge, margin in zip(edges, margins, strict=True) if margin)


def test_crop_at_border_shifts_window_and_keeps_full_weight():
    ((crop,), _) = plan_all_crops(Region("cat", Box(0, 0.75, 0.25, 1)))
    assert crop.window == (slice(100, 200), slice(0, 100))
    assert crop.layout[0].shape == Box(0, 0.5, 0.5, 1)
    assert crop.weights[-1, 0] == 1


@pytest.mark.parametrize("depths", [(None, None), (1, 1), (2, 1), (None, 5)])
def test_crop_weights_exclude_nested_region(depths):
    (nested, large), _ = plan_all_crops(Region("hat", NESTED, depth=depths[1]), Region("cat", LARGE, depth=depths[0]))
    assert nested.paste_order > large.paste_order
    assert not large.weights[rasterize_shape(NESTED, *large.weights.shape)].any()
    assert large.weights[40, 40] == 1
    assert np.abs(np.diff(large.weights)).max() < 0.15


def test_crop_order_follows_depth_before_area():
    (small, large), _ = plan_all_crops(Region("hat", Box(0, 0, 0.3, 0.3), depth=2), Region("cat", LARGE, depth=1))
    assert large.paste_order > small.paste_order


def test_fully_occluded_region_has_warning_and_no_crop():
    (crop,), (warning,) = plan_all_crops(Region("hat", NESTED, depth=2), Region("cat", LARGE, depth=1))
    assert crop.layout[0].phrase == "cat"
    assert (warning.code, warning.fields) == ("crop_regions_occluded", {"phrases": "'hat'"})


def test_crop_layout_enables_only_its_region():
    sign = Region("sign", RIGHT, 0.5, "a wooden sign", 2, "OPEN", "a1")
    (_, crop), _ = plan_all_crops(Region("cat", LEFT), sign)
    (region,) = get_enabled_regions(crop.layout)
    assert vars(region) == vars(sign) | {"shape": Box(1 / 3, 1 / 3, 5 / 6, 5 / 6)}


@pytest.mark.parametrize(
    ("phrases", "caption", "expected"),
    [
        ("cat dog", "a black cat and a white dog in a park", ["a black cat in a park", "a white dog in a park"]),
        ("cat dog", "anime, a [2: puppy] and a [1: kitten]", ["anime, a [1: kitten]", "anime, a [1: puppy]"]),
        ("dog dog", "a black dog and a white dog", ["a black dog", "a white dog"]),
        ("dog dog", "two dogs, photograph", ["photograph, dog", "photograph, dog"]),
        ("cat dog", "a dog and a cat, anime", ["a cat, anime", "a dog, anime"]),
        ("cat dog", "", ["cat", "dog"]),
    ],
)
def test_crop_caption_mentions_only_its_region(phrases, caption, expected):
    crops, _ = plan_all_crops(*map(Region, phrases.split(), (LEFT, RIGHT)), caption=caption)
    assert [crop.layout.caption for crop in crops] == expected


def test_full_image_prompt_loses_other_objects_on_crop_layout():
    (_, crop), _ = plan_all_crops(Region("cat", LEFT), Region("dog", RIGHT))
    assert select_global_prompt(crop.layout, "a black [1: cat] and a [2: dog] in a park") == ("a dog in a park", [])
