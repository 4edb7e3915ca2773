"""Maps a LoRA file to per-layer deltas with ComfyUI's key mapping, and accounts for the parameters that are skipped."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import comfy.lora
import comfy.lora_convert
import comfy.utils
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoHaAdapter, LoKrAdapter, LoRAAdapter, WeightAdapterBase
from torch import Tensor, nn

from ...layout.errors import LayoutError
from ...layout.messages import Message
from ..models.registry import get_model_config_name
from .layer_delta import LayerDelta, has_compatible_shape, is_convolution, list_patch_tensors

KEY_PREFIX = "diffusion_model."
DORA_SCALE_INDEX = {LoRAAdapter: 4, LoHaAdapter: 7, LoKrAdapter: 8}
"""The adapter types that only add to a layer's output, and the index of DoRA's scale in each one's `weights`."""
TEXT_ENCODER_KEY_PATTERN = re.compile(r"^(lora_te|lora_prior_te|text_encoder|te\d?[._])")
USE_GLOBAL_LORA = Message(
    "use_global_lora", "Apply it to the full image with ComfyUI's Load LoRA, or use a LoRA, LoCon, LoHa or LoKr."
)


class LoadedLoRA(NamedTuple):
    """Each fraction is of the file's parameter count."""

    deltas: tuple[LayerDelta, ...]
    global_fraction: float
    """For layers that are not token-wise."""
    text_encoder_fraction: float
    unmatched_fraction: float
    unmatched_keys: list[str]
    """The file's tensors that ComfyUI maps to no layer of the model, other than the text encoder's."""


def load_lora_deltas(
    model: ModelPatcher, state_dict: dict[str, Tensor], is_token_wise: Callable[[str], bool]
) -> LoadedLoRA:
    state_dict = comfy.lora_convert.convert_lora(state_dict)
    if any("lora_magnitude_vector" in key for key in state_dict):
        # ComfyUI ignores PEFT's name for DoRA's scale, and would load the file as a standard LoRA.
        raise _create_adapter_type_error("DoRA")
    key_map = comfy.lora.model_lora_keys_unet(model.model, {})
    patches = comfy.lora.load_lora(state_dict, key_map, log_missing=False)
    model_keys, deltas, global_size = model.model.state_dict().keys(), [], 0
    matched_tensor_ids: set[int] = set()
    for target, patch in patches.items():
        key, offset, *_ = (target, None) if isinstance(target, str) else target
        if key not in model_keys:
            continue
        layer_name, _, parameter_name = key.removeprefix(KEY_PREFIX).rpartition(".")
        module = comfy.utils.get_attr(model.model.diffusion_model, layer_name) if layer_name else None
        matched_tensor_ids.update(map(id, list_patch_tensors(patch)))
        is_linear_or_conv = hasattr(module, "in_features") or is_convolution(module)
        if not (parameter_name == "weight" and is_linear_or_conv and is_token_wise(layer_name)):
            global_size += sum(tensor.numel() for tensor in list_patch_tensors(patch))
            continue
        output_slice = slice(offset[1], offset[1] + offset[2]) if offset else slice(None)
        deltas.append(LayerDelta(layer_name, output_slice, _normalize_patch(patch)))
        if not has_compatible_shape(deltas[-1], module):
            raise LayoutError(
                "lora_shape_mismatch",
                "The LoRA's weights for `{layer_name}` do not match that layer's shape in `model` ({model_name}). "
                "Use a LoRA for this model family.",
                layer_name=layer_name,
                model_name=get_model_config_name(model),
            )
    sizes = {key: tensor.numel() for key, tensor in state_dict.items() if tensor.numel() > 1}
    text_encoder_keys = [key for key in sizes if TEXT_ENCODER_KEY_PATTERN.search(key)]
    unmatched_keys = [
        key
        for key in sizes
        if id(state_dict[key]) not in matched_tensor_ids and not TEXT_ENCODER_KEY_PATTERN.search(key)
    ]
    if not deltas and matched_tensor_ids:
        raise LayoutError(
            "lora_not_token_wise",
            "The LoRA changes only layers that act on the full image, so it cannot be confined to a region. {remedy}",
            remedy=USE_GLOBAL_LORA,
        )
    if not deltas:
        raise _create_no_match_error(model, unmatched_keys, key_map)
    total_size = sum(sizes.values())
    return LoadedLoRA(
        tuple(deltas),
        global_fraction=global_size / total_size,
        text_encoder_fraction=sum(sizes[key] for key in text_encoder_keys) / total_size,
        unmatched_fraction=sum(sizes[key] for key in unmatched_keys) / total_size,
        unmatched_keys=unmatched_keys,
    )


def _create_no_match_error(model: ModelPatcher, unmatched_keys: list[str], layer_names: Collection[str]) -> LayoutError:
    """A key is for this model if it starts with one of `layer_names`, or names one of the model's block lists."""
    if not unmatched_keys:
        return LayoutError(
            "lora_without_model_weights",
            "The LoRA has no weights for the diffusion model. Use Region Conditioning for a text encoder's LoRA.",
        )
    prefixes = tuple(f"{name}." for name in layer_names)
    block_lists = {
        name for name, child in model.model.diffusion_model.named_children() if isinstance(child, nn.ModuleList)
    }
    for key in unmatched_keys:
        if key.startswith(prefixes) or block_lists.intersection(key.split(".")):
            return LayoutError(
                "lora_key_format_unsupported",
                "ComfyUI cannot parse the LoRA's keys, such as {key!r}, so Load LoRA would ignore it too. "
                "Use a version of the file that was converted for ComfyUI.",
                key=key,
            )
    return LayoutError(
        "lora_model_mismatch",
        "`model` ({model_name}) has no layer for the LoRA's keys, such as {key!r}. Use a LoRA for this model family.",
        model_name=get_model_config_name(model),
        key=unmatched_keys[0],
    )


def _create_adapter_type_error(adapter_type: str) -> LayoutError:
    return LayoutError(
        "lora_type_unsupported",
        "The LoRA's type, {adapter_type}, rescales or rotates the model's weights, so it cannot be confined to a "
        "region. {remedy}",
        adapter_type=adapter_type,
        remedy=USE_GLOBAL_LORA,
    )


def _normalize_patch(patch: Any) -> WeightAdapterBase | Tensor:
    """Convert a value of `comfy.lora.load_lora` to a `LayerDelta.patch`, or raise if it is not additive."""
    if isinstance(patch, tuple):
        patch_type, (difference, *_) = patch
        if patch_type != "diff":
            raise LayoutError(
                "lora_replaces_weights",
                "The LoRA has a patch of type {patch_type!r}, which replaces the model's weights, so it cannot be "
                "confined to a region. {remedy}",
                patch_type=patch_type,
                remedy=USE_GLOBAL_LORA,
            )
        return difference
    if type(patch) not in DORA_SCALE_INDEX:
        raise _create_adapter_type_error(type(patch).__name__.removesuffix("Adapter"))
    if patch.weights[DORA_SCALE_INDEX[type(patch)]] is not None:
        raise _create_adapter_type_error("DoRA")
    weights = list(patch.weights)
    if isinstance(patch, LoRAAdapter) and weights[3] is None:
        # Trainers disagree on whether a projection is a linear layer or a convolution.
        weights[:2] = weights[0].flatten(1), weights[1].flatten(1)
    if isinstance(patch, LoKrAdapter) and weights[0] is not None and weights[1] is not None:
        weights[2] = None  # alpha is unused with full-rank factors, and may be infinite
    return type(patch)(patch.loaded_keys, tuple(weights))
