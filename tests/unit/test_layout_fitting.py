"""Layout Fit's geometry."""

import random
from itertools import permutations

import numpy as np
import pytest
from helpers.layouts import create_random_layout
from layout_control.layout.geometry.fitting import fit_layout
from layout_control.layout.geometry.rasterization import get_pixel_bounds, rasterize_shape
from layout_control.layout.geometry.size import Size
from layout_control.layout.regions import Box, Layout, Mask, Region, Scribble, Stroke, build_layout

SQUARE, WIDE, TALL = Size(512, 512), Size(512, 1024), Size(1024, 512)


def fit_boxes(corners, source_size, target_size):
    layout = build_layout(Region("object", Box(*box)) for box in corners)
    return np.array([region.shape.corners for region in fit_layout(layout, source_size, target_size)])


def sample_size(rng):
    return Size(rng.randint(256, 2048), rng.randint(256, 2048))


def sample_corners(rng):
    """Return a box on a grid of 20, so that equal edges, nesting and border contact are frequent."""
    (x0, x1), (y0, y1) = (sorted(rng.sample(range(21), 2)) for _ in range(2))
    return x0 / 20, y0 / 20, x1 / 20, y1 / 20


@pytest.mark.parametrize("seed", range(4))
def test_fit_preserves_aspect_ratio_relative_size_and_order_of_objects(seed):
    rng = random.Random(seed)
    for _ in range(100):
        source_size, target_size = sample_size(rng), sample_size(rng)
        before = np.array([sample_corners(rng) for _ in range(rng.randint(1, 7))])
        after = fit_boxes(before, source_size, target_size)
        is_object = before[:, 2] - before[:, 0] < 0.89
        old_sides = (before[:, 2:] - before[:, :2]) * source_size[::-1]
        new_sides = (after[:, 2:] - after[:, :2]) * target_size[::-1]
        assert (new_sides / old_sides)[is_object] == pytest.approx(min(np.divide(target_size, source_size)))
        for axis in (0, 1):
            old_edges, new_edges = (boxes[is_object, axis::2].ravel() for boxes in (before, after))
            assert np.array_equal(old_edges[:, None] < old_edges, new_edges[:, None] < new_edges)
        for inner, outer in permutations(range(len(before)), 2):
            if is_object[inner] and (np.sign(before[inner] - before[outer]) * (1, 1, -1, -1) >= 0).all():
                assert ((after[inner] - after[outer]) * (1, 1, -1, -1) >= 0).all()


def test_fit_stretches_scenery_and_centers_object():
    boxes = fit_boxes([(0, 0, 1, 0.4), (0.02, 0.6, 0.98, 1), (0.25, 0, 0.75, 1)], SQUARE, WIDE)
    assert boxes == pytest.approx(np.array([(0, 0, 1, 0.4), (0.02, 0.6, 0.98, 1), (0.375, 0, 0.625, 1)]))


def test_fit_keeps_object_on_border_and_on_horizon():
    ground, tree, bust = fit_boxes([(0, 0.6, 1, 1), (0.1, 0.3, 0.3, 0.6), (0.6, 0.5, 1, 1)], SQUARE, TALL)
    assert tree[3] == ground[1]
    assert (ground[3], bust[2], bust[3]) == (1, 1, 1)


def test_fit_centers_objects_without_gaps_and_stretches_background():
    boxes = fit_boxes([(0, 0, 0.5, 1), (0.5, 0, 1, 1), (0, 0, 1, 1)], SQUARE, WIDE)
    assert boxes.tolist() == [[0.25, 0, 0.5, 1], [0.5, 0, 0.75, 1], [0, 0, 1, 1]]


@pytest.mark.parametrize("target_size", [WIDE, TALL])
def test_fit_keeps_pixels_of_masks_and_scribbles(target_size):
    triangle = Mask.from_bitmap(np.pad(np.tri(12, dtype=bool), ((4, 16), (8, 12))))
    line = Scribble((Stroke(((0.3, 0.2), (0.6, 0.7)), 0.1),))
    for shape in (triangle, line):
        (region,) = fit_layout(build_layout([Region("object", shape)]), SQUARE, target_size)
        before, after = rasterize_shape(shape, *SQUARE), rasterize_shape(region.shape, *target_size)
        old_sides, new_sides = (np.diff(np.reshape(get_pixel_bounds(b), (2, 2)), axis=0) for b in (before, after))
        assert new_sides == pytest.approx(old_sides, abs=2)
        assert after.sum() == pytest.approx(before.sum(), rel=0.03)


def test_fit_changes_only_shapes():
    layout = Layout((Region("sign", Box(0.1, 0.1, 0.4, 0.4), 0, "a red sign", 2, "OPEN", "a1"),), "a street")
    fitted = fit_layout(layout, SQUARE, WIDE)
    assert fitted.caption == layout.caption
    assert vars(fitted[0]) == vars(layout[0]) | {"shape": fitted[0].shape}
    assert fit_layout(layout, SQUARE, Size(64, 64)) == layout
    assert fit_layout(Layout(caption="a street"), SQUARE, WIDE) == Layout(caption="a street")


def test_fit_keeps_every_shape_on_extreme_canvases():
    rng = random.Random(0)
    for _ in range(60):
        layout = create_random_layout(rng)
        source_size, target_size = rng.sample([Size(1, 16384), Size(16384, 1), sample_size(rng)], 2)
        fitted = fit_layout(layout, source_size, target_size)
        assert [type(region.shape) for region in fitted] == [type(region.shape) for region in layout]
        assert all(rasterize_shape(region.shape, 64, 64).any() for region in fitted)
