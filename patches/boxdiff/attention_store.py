"""The interface through which the losses read attention. unet_attention.py and dit_attention.py implement it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...layout.geometry.size import Size
from ...layout.messages import Message
from ..comfyui.memory import CondGroups
from ..comfyui.wrappers import ApplyModelFn, ModelCall, Options
from .loss_targets import LossTargets


class AttentionStore(Protocol):
    """The attention of one forward pass. Every map is (batch, regions, height, width), a mean over heads and layers."""

    @property
    def is_empty(self) -> bool: ...

    def capture_attention(self, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
        """Run the model, and fill this store."""

    def enable_gradient(self, options: Options, use_checkpointing: bool) -> AbstractContextManager[None]:
        """Enclose a forward pass and its backward pass. `options` are the step's transformer options.

        `capture` is then differentiable, and raises `StopForward` after the last layer read.
        """

    def compute_phrase_maps(self, targets: LossTargets, batch_slice: slice = slice(None)) -> Tensor:
        """Return each position's total attention to the tokens that name each region's object."""

    def compute_constraint_maps(self, targets: LossTargets) -> Tensor:
        """Return the smoothed phrase maps, from 0 to 1, that `compute_box_constraints` takes."""

    def compute_fine_phrase_maps(self, targets: LossTargets) -> Tensor | None:
        """Return the phrase maps at twice the resolution, or None if the model has none. Needs `extended` layers."""

    def compute_self_attention_maps(self, targets: LossTargets) -> Tensor | None:
        """Return each position's attention to each region, or None on a transformer. Needs `extended` layers."""


class CapturedLayers(Protocol):
    def create_store(self) -> AttentionStore: ...


class LayerSelection(Protocol):
    """The layers of one model that the losses read, and the memory that a gradient through them needs."""

    @property
    def coarse(self) -> CapturedLayers:
        """The layers of the phrase maps and the constraint maps."""

    @property
    def extended(self) -> CapturedLayers:
        """`coarse`, and the layers of the fine phrase maps and the self-attention maps."""

    @property
    def is_paper_architecture(self) -> bool:
        """Whether the model has the structure of SD 1.x and 2.x, for which the paper's step size was tuned."""

    def get_map_size(self, latent_shape: Sequence[int]) -> Size:
        """Return the size of the phrase maps."""

    def needs_gradient_checkpointing(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> bool:
        """Return whether a pass that saves every activation would exceed the free memory."""

    def estimate_checkpointed_bytes(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> float:
        """Return the peak memory above the weights of a pass with gradient checkpointing."""

    def find_memory_shortfall(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> Message | None:
        """Return an error if that pass cannot fit the device of the loaded `model`."""
