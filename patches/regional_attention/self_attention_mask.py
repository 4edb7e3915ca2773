"""Masks self-attention between subjects, as in Bounded Attention. Pure tensor functions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout.geometry.scenery import MIN_SCENERY_AREA, MIN_SCENERY_WIDTH
from ...layout.geometry.size import Size
from .grouped_attention import GroupedAttentionMask, classify_image_tokens, weights_to_logit_bias

CLASSIFICATION_GRID = Size(96, 96)
"""Regions are classified once, on this grid, so that layers of every resolution agree."""
MIN_NESTED_OVERLAP = 0.5
"""As a fraction of the smaller region's area."""


class SubjectRelations(NamedTuple):
    is_subject: Tensor
    """(regions,): false for scenery."""
    is_nested: Tensor
    """(regions, regions): true where one region lies mostly inside the other, such as sunglasses on a rabbit."""


def classify_subjects(region_masks: Tensor) -> SubjectRelations:
    """`region_masks` is (regions, height, width), on `CLASSIFICATION_GRID`."""
    areas, widths = region_masks.float().mean((1, 2)), region_masks.any(1).float().mean(1)
    is_scenery = (areas >= MIN_SCENERY_AREA) | (widths >= MIN_SCENERY_WIDTH)
    flat_masks = region_masks.flatten(1).float()
    overlaps = flat_masks @ flat_masks.T
    smaller_areas = torch.minimum(overlaps.diag()[:, None], overlaps.diag())
    return SubjectRelations(~is_scenery, overlaps >= MIN_NESTED_OVERLAP * smaller_areas)


def build_self_attention_mask(
    region_masks: Tensor, relations: SubjectRelations, strengths: Tensor, is_isolating: bool, key_count: int
) -> GroupedAttentionMask:
    """Return a mask under which subjects do not attend to each other, unless they are nested.

    Attention to and from the background is unmasked. Scenery counts as background, which keeps the scene coherent.
    """
    membership, classes = classify_image_tokens(region_masks & relations.is_subject[:, None, None])
    is_unrelated = membership @ relations.is_nested.float() @ membership.T == 0
    query_strengths = (membership * strengths).amax(1)
    # A subject's queries mask the background's keys only while the subject is isolated.
    key_strengths = torch.where(membership.any(1), query_strengths, 1.0 if is_isolating else 0.0)
    weights = torch.where(is_unrelated, 1 - torch.minimum(query_strengths[:, None], key_strengths), 1.0)
    # One more class, which is never masked, for extra keys such as a reference image's.
    key_classes = torch.cat([classes, torch.full((key_count - len(classes),), len(membership))])
    return GroupedAttentionMask(classes, key_classes, F.pad(weights_to_logit_bias(weights), (0, 1)))
