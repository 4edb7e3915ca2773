"""The `paper` method: BoxDiff's published loss, latent update and iterative refinement."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...layout.geometry.size import Size
from ..comfyui.sampler_guidance import SamplerStep
from .attention_store import AttentionStore
from .context import GuidanceContext
from .latent_gradient import LatentGradientPass, select_backward_settings
from .loss_targets import LossTargets
from .losses import BoxConstraintTerms, compute_box_constraints

MAX_PAPER_MAP_AREA = 24 * 24
"""The largest attention map of the original implementation: SD 2.1 at 768 px."""
MAX_REFINEMENT_STEPS = 20

type LossReduction = Callable[[BoxConstraintTerms, Tensor], Tensor]
"""Takes the terms and the regions' strengths, and returns one loss per sample, (batch,)."""


def _compute_total_loss(terms: BoxConstraintTerms, strengths: Tensor) -> Tensor:
    """Return the sum of every term of every region, weighted by strength."""
    return (torch.stack(terms).sum(0) * strengths).sum(1)


def _compute_max_inner_loss(terms: BoxConstraintTerms, strengths: Tensor) -> Tensor:
    """Return the largest inner-box term, which is the loss that refinement minimizes."""
    return (terms.inner * strengths.clamp(max=1)).max(1).values


class PaperGuidance:
    """A `LatentUpdateFn` for one run."""

    def __init__(self, context: GuidanceContext) -> None:
        guider, layers = context.sampling.guider, context.layers
        self._context = context
        self._gradient_pass = LatentGradientPass(guider.inner_model, layers.coarse)
        self._backward_settings = select_backward_settings(guider, layers, context.sampling.noise.shape)
        map_area = math.prod(layers.get_map_size(context.sampling.noise.shape))
        self._is_update_clamped = not layers.is_paper_architecture or map_area > MAX_PAPER_MAP_AREA
        # Each term is a mean over positions, so the gradient at one position falls as the map's area grows.
        self._gradient_scale = max(1, map_area / MAX_PAPER_MAP_AREA)

    def __call__(self, step: SamplerStep) -> Tensor | None:
        active_targets = self._context.get_active_targets(step)
        if not active_targets:
            return None
        threshold = self._get_refinement_threshold(step)
        refinement = (
            torch.zeros_like(step.x) if threshold is None else self._refine_latent(step, active_targets, threshold)
        )
        refined_step = step._replace(x=step.x + refinement)
        update, losses = self._run_descent_step(refined_step, active_targets, _compute_total_loss)
        self._context.report.losses[step.step_index] = float(losses.sum(0).mean())
        return refinement + update

    def _get_refinement_threshold(self, step: SamplerStep) -> float | None:
        return self._context.config.get_refinement_threshold(
            timestep=self._context.get_timestep(step),
            next_timestep=self._context.get_next_timestep(step),
            is_first_step=step.step_index == 0 and not self._context.sampling.is_continuation,
        )

    def _refine_latent(self, step: SamplerStep, active_targets: Sequence[LossTargets], threshold: float) -> Tensor:
        """Return the sum of the updates that raise each sample's weakest region to an attention of `threshold`."""
        refinement = torch.zeros_like(step.x)
        is_unconverged = torch.ones(len(step.x), dtype=torch.bool, device=step.x.device)
        for iteration in range(MAX_REFINEMENT_STEPS):
            refined_step = step._replace(x=step.x + refinement)
            update, losses = self._run_descent_step(refined_step, active_targets, _compute_max_inner_loss)
            is_below_threshold = losses.amax(0) > 1 - threshold
            # The original implementation tests the loss from before the previous update, so a sample that needs
            # refinement gets one more update after it reaches the threshold.
            is_updated = is_below_threshold if iteration == 0 else is_unconverged
            refinement += update * is_updated.view(-1, *[1] * (update.ndim - 1))
            is_unconverged &= is_below_threshold
            if not is_unconverged.any():
                break
        return refinement

    def _run_descent_step(
        self, step: SamplerStep, active_targets: Sequence[LossTargets], reduce_terms: LossReduction
    ) -> tuple[Tensor, Tensor]:
        """Return the latent update and the losses before it, (prompts, batch)."""
        context = self._context
        losses: dict[LossTargets, Tensor] = {}  # a pass that is retried replaces its loss

        def compute_loss(targets: LossTargets, store: AttentionStore) -> Tensor:
            losses[targets] = reduce_terms(self._compute_terms(targets, store), targets.strengths)
            return losses[targets].sum()

        total_gradient = torch.zeros_like(step.x)
        for targets in active_targets:
            gradient, self._backward_settings = self._gradient_pass.compute_gradient(
                targets.prompt.cond, step, partial(compute_loss, targets), self._backward_settings
            )
            total_gradient += gradient
        update = context.compute_latent_update(
            step, self._gradient_scale * total_gradient, clamp=self._is_update_clamped
        )
        return update, torch.stack(list(losses.values())).detach()

    def _compute_terms(self, targets: LossTargets, store: AttentionStore) -> BoxConstraintTerms:
        """Return the loss terms of one prompt, and record their attention maps in the report."""
        context = self._context
        maps = store.compute_constraint_maps(targets)
        context.report.record_maps(targets, maps)
        masks = targets.get_region_masks(Size(*maps.shape[2:]))
        return compute_box_constraints(maps, masks, context.config.constraints)
