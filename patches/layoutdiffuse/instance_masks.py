"""The attention groups and class weights of a layout at one feature map size. They depend on no model weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...layout.geometry.rasterization import dilate_thin_shape, rasterize_shape
from ...layout.geometry.region_masks import FULL_IMAGE, rasterize_region_masks
from ...layout.geometry.size import Size
from ...layout.regions import Bitmap, Box, Scribble, Shape
from .instance_attention import InstanceAttention, split_instances

BOX_MODE = "boxes"
MASK_MODE = "masks"
MODES = (BOX_MODE, MASK_MODE)
DILATION_SCALE = 16
"""A scribble is dilated at this multiple of the feature map's size."""


class AdapterConfig(NamedTuple):
    """The attention pattern of the layout blocks. An adapter works only with the pattern that it was trained with."""

    mode: str = BOX_MODE
    background_attends_to_classes: bool = False
    """In box mode, whether background queries attend to keys and values that include the class embeddings.

    In the original implementation they do not: every position that the background attends to has the null embedding.
    """


class Instance(NamedTuple):
    """A region whose phrase has been resolved to a row of the class embedding table."""

    class_id: int
    shape: Shape
    strength: float = 1.0
    depth: float | None = None


class InstanceMasks(NamedTuple):
    """The layout input of a `LayoutBlock`. A position is an index into the flattened feature map."""

    class_weights: Tensor
    """(positions, len(class_ids)): the weight of each class embedding at each position. Each row sums to 1."""
    class_ids: Tensor
    """The classes that occur in the layout, followed by the null class."""
    instance_attentions: list[InstanceAttention]
    """The sum of their outputs is the mean over each position's instances. Empty in mask mode, where attention is
    global."""
    background_positions: Tensor
    """The positions outside all instances, which attend to the full feature map."""
    background_attends_to_classes: bool


def build_instance_masks(
    instances: Sequence[Instance],
    null_class_id: int,
    config: AdapterConfig,
    size: Size,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    crop_box: Box = FULL_IMAGE,
) -> InstanceMasks:
    """Return the masks for a feature map of `size` that covers `crop_box` of the layout."""
    position_count = size.height * size.width
    shapes = [instance.shape for instance in instances]
    depths = [instance.depth for instance in instances]
    masks = rasterize_region_masks(shapes, depths, size, crop_box, _rasterize_instance).reshape(-1, position_count)
    is_mask_mode = config.mode == MASK_MODE
    if is_mask_mode:
        # A position has one class. Smaller regions take priority, because a large one could cover them completely.
        is_assigned = np.zeros(position_count, np.bool_)
        for index in np.argsort(masks.sum(1), kind="stable"):
            masks[index] &= ~is_assigned
            is_assigned |= masks[index]
    overlap_counts = np.maximum(masks.sum(0), 1).astype(np.float32)

    class_ids = [*sorted({instance.class_id for instance in instances}), null_class_id]
    class_weights = np.zeros((len(class_ids), position_count), np.float32)
    for instance, mask in zip(instances, masks, strict=True):
        class_weights[class_ids.index(instance.class_id)] += np.where(mask, float(instance.strength), 0.0)
    # A position's weights sum to at most 1, so a strength above 1 has an effect only where regions overlap.
    class_weights /= np.maximum(class_weights.sum(0), overlap_counts)
    class_weights[-1] = 1 - class_weights.sum(0)

    groups = [] if is_mask_mode else split_instances(masks)
    return InstanceMasks(
        class_weights=torch.tensor(class_weights.T, device=device, dtype=dtype),
        class_ids=torch.tensor(class_ids, device=device),
        instance_attentions=[InstanceAttention(group, 1 / overlap_counts, device, dtype) for group in groups],
        background_positions=torch.tensor(np.flatnonzero(~masks.any(0)), device=device),
        background_attends_to_classes=config.background_attends_to_classes or is_mask_mode,
    )


def _rasterize_instance(shape: Shape, height: int, width: int) -> Bitmap:
    """Return a (height, width) bitmap. A box is rounded as in the original implementation."""
    if isinstance(shape, Scribble):
        shape = dilate_thin_shape(shape, DILATION_SCALE * height, DILATION_SCALE * width)
    if not isinstance(shape, Box):
        return rasterize_shape(shape, height, width)
    bitmap = np.zeros((height, width), np.bool_)
    bitmap[_quantize_interval(shape.y0, shape.height, height), _quantize_interval(shape.x0, shape.width, width)] = True
    return bitmap


def _quantize_interval(start: float, length: float, axis_size: int) -> slice:
    """Return the indices of an interval given in fractions of an axis. It uses float32, as the original does."""
    start_index = min(axis_size - 1, math.floor(np.float32(start) * np.float32(axis_size)))
    return slice(start_index, start_index + max(1, math.ceil(np.float32(length) * np.float32(axis_size))))
