"""The loss terms, their masks and the schedules, on synthetic attention maps."""

import pytest
import torch
from helpers.sampling import create_loss_targets
from layout_control.layout.geometry.size import Size
from layout_control.layout.regions import Box, Region
from layout_control.patches.boxdiff.config import BoxDiffConfig, Constraints
from layout_control.patches.boxdiff.losses import (
    compute_box_constraints,
    compute_extent_loss,
    compute_ratio_loss,
    compute_self_attention_loss,
    sharpen_attention,
)
from layout_control.patches.comfyui import keys
from layout_control.patches.conditioning.layout_conditioning import LayoutConditioning, RegionConditioning

LEFT_BOX = Box(0, 0.25, 0.25, 0.5)
RIGHT_BOX = Box(0.5, 0.5, 0.875, 0.875)
MAP_SIZE = Size(16, 16)


def create_targets(boxes, tokens=None, word_counts=(10,)):
    """`tokens` has one token index per box, and `word_counts` has the number of words in each 77-token chunk."""
    tokens = tokens or range(1, len(boxes) + 1)
    regions = tuple(
        RegionConditioning(Region("object", box), (token,)) for box, token in zip(boxes, tokens, strict=True)
    )
    words = tuple(77 * chunk + 1 + offset for chunk, count in enumerate(word_counts) for offset in range(count))
    cond = {"cross_attn": torch.ones(1, 77 * len(word_counts), 8), keys.LAYOUT: LayoutConditioning(regions, words)}
    return create_loss_targets(cond, Size(64, 64))


def test_sharpen_attention_excludes_start_token_of_every_chunk():
    attention = torch.full((154,), 1e-4).index_fill(0, torch.tensor([0, 77]), 0.45)
    attention[80] = 0.08
    softmax_mask = create_targets([LEFT_BOX], word_counts=(75, 5)).build_softmax_mask(include_padding=True)
    assert sharpen_attention(attention, softmax_mask)[80] > 0.9


def test_softmax_mask_without_padding_contains_only_words():
    softmax_mask = create_targets([LEFT_BOX], word_counts=(3, 2)).build_softmax_mask(include_padding=False)
    assert softmax_mask.nonzero().flatten().tolist() == [1, 2, 3, 78, 79]


@pytest.mark.parametrize(
    "box", [Box(0.5, 0.5, 0.501, 0.501), Box(0.999, 0.999, 1, 1), Box(0, 0, 1, 0.99), Box(0, 0, 1, 1)]
)
def test_losses_have_finite_gradients_for_extreme_boxes(box):
    maps = torch.rand(1, 1, *MAP_SIZE, generator=torch.Generator().manual_seed(0)).requires_grad_()
    masks = create_targets([box]).get_region_masks(MAP_SIZE)
    terms = compute_box_constraints(maps, masks, Constraints())
    assert torch.stack(terms).isfinite().all()
    (inner_gradient,) = torch.autograd.grad(terms.inner.sum(), maps)
    assert inner_gradient[0][masks.inside].sum() == pytest.approx(-1)
    (extent_gradient,) = torch.autograd.grad(compute_extent_loss(maps, masks).sum(), maps)
    assert extent_gradient.isfinite().all()


@pytest.mark.parametrize(
    ("constraints", "disabled_terms"),
    [(Constraints(outer=False), {"outer"}), (Constraints(corner=False), {"corner_x", "corner_y"})],
)
def test_disabled_constraint_zeroes_only_its_terms(constraints, disabled_terms):
    maps = torch.rand(1, 1, *MAP_SIZE, generator=torch.Generator().manual_seed(0))
    masks = create_targets([RIGHT_BOX]).get_region_masks(MAP_SIZE)
    all_terms = compute_box_constraints(maps, masks, Constraints())._asdict()
    for name, term in compute_box_constraints(maps, masks, constraints)._asdict().items():
        assert term.item() == (0 if name in disabled_terms else all_terms[name].item())


def test_losses_do_not_penalize_attention_in_region_with_same_token():
    masks = create_targets([LEFT_BOX, RIGHT_BOX], tokens=[3, 3]).get_region_masks(MAP_SIZE)
    both_boxes = masks.inside.any(0).float().expand(1, 2, *MAP_SIZE)
    assert torch.stack(compute_box_constraints(both_boxes, masks, Constraints())).sum() == 0
    assert compute_ratio_loss(both_boxes, masks).sum() == 0
    assert compute_extent_loss(both_boxes, masks).tolist() == [[0, 0]]

    left_box_only = masks.inside[0].expand(1, 2, *MAP_SIZE) + 1e-3
    assert compute_box_constraints(left_box_only, masks, Constraints()).inner[0, 1] > 0.99
    left_loss, right_loss = compute_ratio_loss(left_box_only, masks)[0]
    assert left_loss < 0.01
    assert right_loss > 0.5


@pytest.mark.parametrize(("width", "expected"), [(6, 0), (7, 0), (8, 0.25 * 1.5 * 0.25), (12, 0.5 * 1.5 * 0.5)])
def test_extent_loss_penalizes_object_wider_than_box(width, expected):
    """The box has width 6, and width 7 exceeds the target IoU. The loss is 1.5 * outside fraction * (1 - IoU)."""
    maps = torch.full((1, 1, *MAP_SIZE), 0.01)
    maps[..., 8:14, 14 - width : 14] = 0.2
    masks = create_targets([RIGHT_BOX]).get_region_masks(MAP_SIZE)
    assert compute_extent_loss(maps, masks).item() == pytest.approx(expected, abs=0.001)


def test_self_attention_loss_penalizes_only_background_attention_to_subjects():
    meadow, rabbit, glasses = Box(0, 0.5, 1, 1), Box(0.125, 0.25, 0.5, 0.75), Box(0.25, 0.375, 0.375, 0.5)
    targets = create_targets([meadow, rabbit, glasses])
    masks = targets.get_region_masks(Size(8, 8))
    attention_from_rabbit = masks.inside[1].float().expand(1, 3, 8, 8)
    assert compute_self_attention_loss(attention_from_rabbit, masks, targets.is_subject).tolist() == [[0, 0, 0]]
    # The rabbit covers 12 of the 64 positions, and the glasses cover 1.
    uniform_attention_loss = compute_self_attention_loss(torch.ones(1, 3, 8, 8), masks, targets.is_subject)
    assert uniform_attention_loss[0].tolist() == pytest.approx([0, (52 / 64) ** 2, (52 / 53) ** 2])


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([Box(0.05, 0.03, 0.45, 0.98), Box(0.55, 0.03, 0.95, 0.98)], [True, True]),
        ([Box(0.05, 0.05, 0.45, 0.94), Box(0.55, 0.05, 0.95, 0.94)], [True, True]),
        ([Box(0, 0, 0.5, 1), Box(0.5, 0, 1, 1)], [True, True]),
        ([Box(0, 0, 1, 0.3), Box(0.08, 0.1, 0.92, 1), Box(0.2, 0.5, 0.8, 0.7)], [False, False, True]),
    ],
)
def test_is_subject_accepts_full_height_boxes_and_rejects_scenery(boxes, expected):
    assert create_targets(boxes).is_subject.tolist() == expected


def test_schedules_match_original_implementation_at_50_steps():
    timesteps = list(range(981, 0, -20))
    config = BoxDiffConfig(refine=True)
    assert sum(map(config.is_guided, timesteps)) == 25
    expected_step_sizes = (20 * torch.linspace(1, 0.5, 50).sqrt()).tolist()
    assert [config.compute_step_size(timestep) for timestep in timesteps] == pytest.approx(expected_step_sizes)
    thresholds = {
        index: config.get_refinement_threshold(timestep, timestep - 20, is_first_step=index == 0)
        for index, timestep in enumerate(timesteps)
    }
    assert {index: threshold for index, threshold in thresholds.items() if threshold} == {0: 0.05, 10: 0.5, 20: 0.8}
