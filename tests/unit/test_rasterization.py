"""Rasterization of shapes, and font selection for labels."""

import math
import random

import numpy as np
import pytest
from helpers.layouts import create_random_layout
from layout_control.layout.geometry.rasterization import dilate_thin_shape, get_bounding_box, rasterize_shape
from layout_control.layout.regions import Scribble, Stroke
from layout_control.layout.visualization.font_fallback import select_font

PRIVATE_USE_CHARACTER = "\U0010fffd"


def create_arc(turns):
    angles = np.linspace(0, 2 * math.pi * turns, 50)
    points = tuple((0.5 + 0.3 * math.cos(angle), 0.5 + 0.3 * math.sin(angle)) for angle in angles)
    return Scribble((Stroke(points, width=0.02),))


@pytest.mark.parametrize("side", [16, 64, 1024])
def test_rasterize_shape_fills_nearly_closed_outline(side):
    for turns, is_filled in ((1, True), (0.975, True), (0.7, False)):
        assert rasterize_shape(create_arc(turns), side, side)[side // 2, side // 2] == is_filled


def test_dilate_thin_shape_dilates_line_and_preserves_area():
    line = Scribble((Stroke(((0.1, 0.5), (0.9, 0.5)), 0.005),))
    assert get_bounding_box(dilate_thin_shape(line, 512, 512), 512, 512).height == pytest.approx(1 / 8, abs=0.02)
    circle = create_arc(1)
    dilated_area = rasterize_shape(dilate_thin_shape(circle, 512, 512), 512, 512).mean()
    assert dilated_area == pytest.approx(rasterize_shape(circle, 512, 512).mean(), abs=0.01)


def test_rasterize_shape_is_nonempty_and_aligned_at_random_sizes():
    rng = random.Random(0)
    for _ in range(60):
        for region in create_random_layout(rng):
            height, width = rng.randint(1, 70), rng.randint(1, 70)
            assert rasterize_shape(region.shape, height, width).any()
            assert rasterize_shape(dilate_thin_shape(region.shape, 8 * height, 8 * width), height, width).any()
            coarse_box = get_bounding_box(region.shape, height, width)
            fine_box = get_bounding_box(region.shape, 8 * height, 8 * width)
            assert coarse_box.x0 >= fine_box.x0 - 1.01 / width
            assert coarse_box.y1 <= fine_box.y1 + 1.01 / height


@pytest.mark.parametrize("label", ["a dog", "café", "赤いキツネ", "рыжая лиса", "고양이", "café 猫 кот"])
def test_select_font_has_distinct_glyph_for_each_character(label):
    text, font = select_font(label, 20)
    assert text == label
    characters = set(label) - {" "} | {PRIVATE_USE_CHARACTER}
    assert len({bytes(font.getmask(character)) for character in characters}) == len(characters)


def test_select_font_replaces_missing_glyph_with_character_name():
    text, _ = select_font("cafe\u0301 🦊\ufe0f\ue000", 20)
    assert text == "café [fox face][U+E000]"
