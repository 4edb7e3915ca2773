"""Reserves more device memory than inference needs, and recognizes out-of-memory errors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor

from .sampling_context import Cond

type CondGroups = dict[str, list[Cond]]
"""A guider's conds by input name, such as "positive"."""


class _EnlargedShape(list[int]):
    """A latent shape with a larger batch. An inner wrapper estimates from `original`, so that reservations add up."""

    def __init__(self, batch_size: int, original: Sequence[int]) -> None:
        super().__init__([batch_size, *original[1:]])
        self.original = original


def create_memory_reservation_wrapper(
    estimate_bytes: Callable[[ModelPatcher, Sequence[int], CondGroups], float],
) -> Callable[..., Any]:
    """Return a PREPARE_SAMPLING wrapper that reserves `estimate_bytes(model, latent_shape, cond_groups)` bytes."""

    def reserve_memory(
        executor: WrapperExecutor,
        model: ModelPatcher,
        latent_shape: Sequence[int],
        cond_groups: CondGroups,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # ComfyUI derives the reservation from the latent's shape alone, so request a larger batch.
        original = getattr(latent_shape, "original", latent_shape)
        sample_bytes = model.model.memory_required([1, *original[1:]])
        added_count = max(0, math.ceil(estimate_bytes(model, original, cond_groups) / sample_bytes) - original[0])
        return executor(model, _EnlargedShape(latent_shape[0] + added_count, original), cond_groups, *args, **kwargs)

    return reserve_memory


def is_out_of_memory(error: Exception) -> bool:
    """Apple's MPS raises a bare `RuntimeError`, which ComfyUI's `is_oom` does not recognize."""
    return bool(comfy.model_management.is_oom(error)) or "MPS backend out of memory" in str(error)
