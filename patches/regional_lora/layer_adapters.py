"""All regional LoRAs of one layer, on the device.

Low-rank deltas are concatenated along the rank, so any number of them is three operators: the down projection, the
multiplication by each token's weights, and the up projection into the layer's output.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout.geometry.size import Size
from .layer_delta import LayerDelta, LinearOrConv, create_delta_function, get_rank, load_factors
from .token_weights import TokenWeights

MAX_BATCHED_RANK = 64
"""A concatenated delta is also computed at the other LoRAs' tokens. Above this rank, a separate call costs less."""


class RegionalDelta(NamedTuple):
    lora_index: int
    delta: LayerDelta
    strength: float


class _ConcatenatedDeltas:
    """Low-rank deltas for the same output channels."""

    def __init__(self, entries: Sequence[RegionalDelta], device: torch.device, dtype: torch.dtype) -> None:
        factors = [load_factors(entry.delta, entry.strength, device, dtype) for entry in entries]
        self.down, self._up = (torch.cat(parts) for parts in zip(*factors, strict=True))
        self.lora_indices = tuple(entry.lora_index for entry in entries)
        self._channels = entries[0].delta.output_slice
        ranks = torch.tensor([len(down) for down, _ in factors])
        self._delta_indices = None if (ranks == ranks[0]).all() else torch.repeat_interleave(ranks).to(device)

    def add_up_projection(self, output: Tensor, hidden: Tensor, weights: Tensor) -> None:
        """All are (batch, tokens, ...). `hidden` is the down projection, and `weights` has one column per delta."""
        if self._delta_indices is not None:
            weights = weights.index_select(2, self._delta_indices)
        hidden.unflatten(2, (weights.shape[2], -1)).mul_(weights[..., None])
        output[..., self._channels].baddbmm_(hidden, self._up.expand(len(hidden), -1, -1))


class LayerAdapters:
    """The methods change `output` in place."""

    def __init__(
        self, module: LinearOrConv, entries: Sequence[RegionalDelta], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._module, self._functions = module, []
        entries_by_channels = defaultdict(list)
        for entry in entries:
            lora_index, delta, strength = entry
            if 0 < get_rank(delta) <= MAX_BATCHED_RANK:
                entries_by_channels[delta.output_slice].append(entry)
            else:
                function = create_delta_function(delta, module, strength, device, dtype)
                self._functions.append((lora_index, delta.output_slice, function))
        self._batches = [_ConcatenatedDeltas(group, device, dtype) for group in entries_by_channels.values()]

    def add_linear_deltas(self, x: Tensor, output: Tensor, token_weights: TokenWeights) -> None:
        """`x` and `output` are (batch, tokens, channels)."""
        for batch in self._batches:
            if span := token_weights.select_span(batch.lora_indices, x.device, x.dtype):
                hidden = torch.bmm(x[:, span.token_slice], batch.down.T.expand(len(x), -1, -1))
                batch.add_up_projection(output[:, span.token_slice], hidden, span.weights[: len(x)])
        for lora_index, channels, compute_delta in self._functions:
            if tokens := token_weights.select_tokens(lora_index, x.device, x.dtype):
                # A delta is linear, so weighting its input is equivalent to weighting its output.
                weighted_input = x.index_select(1, tokens.indices).mul_(tokens.weights[: len(x)])
                output[..., channels].index_add_(1, tokens.indices, compute_delta(weighted_input))

    def add_convolution_deltas(self, x: Tensor, output: Tensor, token_weights: TokenWeights) -> None:
        """`x` and `output` are (batch, channels, height, width)."""
        for batch in self._batches:
            if span := token_weights.select_span(batch.lora_indices, x.device, x.dtype):
                down = batch.down.view(len(batch.down), -1, *self._module.kernel_size)
                hidden = self._module._conv_forward(x, down, None).flatten(2).mT
                tokens = output.view(*output.shape[:2], -1).mT
                batch.add_up_projection(tokens[:, span.token_slice], hidden[:, span.token_slice], span.weights)
        if self._functions:
            self._add_window_deltas(x, output, token_weights)

    def _add_window_deltas(self, x: Tensor, output: Tensor, token_weights: TokenWeights) -> None:
        module = self._module
        y_padding, x_padding = module.padding
        mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
        padded = F.pad(x, (x_padding, x_padding, y_padding, y_padding), mode) if y_padding or x_padding else x
        for lora_index, channels, compute_delta in self._functions:
            if window := token_weights.select_window(lora_index, Size(*output.shape[2:]), x.device, x.dtype):
                input_y, input_x = (
                    slice(span.start * stride, (span.stop - 1) * stride + kernel_size)
                    for span, stride, kernel_size in zip(
                        (window.y_slice, window.x_slice), module.stride, module.kernel_size, strict=True
                    )
                )
                delta = compute_delta(padded[:, :, input_y, input_x])
                output[:, channels, window.y_slice, window.x_slice].addcmul_(delta, window.weights)


class StackedAdapters:
    """Computes a linear layer's complete output once under each LoRA, with one batched product for all of them."""

    def __init__(
        self,
        module: LinearOrConv,
        entries_by_lora: Sequence[Sequence[RegionalDelta]],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        max_rank = max(1, *(sum(get_rank(entry.delta) for entry in entries) for entries in entries_by_lora))
        self._down, self._up = (
            torch.zeros(len(entries_by_lora), max_rank, size, device=device, dtype=dtype)
            for size in (module.in_features, module.out_features)
        )
        self._functions = []
        for index, entries in enumerate(entries_by_lora):
            start = 0
            for _, delta, strength in entries:
                if rank := get_rank(delta):
                    rows = index, slice(start, start + rank)
                    self._down[rows], self._up[rows] = load_factors(delta, strength, device, dtype)
                    start += rank
                else:
                    self._functions.append((index, create_delta_function(delta, module, strength, device, dtype)))

    def compute_outputs(self, x: Tensor, output: Tensor) -> Tensor:
        """Return (LoRAs, *output.shape), from the layer's input and output."""
        hidden = torch.bmm(x.flatten(0, -2).expand(len(self._down), -1, -1), self._down.mT)
        outputs = torch.baddbmm(output.flatten(0, -2), hidden, self._up).unflatten(1, output.shape[:-1])
        for index, compute_delta in self._functions:
            outputs[index].add_(compute_delta(x))
        return outputs
