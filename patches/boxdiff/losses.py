"""The loss terms, as pure tensor functions: BoxDiff's as its original code computes them, and those of later papers.

A term takes `maps`, (batch, regions, height, width), and the `RegionMasks` of that size. It returns (batch, regions),
which is 0 where a region's attention is on target. The caller multiplies by the regions' strengths and sums.

To add a term, write such a function here, and then use it in a method:

- `paper` sums every field of `BoxConstraintTerms`. Add a field, and compute it in `compute_box_constraints`.
- `strict` sums `StrictGuidance._compute_position_loss`, which also decides whether a region is guided, and
  `StrictGuidance._compute_size_loss`. Add the term to one of them.

tests/reference/boxdiff.py has an independent implementation of both sums, which must get the term too.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import Constraints
from .loss_targets import LossTargets, RegionMasks

SPATIAL_DIMS = (-2, -1)
SOFTMAX_SCALE = 100
TOP_K_FRACTION = 0.2
CORNER_RADIUS = 1
"""The corner terms count the positions within this distance of a mask's edges."""
EXTENT_THRESHOLD_WEIGHT = 0.4
"""R&B's foreground threshold interpolates from the mean outside the region, at 0, to the mean inside it, at 1."""
EXTENT_SIGMOID_SLOPE = 20
EXTENT_TARGET_IOU = 0.85
"""R&B's loss is 0 from this IoU."""


class BoxConstraintTerms(NamedTuple):
    """Each is (batch, regions). Their sum over terms and regions is BoxDiff's loss (eq. 15)."""

    inner: Tensor
    outer: Tensor
    corner_x: Tensor
    corner_y: Tensor


def aggregate_phrase_maps(attention: Tensor, token_mask: Tensor) -> Tensor:
    """Sum `attention`, (batch, height, width, tokens), over each row of `token_mask`, (regions, tokens).

    Return (batch, regions, height, width).
    """
    return (attention @ token_mask.T).movedim(-1, 1)


def sharpen_attention(attention: Tensor, softmax_mask: Tensor) -> Tensor:
    """Return a low-temperature softmax of `attention` over the tokens in `softmax_mask`, and 0 for other tokens.

    The mask must exclude start tokens, which have the highest attention at every position.
    """
    return (attention * SOFTMAX_SCALE).masked_fill(~softmax_mask, -torch.inf).softmax(-1)


def normalize_maps(maps: Tensor) -> Tensor:
    """Shift and scale each map to the range from 0 to 1."""
    shifted = maps - maps.amin(SPATIAL_DIMS, keepdim=True)
    return shifted / shifted.amax(SPATIAL_DIMS, keepdim=True).clamp(min=1e-12)


def smooth_maps(maps: Tensor) -> Tensor:
    """Blur each map with the original implementation's 3 x 3 kernel."""
    weights = torch.tensor([-1.0, 0.0, -1.0], device=maps.device).exp()
    kernel = torch.outer(weights, weights) / weights.sum() ** 2
    padded = F.pad(maps, (1, 1, 1, 1), "reflect" if min(maps.shape[-2:]) > 1 else "replicate")
    return F.conv2d(padded.flatten(0, 1)[:, None], kernel[None, None]).view_as(maps)


def compute_constraint_maps(attention: Tensor, targets: LossTargets, include_padding: bool) -> Tensor:
    """Return the sharpened and smoothed phrase maps that `compute_box_constraints` takes."""
    sharpened = sharpen_attention(attention, targets.build_softmax_mask(include_padding))
    return smooth_maps(aggregate_phrase_maps(sharpened, targets.object_token_mask))


def compute_box_constraints(maps: Tensor, masks: RegionMasks, constraints: Constraints) -> BoxConstraintTerms:
    """Return BoxDiff's inner-box, outer-box and corner terms. A term that `constraints` disables is 0."""
    fraction = TOP_K_FRACTION if constraints.top_k else 1.0
    inner = 1 - _compute_top_k_mean(maps, masks.inside, fraction)  # eq. 4 and 5
    outer = corner_x = corner_y = torch.zeros_like(inner)
    if constraints.outer:
        outer = _compute_top_k_mean(maps, masks.outside, fraction)  # eq. 6 and 7
    if constraints.corner:
        maps_without_siblings = maps * (masks.inside | masks.outside)
        corner_x = _compute_corner_loss(maps_without_siblings, masks.inside, -2, constraints.corner_sampling)
        corner_y = _compute_corner_loss(maps_without_siblings, masks.inside, -1, constraints.corner_sampling)
    return BoxConstraintTerms(inner, outer, corner_x, corner_y)


def _compute_top_k_mean(maps: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """Return the mean of the k highest values inside `mask`, where k is `fraction` of its area and at least 1."""
    counts = (mask.sum(SPATIAL_DIMS).float() * fraction).long().clamp(min=1)
    top_values = (maps * mask).flatten(-2).topk(int(counts.max())).values
    ranks = torch.arange(top_values.shape[-1], device=maps.device)
    return (top_values * (ranks < counts[:, None])).sum(-1) / counts


def _compute_corner_loss(maps: Tensor, mask: Tensor, reduced_dim: int, corner_sampling: bool) -> Tensor:
    """Return the mean absolute error between the max projections of `maps` and `mask` (eq. 8 to 14).

    With `corner_sampling`, the error counts only near the two ends of the mask's projection.
    """
    mask_projection = mask.any(reduced_dim).float()
    error = (maps.max(reduced_dim).values - mask_projection).abs()
    if corner_sampling:
        indices = torch.arange(mask_projection.shape[-1], device=maps.device)
        start = mask_projection.argmax(-1, keepdim=True)
        stop = len(indices) - mask_projection.flip(-1).argmax(-1, keepdim=True)
        error = error * (((indices - start).abs() <= CORNER_RADIUS) | ((indices - stop).abs() <= CORNER_RADIUS))
    return error.mean(-1)


def compute_ratio_loss(maps: Tensor, masks: RegionMasks) -> Tensor:
    """Return Bounded Attention's loss: the squared fraction of a phrase's attention that is outside its region.

    The attention outside all regions of one phrase is divided equally among those regions.
    """
    inside = (maps * masks.inside).sum(SPATIAL_DIMS)
    outside = (maps * masks.outside).sum(SPATIAL_DIMS) / masks.sibling_counts
    return (outside / (inside + outside + 1e-12)).square()


def compute_self_attention_loss(maps: Tensor, masks: RegionMasks, is_subject: Tensor) -> Tensor:
    """Return the ratio loss of `maps` that hold each position's self-attention to each region.

    Background positions attend to a subject that extends beyond its region. Scenery counts as background, and its loss
    is 0. Attention between subjects is not penalized, because nested subjects need it.
    """
    background = ~masks.inside[is_subject].any(0)
    subject_masks = RegionMasks(masks.inside, background, sibling_counts=torch.ones_like(masks.sibling_counts))
    return compute_ratio_loss(maps, subject_masks) * is_subject


def compute_extent_loss(maps: Tensor, masks: RegionMasks) -> Tensor:
    """Return R&B's region-aware loss: the fractions of an object's bounding box and soft mask outside its region.

    The object is where the normalized map exceeds a threshold between its means inside and outside the region.
    """
    inside, outside = masks.inside, masks.outside
    normalized = normalize_maps(maps) * (inside | outside)
    inside_mean = _compute_masked_mean(normalized, inside)
    outside_mean = _compute_masked_mean(normalized, outside)
    margin = normalized - torch.lerp(outside_mean, inside_mean, EXTENT_THRESHOLD_WEIGHT)[..., None, None]
    box = _fill_bounding_box(margin > 0)
    iou = (box & inside).sum(SPATIAL_DIMS) / (box | inside).sum(SPATIAL_DIMS).clamp(min=1)

    # The box is not differentiable, so a straight-through estimator gives it the gradient of the map.
    box_loss = _compute_outside_fraction(box + (normalized - normalized.detach()), inside)
    mask_loss = _compute_outside_fraction((EXTENT_SIGMOID_SLOPE * margin).sigmoid() * (inside | outside), inside)
    return (box_loss + mask_loss / 2) * (1 - iou) * (iou < EXTENT_TARGET_IOU)


def _compute_masked_mean(maps: Tensor, mask: Tensor) -> Tensor:
    return (maps * mask).sum(SPATIAL_DIMS) / mask.sum(SPATIAL_DIMS).clamp(min=1)


def _compute_outside_fraction(object_mask: Tensor, region_mask: Tensor) -> Tensor:
    return 1 - (object_mask * region_mask).sum(SPATIAL_DIMS) / object_mask.sum(SPATIAL_DIMS).clamp(min=1)


def _fill_bounding_box(mask: Tensor) -> Tensor:
    """Return a boolean (..., height, width) mask of the smallest box that contains `mask`."""
    return _fill_interval(mask.any(-1))[..., :, None] & _fill_interval(mask.any(-2))[..., None, :]


def _fill_interval(mask: Tensor) -> Tensor:
    """Return a mask that is true from the first to the last true element of the last dimension."""
    return (mask.cumsum(-1) > 0) & (mask.flip(-1).cumsum(-1).flip(-1) > 0)
