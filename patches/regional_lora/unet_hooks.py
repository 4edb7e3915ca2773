"""Regional LoRAs on a UNet.

Text keys, text values and the time embedding have no spatial dimension. So each LoRA computes its own version of them,
which only its regions' positions use.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import CrossAttention, SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...layout.errors import LayoutError
from ...layout.geometry.size import Size
from ...layout.regions import Box
from ..comfyui.forward_context import BatchSegment, get_forward_context
from ..comfyui.instance_cache import cache_device_tensors, cache_per_instance
from ..comfyui.masked_kv import MaskedKV
from ..comfyui.wrappers import Options
from ..models.unet.backbone import UNetBackbone
from .hooks import LoRAForwardState, RegionalLoRAHooks, group_segments
from .layer_adapters import StackedAdapters
from .layer_delta import LinearOrConv
from .spatial_weights import RegionalLoRA
from .token_weights import TokenWeights

TEXT_PROJECTION_SUFFIXES = ("attn2.to_k", "attn2.to_v")
EMBEDDER_NAMES = ("time_embed", "label_emb")
TIME_PROJECTION_SUFFIX = "emb_layers"


class UNetLoRAHooks(RegionalLoRAHooks):
    STACKED_LAYER_SUFFIXES = TEXT_PROJECTION_SUFFIXES

    def __init__(
        self,
        backbone: UNetBackbone,
        network: nn.Module,
        loras: Sequence[RegionalLoRA],
        latent_size: Size,
        crop_box: Box,
    ) -> None:
        super().__init__(network, loras, latent_size, crop_box)
        self._backbone = backbone
        self._module_names = {module: name for name, module in network.named_modules()}
        self._block_names = [
            name for module, name in self._module_names.items() if isinstance(module, (SpatialTransformer, ResBlock))
        ]
        self._embedding_weights = TokenWeights(torch.eye(len(loras))[None])

    def _register_hooks(self) -> Iterator[RemovableHandle]:
        yield from super()._register_hooks()
        for module, name in self._module_names.items():
            if isinstance(module, (SpatialTransformer, ResBlock)):
                yield module.register_forward_pre_hook(partial(self._record_block_size, name))
            elif name in EMBEDDER_NAMES and self._find_loras(name):
                yield module.register_forward_hook(self._record_time_deltas)
            elif name.endswith(TIME_PROJECTION_SUFFIX) and self._find_loras(name, *EMBEDDER_NAMES):
                yield module.register_forward_hook(self._add_time_deltas)

    @cache_per_instance
    def _find_loras(self, *module_names: str) -> tuple[int, ...]:
        """Return the indices of the LoRAs that change a layer in any of these modules."""
        layer_names = [name for name in self._deltas_by_layer if name.startswith(module_names)]
        return tuple(sorted({entry.lora_index for name in layer_names for entry in self._deltas_by_layer[name]}))

    @cache_per_instance
    def _find_parent_block(self, layer_name: str) -> str:
        return next(name for name in self._block_names if layer_name.startswith(f"{name}."))

    def _start_forward_pass(self, x: Tensor, model_inputs: dict[str, Any]) -> tuple[LoRAForwardState, Options]:
        options = model_inputs["transformer_options"]
        state = LoRAForwardState(len(x), group_segments(get_forward_context(options).segments, by_prompt=False))
        return state, self._backbone.add_masked_kv(options, self._compute_masked_kv)

    def _record_block_size(self, block_name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._forward.block_sizes[block_name] = Size(*args[0].shape[2:])

    def _add_linear_deltas(self, layer_name: str, module: LinearOrConv, args: tuple[Tensor], output: Tensor) -> None:
        (x,), forward = args, self._forward
        if layer_name.endswith(TEXT_PROJECTION_SUFFIXES):
            forward.text_inputs[module] = x
        elif layer_name.startswith(EMBEDDER_NAMES) or TIME_PROJECTION_SUFFIX in layer_name:
            if x.ndim == 3:  # from `_compute_embedding_deltas`
                self._add_token_deltas(layer_name, x, output, self._embedding_weights)
        else:
            grid = forward.block_sizes[self._find_parent_block(layer_name)]
            if x.shape[1] < grid.height * grid.width or len(x) > forward.batch_size:
                raise LayoutError(
                    "lora_tokens_merged",
                    "`{layer_name}` got {token_count} image tokens instead of {expected_count}, because another node "
                    "merges or tiles them, as ToMe and HyperTile do. A LoRA cannot be confined to its region then. "
                    "Remove that node from `model`.",
                    layer_name=layer_name,
                    token_count=x.shape[1],
                    expected_count=grid.height * grid.width,
                )
            self._add_token_deltas(layer_name, x, output, self._get_image_weights(forward.segments, grid))

    def _compute_masked_kv(
        self, attention: CrossAttention, projections: Sequence[Tensor], segments: Sequence[BatchSegment], grid: Size
    ) -> MaskedKV | None:
        """A `MaskedKVFn`."""
        modules = (attention.to_k, attention.to_v)[: len(projections)]
        lora_indices = self._find_loras(*(self._module_names[module] for module in modules))
        weights = self._get_image_weights(group_segments(segments, by_prompt=False), grid)
        device, dtype = projections[0].device, projections[0].dtype
        if not (selection := weights.select_queries(lora_indices, device, dtype)):
            return None
        outputs = []
        for module, projection in zip(modules, projections, strict=True):
            if (text := self._forward.text_inputs.get(module)) is None:  # no LoRA changes this layer
                outputs.append(projection.expand(len(lora_indices), *projection.shape))
            else:
                adapters = self._load_stacked_adapters(module, lora_indices, device, dtype)
                outputs.append(adapters.compute_outputs(text.to(dtype), projection))
        return MaskedKV(selection, outputs)

    @cache_device_tensors
    def _load_stacked_adapters(
        self, module: LinearOrConv, lora_indices: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> StackedAdapters:
        entries = self._deltas_by_layer[self._module_names[module]]
        entries_by_lora = [[entry for entry in entries if entry.lora_index == index] for index in lora_indices]
        return StackedAdapters(module, entries_by_lora, device, dtype)

    def _compute_embedding_deltas(self, module: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        """Return (batch, LoRAs, channels): each LoRA's change to `output`. `x` is (batch, LoRAs or 1, channels).

        Calling `forward` skips the hooks of `module` itself, but not those of its layers. The input is contiguous
        because ComfyUI's fp8 product clamps it in place.
        """
        return module.forward(x.expand(-1, len(self._loras), -1).contiguous()) - output[:, None]

    def _record_time_deltas(self, module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        deltas, previous = self._compute_embedding_deltas(module, args[0][:, None], output), self._forward.time_deltas
        self._forward.time_deltas = deltas if previous is None else previous + deltas

    def _add_time_deltas(self, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        """Expand the (batch, channels) projection to a feature map. A `ResBlock` broadcasts it to one in any case."""
        forward, embedding = self._forward, args[0][:, None]
        grid = forward.block_sizes[self._find_parent_block(self._module_names[module])]
        weights = self._get_image_weights(forward.segments, grid)
        if not (span := weights.select_span(tuple(range(len(self._loras))), output.device, output.dtype)):
            return output
        if forward.time_deltas is not None:
            embedding = embedding + forward.time_deltas
        deltas = self._compute_embedding_deltas(module, embedding, output)
        feature_map = output[..., None].repeat(1, 1, grid.height * grid.width)
        feature_map[..., span.token_slice].baddbmm_(deltas.mT, span.weights.mT.expand(len(output), -1, -1))
        return feature_map.unflatten(2, grid)
