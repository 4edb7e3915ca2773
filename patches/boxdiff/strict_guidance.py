"""The gradient guidance of the `strict` method: losses from Bounded Attention, BoxDiff and R&B, at early timesteps."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...layout.geometry.size import Size
from ..comfyui.sampler_guidance import SamplerStep
from .attention_store import AttentionStore
from .config import Constraints
from .context import GuidanceContext
from .latent_gradient import LatentGradientPass, select_backward_settings
from .loss_targets import LossTargets, RegionMasks
from .losses import (
    compute_box_constraints,
    compute_extent_loss,
    compute_ratio_loss,
    compute_self_attention_loss,
)


class StrictConstants(NamedTuple):
    min_timestep: int
    """The exclusive lower bound of the timesteps that get a gradient."""
    position_loss_threshold: float
    """A region with a lower position loss is not guided."""
    size_loss_weight: float


UNET_CONSTANTS = StrictConstants(min_timestep=700, position_loss_threshold=0.2, size_loss_weight=1)
"""The first two are Bounded Attention's."""
DIT_CONSTANTS = StrictConstants(min_timestep=750, position_loss_threshold=0.05, size_loss_weight=0.1)
"""The position loss has one of the UNet's two terms. At full weight, the size terms deform objects."""
SMALL_REGION_AREA = 9
"""In positions of the coarse map. The loss of a smaller region also uses the fine map."""


class StrictGuidance:
    """A `LatentUpdateFn` for one run. No loss depends on an earlier step, so a split run equals a single run."""

    def __init__(self, context: GuidanceContext) -> None:
        guider, layers = context.sampling.guider, context.layers
        self._context = context
        self._constants = DIT_CONSTANTS if context.is_dit else UNET_CONSTANTS
        self._gradient_pass = LatentGradientPass(guider.inner_model, layers.extended)
        self._backward_settings = select_backward_settings(guider, layers, context.sampling.noise.shape)

    def __call__(self, step: SamplerStep) -> Tensor | None:
        context = self._context
        timestep = context.get_timestep(step)
        if timestep <= self._constants.min_timestep or not (active_targets := context.get_active_targets(step)):
            return None
        gradients = []
        for targets in active_targets:
            gradient, self._backward_settings = self._gradient_pass.compute_gradient(
                targets.prompt.cond, step, partial(self._compute_total_loss, targets), self._backward_settings
            )
            gradients.append(gradient)
        return context.compute_latent_update(step, torch.stack(gradients).sum(0), clamp=True)

    def _compute_total_loss(self, targets: LossTargets, store: AttentionStore) -> Tensor | None:
        """Return the strength-weighted sum over the misplaced regions of all samples, or None if there are none."""
        phrase_maps = store.compute_phrase_maps(targets)
        masks = targets.get_region_masks(Size(*phrase_maps.shape[2:]))
        position_loss = self._compute_position_loss(phrase_maps, masks, targets, store)
        # NaN counts as misplaced, so that it reaches the check for a non-finite gradient.
        is_misplaced = (position_loss >= self._constants.position_loss_threshold) | position_loss.isnan()
        if not is_misplaced.any():
            return None
        size_loss = self._constants.size_loss_weight * self._compute_size_loss(phrase_maps, masks, targets, store)
        return ((position_loss + size_loss) * is_misplaced * targets.strengths).sum()

    def _compute_position_loss(
        self, phrase_maps: Tensor, masks: RegionMasks, targets: LossTargets, store: AttentionStore
    ) -> Tensor:
        """Return (batch, regions): the terms that move an object into its region, in place of BoxDiff's inner term."""
        cross_attention_loss = compute_ratio_loss(phrase_maps, masks)
        is_small = masks.inside.sum((1, 2)) < SMALL_REGION_AREA
        if is_small.any() and (fine_maps := store.compute_fine_phrase_maps(targets)) is not None:
            fine_loss = compute_ratio_loss(fine_maps, targets.get_region_masks(Size(*fine_maps.shape[2:])))
            cross_attention_loss = torch.where(is_small, (cross_attention_loss + fine_loss) / 2, cross_attention_loss)
        if (self_attention_maps := store.compute_self_attention_maps(targets)) is None:
            return cross_attention_loss
        return cross_attention_loss + compute_self_attention_loss(self_attention_maps, masks, targets.is_subject)

    def _compute_size_loss(
        self, phrase_maps: Tensor, masks: RegionMasks, targets: LossTargets, store: AttentionStore
    ) -> Tensor:
        """Return (batch, regions): the terms that fit an object's size to its region, which a ratio loss does not."""
        terms = compute_box_constraints(store.compute_constraint_maps(targets), masks, Constraints())
        return terms.outer + terms.corner_x + terms.corner_y + compute_extent_loss(phrase_maps, masks)
