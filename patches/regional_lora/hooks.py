"""Adds each regional LoRA's output at its tokens, through module hooks that last for one run. No weight is changed."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...layout.geometry.region_masks import compose_crop_boxes
from ...layout.geometry.size import Size
from ...layout.regions import Box
from ..comfyui.forward_context import BatchSegment, SegmentPrompt, TokenLayout
from ..comfyui.instance_cache import cache_device_tensors, cache_per_instance, clear_instance_cache
from ..comfyui.monkeypatches import force_module_calls
from ..comfyui.wrappers import Options
from .layer_adapters import LayerAdapters, RegionalDelta
from .layer_coverage import verify_layer_calls
from .layer_delta import LinearOrConv, is_convolution
from .spatial_weights import RegionalLoRA, compute_spatial_weights
from .token_weights import TokenWeights


class LoRASegment(NamedTuple):
    """Consecutive samples whose LoRA weights are equal."""

    sample_count: int
    tile_box: Box | None
    prompt: SegmentPrompt | None


@dataclass
class LoRAForwardState:
    """The state of one forward pass. Module hooks receive no transformer options, so they read it here."""

    batch_size: int = 0
    segments: tuple[LoRASegment, ...] = ()
    token_layout: TokenLayout | None = None
    """Diffusion transformers only. The rest is for UNets only."""
    block_sizes: dict[str, Size] = field(default_factory=dict)
    """The feature map size of each block that has started."""
    text_inputs: dict[nn.Module, Tensor] = field(default_factory=dict)
    """The input of each key or value projection that has run."""
    time_deltas: Tensor | None = None
    """(batch, LoRAs, channels): each LoRA's change to the time embedding."""


class RegionalLoRAHooks(ABC):
    """A subclass maps each linear layer's tokens to positions."""

    STACKED_LAYER_SUFFIXES: tuple[str, ...] = ()
    """The layers for which the subclass loads `StackedAdapters` instead."""

    def __init__(self, network: nn.Module, loras: Sequence[RegionalLoRA], latent_size: Size, crop_box: Box) -> None:
        self._network, self._loras, self._latent_size, self._crop_box = network, loras, latent_size, crop_box
        self._deltas_by_layer: dict[str, list[RegionalDelta]] = defaultdict(list)
        for index, lora in enumerate(loras):
            for delta, strength in lora.deltas:
                self._deltas_by_layer[delta.layer_name].append(RegionalDelta(index, delta, strength))
        self._layers = {name: network.get_submodule(name) for name in self._deltas_by_layer}
        self._forward = LoRAForwardState()

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        """Enclose a whole run and not one pass, because BoxDiff runs layers again after the pass has returned."""
        with ExitStack() as stack:
            stack.callback(clear_instance_cache, self)
            stack.enter_context(force_module_calls(self._layers.values()))
            stack.enter_context(verify_layer_calls(self._network, self._layers))
            for handle in self._register_hooks():
                stack.enter_context(handle)
            yield

    def _register_hooks(self) -> Iterator[RemovableHandle]:
        yield self._network.register_forward_pre_hook(self._handle_network_input, with_kwargs=True)
        for layer_name, module in self._layers.items():
            hook = self._add_convolution_deltas if is_convolution(module) else self._add_linear_deltas
            yield module.register_forward_hook(partial(hook, layer_name))

    def _handle_network_input(
        self, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """This runs after every APPLY_MODEL wrapper, whatever the order of the nodes."""
        self._preload_adapters(args[0].device, args[0].dtype)
        self._forward, options = self._start_forward_pass(args[0], kwargs)
        return args, {**kwargs, "transformer_options": options}

    @abstractmethod
    def _start_forward_pass(self, x: Tensor, model_inputs: dict[str, Any]) -> tuple[LoRAForwardState, Options]:
        """Return the pass's state and its transformer options."""

    @abstractmethod
    def _add_linear_deltas(
        self, layer_name: str, module: LinearOrConv, args: tuple[Tensor], output: Tensor
    ) -> Tensor | None:
        """The forward hook of a linear layer."""

    def _add_convolution_deltas(
        self, layer_name: str, module: LinearOrConv, args: tuple[Tensor], output: Tensor
    ) -> None:
        weights = self._get_image_weights(self._forward.segments, Size(*output.shape[-2:]))
        adapters = self._load_adapters(layer_name, output.device, output.dtype)
        adapters.add_convolution_deltas(args[0].to(output.dtype), output, weights)

    def _add_token_deltas(self, layer_name: str, x: Tensor, output: Tensor, weights: TokenWeights) -> None:
        adapters = self._load_adapters(layer_name, output.device, output.dtype)
        adapters.add_linear_deltas(x.to(output.dtype), output, weights)

    @cache_per_instance
    def _preload_adapters(self, device: torch.device, dtype: torch.dtype) -> None:
        """Allocated between a pass's activations, the adapters would fragment the heap, and each upload would wait."""
        for layer_name in self._layers:
            if not layer_name.endswith(self.STACKED_LAYER_SUFFIXES):
                self._load_adapters(layer_name, device, dtype)

    @cache_device_tensors
    def _load_adapters(self, layer_name: str, device: torch.device, dtype: torch.dtype) -> LayerAdapters:
        return LayerAdapters(self._layers[layer_name], self._deltas_by_layer[layer_name], device, dtype)

    @cache_per_instance
    def _compute_latent_weights(self, tile_box: Box) -> Tensor:
        size = Size(round(self._latent_size.height * tile_box.height), round(self._latent_size.width * tile_box.width))
        return compute_spatial_weights(self._loras, size, compose_crop_boxes(self._crop_box, tile_box))

    def _compute_grid_weights(self, tile_box: Box | None, grid: Size) -> Tensor:
        """Return (positions, LoRAs). A tile at an unknown offset gets no LoRA."""
        if tile_box is None:
            return torch.zeros(grid.height * grid.width, len(self._loras))
        return F.adaptive_avg_pool2d(self._compute_latent_weights(tile_box), grid).flatten(1).T

    @cache_per_instance
    def _get_image_weights(self, segments: tuple[LoRASegment, ...], grid: Size) -> TokenWeights:
        return stack_segment_weights(segments, lambda segment: self._compute_grid_weights(segment.tile_box, grid))


def stack_segment_weights(
    segments: Sequence[LoRASegment], compute_weights: Callable[[LoRASegment], Tensor]
) -> TokenWeights:
    """`compute_weights` returns (tokens, LoRAs)."""
    samples = []
    for segment in segments:
        samples += [compute_weights(segment)] * segment.sample_count
    return TokenWeights(torch.stack(samples))


def group_segments(segments: Sequence[BatchSegment], *, by_prompt: bool) -> tuple[LoRASegment, ...]:
    """If the whole batch has the same weights, return one segment of one sample, whose weights are broadcast."""
    entries = [(segment.tile_box, segment.prompt if by_prompt else None) for segment in segments] or [(None, None)]
    if len(set(entries)) == 1:
        return (LoRASegment(1, *entries[0]),)
    return tuple(
        LoRASegment(segment.batch_slice.stop - segment.batch_slice.start, *entry)
        for segment, entry in zip(segments, entries, strict=True)
    )
