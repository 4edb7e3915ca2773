"""Renders batches of the toy Flux's scenes with tensor operations."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..shapes import COLORS, KINDS, RGB, SceneObject, WidthHeight, rasterize_shape
from .scenes import GROUND_COLORS, MAX_SIDE_FRACTION, SKY_COLORS, BackgroundBand, Scene

TEMPLATE_SIDE = 512
MAX_OBJECT_COUNT = max(MAX_SIDE_FRACTION)
PADDING_OBJECT = SceneObject(KINDS[0], "red", (-2, -2, -1, -1))
"""Lies outside the image, so it covers no pixel."""


def _pack_band(band: BackgroundBand, rgb: RGB, horizon: int) -> list[float]:
    return [*(channel + band.brightness_offset for channel in rgb), band.gradient, horizon, 0, 0, 0]


def _pack_object(scene_object: SceneObject) -> list[float]:
    return [*COLORS[scene_object.color], KINDS.index(scene_object.kind), *scene_object.box]


def pack_scenes(scenes: Sequence[Scene]) -> Tensor:
    """Return a (len(scenes), 2 + MAX_OBJECT_COUNT, 8) tensor with a row for the sky, the ground and each object.

    A band's row is (R, G, B, gradient, horizon, 0, 0, 0). An object's is (R, G, B, kind, left, top, right, bottom).
    """
    packed_scenes = []
    for scene in scenes:
        sky_row = _pack_band(scene.sky, SKY_COLORS[scene.sky.color], scene.horizon)
        ground_row = _pack_band(scene.ground, GROUND_COLORS[scene.ground.color], scene.horizon)
        padding = (PADDING_OBJECT,) * (MAX_OBJECT_COUNT - len(scene.objects))
        packed_scenes.append([sky_row, ground_row, *map(_pack_object, scene.objects + padding)])
    return torch.from_numpy(np.array(packed_scenes, np.float32))


@cache
def _get_shape_templates(device: torch.device) -> Tensor:
    """Return one square mask per kind, with a side of `TEMPLATE_SIDE` plus an empty 1-pixel border."""
    box = (1, 1, TEMPLATE_SIDE + 1, TEMPLATE_SIDE + 1)
    padded_size = (TEMPLATE_SIDE + 2, TEMPLATE_SIDE + 2)
    return torch.tensor(np.stack([rasterize_shape(kind, box, padded_size) for kind in KINDS])).to(device)


def _compute_template_indices(coordinates: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    """Map pixel coordinates on one axis to template indices. Those outside [start, stop) map to the empty border."""
    return ((coordinates - start) / (stop - start) * TEMPLATE_SIDE + 1).clamp(0, TEMPLATE_SIDE + 1).long()


def render_packed_scenes(packed_scenes: Tensor, image_size: WidthHeight) -> Tensor:
    """Return (batch, 3, height, width) images in [-1, 1] for the result of `pack_scenes`."""
    width, height = image_size
    x = torch.arange(width).to(packed_scenes) + 0.5
    y = torch.arange(height).to(packed_scenes)[:, None] + 0.5
    sky_row, ground_row, *object_rows = packed_scenes[..., None, None].unbind(1)
    horizon = sky_row[:, 4:5]
    is_sky = y < horizon
    band = torch.where(is_sky, sky_row, ground_row)
    horizon_proximity = torch.where(is_sky, y / horizon, (height - y) / (height - horizon))
    images = band[:, :3] + band[:, 3:4] * (2 * horizon_proximity - 1)
    templates = _get_shape_templates(packed_scenes.device)
    for object_row in object_rows:
        kind_index, left, top, right, bottom = object_row[:, 3:].split(1, dim=1)
        row_indices = _compute_template_indices(y, top, bottom)
        column_indices = _compute_template_indices(x, left, right)
        images = torch.where(templates[kind_index.long(), row_indices, column_indices], object_row[:, :3], images)
    return images.div_(127.5).sub_(1)


def convert_to_pixels(images: Tensor) -> NDArray[np.uint8]:
    """Return (batch, height, width, 3) 8-bit pixels for (batch, 3, height, width) `images` in [-1, 1]."""
    return ((images + 1) * 127.5).round().clamp(0, 255).byte().movedim(1, -1).cpu().numpy()


def render_scene(scene: Scene) -> NDArray[np.uint8]:
    """Return (height, width, 3) pixels."""
    return convert_to_pixels(render_packed_scenes(pack_scenes([scene]), scene.size))[0]
