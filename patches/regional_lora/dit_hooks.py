"""Regional LoRAs on a diffusion transformer. Each acts on its regions' image tokens and regional prompt tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layout.geometry.size import Size
from ...layout.regions import Box
from ...layout.selection import has_phrase
from ..comfyui.forward_context import SegmentPrompt, get_forward_context
from ..comfyui.instance_cache import cache_per_instance
from ..comfyui.wrappers import Options
from ..models.dit.backbone import DiTBackbone
from ..models.dit.token_layout import TokenOffsets
from .hooks import LoRAForwardState, LoRASegment, RegionalLoRAHooks, group_segments, stack_segment_weights
from .layer_delta import LinearOrConv
from .spatial_weights import RegionalLoRA
from .token_weights import TokenWeights


class DiTLoRAHooks(RegionalLoRAHooks):
    def __init__(
        self, backbone: DiTBackbone, network: nn.Module, loras: Sequence[RegionalLoRA], latent_size: Size, crop_box: Box
    ) -> None:
        super().__init__(network, loras, latent_size, crop_box)
        self._backbone = backbone

    def _start_forward_pass(self, x: Tensor, model_inputs: dict[str, Any]) -> tuple[LoRAForwardState, Options]:
        options = model_inputs["transformer_options"]
        forward = get_forward_context(options)
        tokens = forward.token_layout
        if tokens is None:  # regional attention is inactive in this pass
            prompt_lengths = [model_inputs["context"].shape[1]]
            tokens, options = self._backbone.add_token_layout(
                options, self._network, x.shape, prompt_lengths, model_inputs
            )
        return LoRAForwardState(len(x), group_segments(forward.segments, by_prompt=True), tokens), options

    def _add_linear_deltas(self, layer_name: str, module: LinearOrConv, args: tuple[Tensor], output: Tensor) -> Tensor:
        x, tokens = self._reshape_to_tokens(args[0]), self._forward.token_layout
        if not (tokens and (offsets := self._backbone.locate_tokens(tokens, layer_name, x.shape[1]))):
            return output
        weights = self._get_token_weights(
            self._forward.segments, tokens.grid, tokens.frame_count, offsets, x.shape[1:-1]
        )
        token_output = output.reshape(len(x), -1, output.shape[-1])
        self._add_token_deltas(layer_name, x.flatten(1, -2), token_output, weights)
        return token_output.view(output.shape)

    def _reshape_to_tokens(self, tensor: Tensor) -> Tensor:
        """Return (batch, tokens, ...). Anima's layers may get a 3-D grid of tokens, and Krea 2's text fusion folds the
        tokens into the batch."""
        if tensor.ndim == 5:
            return tensor.flatten(1, 3)
        batch_size = self._forward.batch_size
        return tensor if len(tensor) == batch_size else tensor.unflatten(0, (batch_size, -1))

    @cache_per_instance
    def _get_token_weights(
        self, segments: tuple[LoRASegment, ...], grid: Size, frame_count: int, offsets: TokenOffsets, shape: torch.Size
    ) -> TokenWeights:
        """`shape` is (tokens, ...): the input's dimensions between its batch and its channels, which are flattened."""

        def compute_weights(segment: LoRASegment) -> Tensor:
            weights = torch.zeros(shape[0], len(self._loras))
            if offsets.image is not None:
                image_weights = self._compute_grid_weights(segment.tile_box, grid).repeat(frame_count, 1)
                weights += _align_weights(image_weights, offsets.image, shape[0])
            if offsets.text is not None and segment.prompt:
                weights += _align_weights(self._compute_text_weights(segment.prompt), offsets.text, shape[0])
            return weights.repeat_interleave(shape[1:].numel(), 0)

        return stack_segment_weights(segments, compute_weights)

    def _compute_text_weights(self, prompt: SegmentPrompt) -> Tensor:
        """Return (text tokens, LoRAs)."""
        is_selected = torch.tensor(
            [[has_phrase(region, lora.phrase) for region in prompt.layout] for lora in self._loras], dtype=torch.bool
        )
        return (torch.where(is_selected, prompt.strengths.clamp(max=1), 0) @ prompt.regional_token_mask).T


def _align_weights(weights: Tensor, offset: int, token_count: int) -> Tensor:
    """Return `token_count` rows, with row 0 of `weights` at `offset`. Rows outside that range are dropped."""
    start = max(0, -offset)
    return F.pad(weights, (0, 0, max(0, offset), start + token_count))[start : start + token_count]
