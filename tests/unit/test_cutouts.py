"""Region Image's cutouts: masks, placement, occlusion, and extraction from a source layout."""

import random
from dataclasses import replace

import numpy as np
import pytest
from helpers.messages import raises_layout_error
from layout_control.layout.geometry.cutouts import composite_cutouts
from layout_control.layout.geometry.size import Size
from layout_control.layout.region_images import apply_mask, create_cutouts
from layout_control.layout.regions import Box, Mask, Region, build_layout
from PIL import Image, ImageDraw

CANVAS = Size(128, 192)
RED, BLUE = (220, 30, 30, 255), (30, 30, 220, 255)
SKY = Region("sky", Box(0, 0, 1, 0.5))
BALL = Region("ball", Box(16 / 192, 40 / 128, 64 / 192, 88 / 128))
MOVED_BALL = replace(BALL, shape=Box(115 / 192, 64 / 128, 163 / 192, 112 / 128))


def draw_mask(method, coordinates, size=(64, 64), **options):
    mask = Image.new("F", size)
    getattr(ImageDraw.Draw(mask), method)(coordinates, fill=1, **options)
    return np.asarray(mask)


def draw_scene(*balls):
    """Return a sky above a ground, with a ball for each (pixel box, color)."""
    image = Image.new("RGBA", CANVAS[::-1], (150, 170, 200, 255))
    image.paste((100, 120, 60, 255), (0, 64, 192, 128))
    for box, color in balls or [((16, 40, 63, 87), RED)]:
        ImageDraw.Draw(image).ellipse(box, color)
    return image


def get_alpha(image):
    return np.asarray(image.getchannel("A")) > 127


def create_solid_cutout(region, color):
    cutouts, _ = create_cutouts(Image.new("RGBA", (8, 8), color), None, [region], region.phrase, Size(64, 64), 8)
    return region, cutouts[region]


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize(
    "mask",
    [
        draw_mask("ellipse", (20, 20, 40, 40)),
        draw_mask("ellipse", (0, 0, 63, 63)),
        draw_mask("rounded_rectangle", (0, 0, 63, 63), radius=6),
        draw_mask("polygon", [(32, 0), (63, 63), (0, 63)]),
    ],
    ids=["small", "tight circle", "tight card", "bust"],
)
def test_apply_mask_detects_polarity(mask, is_inverted):
    image = apply_mask(Image.new("RGB", (64, 64)), 1 - mask if is_inverted else mask)
    assert np.array_equal(get_alpha(image), mask > 0)


def test_apply_mask_follows_mask_mode():
    hole, image = draw_mask("rectangle", (8, 8, 55, 55)), Image.new("RGB", (64, 64))
    assert np.array_equal(get_alpha(apply_mask(image, hole, "background")), hole == 0)
    assert np.array_equal(get_alpha(apply_mask(image, 1 - hole, "object")), hole == 0)


def test_apply_mask_ignores_uniform_mask_and_rejects_other_aspect_ratio():
    image = Image.new("RGB", (100, 30))
    assert get_alpha(apply_mask(image, np.zeros((64, 64), np.float32))).all()
    with raises_layout_error("region_image_mask_size", mask_width=64, width=100):
        apply_mask(image, draw_mask("ellipse", (20, 20, 40, 40)))
    with raises_layout_error("region_image_transparent"):
        apply_mask(Image.new("RGBA", (8, 8)), None)


def test_apply_mask_resizes_and_removes_faint_values():
    mask = draw_mask("rectangle", (16, 16, 47, 47)) * 0.7 + np.eye(64, dtype=np.float32) * 0.02
    assert apply_mask(Image.new("RGB", (128, 128)), mask).getbbox() == pytest.approx((32, 32, 96, 96), abs=1)


def test_cutout_fills_box_with_its_aspect_ratio():
    rng = random.Random(0)
    for _ in range(50):
        width, height = rng.randint(20, 200), rng.randint(20, 200)
        image = Image.new("RGBA", (300, 300))
        image.paste(RED, (7, 31, 7 + width, 31 + height))
        box = Box(rng.uniform(0, 0.3), rng.uniform(0, 0.3), rng.uniform(0.6, 1), rng.uniform(0.6, 1))
        cutouts, warnings = create_cutouts(image, None, [Region("cup", box)], "Cup", CANVAS, 8)
        scale = min(box.width * CANVAS.width / width, box.height * CANVAS.height / height)
        center = np.reshape(box.corners, (2, 2)).mean(0) * CANVAS[::-1]
        expected = center + np.outer([-0.5, 0.5], [width, height]) * scale
        (cutout,) = cutouts.values()
        assert cutout.render(CANVAS).getbbox() == pytest.approx(tuple(expected.flat), abs=1) and not warnings


def test_cutout_render_of_crop_equals_crop_of_render():
    cutouts, _ = create_cutouts(draw_scene(), build_layout([BALL]), [MOVED_BALL], "ball", CANVAS, 8)
    tile = cutouts[MOVED_BALL].render(Size(64, 96), Box(0.25, 0.25, 0.75, 0.75))
    assert tile.getbbox() and tile == cutouts[MOVED_BALL].render(CANVAS).crop((48, 32, 144, 96))
    assert not cutouts[MOVED_BALL].render(CANVAS, Box(0, 0, 0.25, 0.25)).getbbox()


@pytest.mark.parametrize(("depths", "expected"), [((1, 2), RED), ((2, 1), BLUE), ((None, None), BLUE)])
def test_composite_orders_by_depth_and_then_size(depths, expected):
    large = create_solid_cutout(Region("large", Box(0, 0, 0.75, 0.75), depth=depths[0]), RED)
    small = create_solid_cutout(Region("small", Box(0.5, 0.5, 1, 1), depth=depths[1]), BLUE)
    for layers in ([large, small], [small, large]):
        assert composite_cutouts(layers, [], Size(64, 64)).image.getpixel((40, 40)) == expected


@pytest.mark.parametrize(("depth", "is_visible"), [(1, False), (2, True), (3, True), (None, True)])
def test_composite_is_occluded_only_by_nearer_region(depth, is_visible):
    layer = create_solid_cutout(Region("back", Box(0, 0, 1, 1), depth=2), RED)
    composite = composite_cutouts([layer], [Region("other", Box(0, 0, 0.5, 1), depth=depth)], Size(64, 64))
    assert (composite.top_indices[:, 32:] == 0).all()
    assert (get_alpha(composite.image)[:, :32] == is_visible).all()


def test_moved_object_leaves_its_background_and_snaps_to_latent_grid():
    cutouts, warnings = create_cutouts(draw_scene(), build_layout([SKY, BALL]), [SKY, MOVED_BALL], "", CANVAS, 8)
    assert list(cutouts) == [MOVED_BALL] and not warnings
    expected = draw_mask("ellipse", (112, 64, 159, 111), CANVAS[::-1]) > 0
    assert np.count_nonzero(get_alpha(cutouts[MOVED_BALL].render(CANVAS)) != expected) <= 4


def test_moved_object_includes_overflow_but_no_neighbor():
    neighbor = Region("other ball", Box(56 / 192, 40 / 128, 104 / 192, 88 / 128))
    image = draw_scene(((56, 40, 103, 87), BLUE), ((12, 40, 63, 87), RED))
    cutouts, _ = create_cutouts(image, build_layout([neighbor, BALL]), [neighbor, MOVED_BALL], "", CANVAS, 8)
    assert cutouts[MOVED_BALL].image.size == (52, 48)
    assert BLUE not in {color for _, color in cutouts[MOVED_BALL].image.getcolors()}


def test_moved_object_leaves_neighbor_that_is_mostly_inside_its_box():
    neighbor = Region("other ball", Box(44 / 192, 68 / 128, 70 / 192, 94 / 128))
    image = draw_scene(((44, 68, 69, 93), BLUE), ((16, 40, 63, 87), RED))
    cutouts, _ = create_cutouts(image, build_layout([neighbor, BALL]), [neighbor, MOVED_BALL], "", CANVAS, 8)
    assert cutouts[MOVED_BALL].image.size == (48, 48)


def test_blank_phrase_matches_instances_and_skips_changed_objects():
    second = replace(BALL, shape=Box(0.6, 0, 0.85, 0.375))
    image, source = draw_scene(((16, 40, 63, 87), RED), ((116, 0, 162, 47), BLUE)), build_layout([SKY, BALL, second])
    cutouts, _ = create_cutouts(image, source, [MOVED_BALL, BALL], "", CANVAS, 8)
    assert list(cutouts) == [MOVED_BALL] and cutouts[MOVED_BALL].image.getpixel((24, 24)) == BLUE
    for region in (
        replace(MOVED_BALL, phrase="cube"),
        replace(MOVED_BALL, prompt="a green ball"),
        replace(MOVED_BALL, strength=0),
        replace(SKY, shape=Box(0, 0, 1, 0.3)),
    ):
        assert create_cutouts(image, source, [region], "", CANVAS, 8) == ({}, [])


def test_source_mask_region_and_alpha_replace_segmentation():
    half = draw_mask("rectangle", (16, 40, 39, 87), CANVAS[::-1])
    by_alpha = apply_mask(draw_scene(), half), build_layout([BALL])
    by_region = draw_scene(), build_layout([replace(BALL, shape=Mask.from_bitmap(half > 0))])
    for image, source in (by_alpha, by_region):
        cutouts, _ = create_cutouts(image, source, [MOVED_BALL], "ball", CANVAS, 8)
        assert cutouts[MOVED_BALL].image == draw_scene().crop((16, 40, 40, 88))


@pytest.mark.parametrize(
    ("image", "source", "region", "phrase", "code"),
    [
        (draw_scene(), None, BALL, "ball", "region_image_opaque"),
        (draw_scene(), None, replace(BALL, strength=0), "ball", "region_image_disabled"),
        (draw_scene(), build_layout([BALL]), BALL, "", "source_layout_unchanged"),
        (Image.new("RGBA", (192, 128), RED), build_layout([BALL]), MOVED_BALL, "", "source_object_not_separated"),
    ],
)
def test_create_cutouts_warns(image, source, region, phrase, code):
    _, warnings = create_cutouts(image, source, [region], phrase, CANVAS, 8)
    assert [warning.code for warning in warnings] == [code]


def test_create_cutouts_rejects_source_without_the_object():
    with raises_layout_error("phrase_not_in_layout") as raised:
        create_cutouts(draw_scene(), build_layout([SKY]), [BALL], "ball", CANVAS, 8)
    assert raised.value.message.locations == ("`source_layout`",)
    image = apply_mask(draw_scene(), draw_mask("rectangle", (150, 40, 160, 50), CANVAS[::-1]))
    with raises_layout_error("source_region_transparent", phrase="ball"):
        create_cutouts(image, build_layout([BALL]), [BALL], "ball", CANVAS, 8)
