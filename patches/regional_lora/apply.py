"""Patches a model with a LoRA for the regions with one phrase, under any sampler node."""

from collections.abc import Callable, Sequence
from functools import partial

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...layout.errors import error_context
from ...layout.geometry.region_masks import validate_region_visibility
from ...layout.geometry.size import Size
from ...layout.messages import Message, format_value
from ...layout.regions import Layout
from ...layout.selection import has_phrase, select_regions
from ..comfyui import keys
from ..comfyui.batch_metadata import track_batch_segments
from ..comfyui.crop_detection import infer_positive_crop_box
from ..comfyui.memory import CondGroups, create_memory_reservation_wrapper
from ..comfyui.notifications import notify_user
from ..comfyui.sampling_context import SamplingContext, create_sampler_wrapper
from ..models.dit.backbone import DiTBackbone
from ..models.incompatible_nodes import reject_view_grid
from ..models.registry import create_backbone
from ..models.unet.backbone import UNetBackbone
from .crop_layouts import select_crop_loras
from .dit_hooks import DiTLoRAHooks
from .hooks import RegionalLoRAHooks
from .layer_delta import list_patch_tensors
from .lora_loading import LoadedLoRA, load_lora_deltas
from .spatial_weights import RegionalLoRA
from .unet_hooks import UNetLoRAHooks

HOOK_TYPES: dict[type, Callable[..., RegionalLoRAHooks]] = {DiTBackbone: DiTLoRAHooks, UNetBackbone: UNetLoRAHooks}
MIN_REPORTED_TEXT_ENCODER_FRACTION = 0.005


def apply_regional_lora(
    model: ModelPatcher, layout: Layout, phrase: str, lora_name: str, state_dict: dict[str, Tensor], strength: float
) -> tuple[ModelPatcher, list[Message]]:
    """Return the patched model, and warnings about the parts of the LoRA that are skipped."""
    validate_region_visibility(layout)
    regions, backbone = select_regions(layout, phrase), create_backbone(model, "Region LoRA")
    if not (strength and any(region.strength for region in regions)):
        return model, [
            Message(
                "lora_disabled",
                "{lora_name!r} is disabled, because its `strength` or its region's is 0.",
                lora_name=lora_name,
            )
        ]
    with error_context(format_value(lora_name)):
        loaded = load_lora_deltas(model, state_dict, backbone.is_token_wise)
    loras = model.get_attachment(keys.REGIONAL_LORA) or ()
    existing = next((lora for lora in loras if lora.layout == layout and has_phrase(regions[0], lora.phrase)), None)
    deltas = (*(existing.deltas if existing else ()), *((delta, strength) for delta in loaded.deltas))
    loras = (*(lora for lora in loras if lora is not existing), RegionalLoRA(layout, phrase, deltas))

    model = model.clone()
    model.set_attachments(keys.REGIONAL_LORA, loras)
    wrappers = {
        WrappersMP.SAMPLER_SAMPLE: create_sampler_wrapper(partial(_run_sampler, loras)),
        WrappersMP.PREPARE_SAMPLING: create_memory_reservation_wrapper(partial(_estimate_inference_bytes, loras)),
    }
    for wrapper_type, wrapper in wrappers.items():
        model.remove_wrappers_with_key(wrapper_type, keys.REGIONAL_LORA)
        model.add_wrapper_with_key(wrapper_type, keys.REGIONAL_LORA, wrapper)
    return model, _describe_skipped_weights(lora_name, loaded)


def _describe_skipped_weights(lora_name: str, loaded: LoadedLoRA) -> list[Message]:
    warnings = []
    if loaded.global_fraction:
        warnings.append(
            Message(
                "lora_global_layers_skipped",
                "{percent} of the parameters of {lora_name!r} were skipped, because their layers act on the full "
                "image. If the effect is too weak, increase `strength`.",
                percent=_format_percent(loaded.global_fraction),
                lora_name=lora_name,
            )
        )
    if loaded.text_encoder_fraction > MIN_REPORTED_TEXT_ENCODER_FRACTION:
        warnings.append(
            Message(
                "lora_text_encoder_skipped",
                "{fraction:.0%} of the parameters of {lora_name!r} are for the text encoder, and were skipped. "
                "Use Region Conditioning to apply them.",
                fraction=loaded.text_encoder_fraction,
                lora_name=lora_name,
            )
        )
    if loaded.unmatched_keys:
        warnings.append(
            Message(
                "lora_keys_unmatched",
                "{percent} of the parameters of {lora_name!r} were skipped, because ComfyUI maps keys such as {key!r} "
                "to no layer of `model`.",
                percent=_format_percent(loaded.unmatched_fraction),
                lora_name=lora_name,
                key=loaded.unmatched_keys[0],
            )
        )
    return warnings


def _format_percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "Under 1%"


def _estimate_inference_bytes(
    loras: Sequence[RegionalLoRA], model: ModelPatcher, latent_shape: Sequence[int], _: CondGroups
) -> float:
    """Add the LoRAs' weights, which are copied to the device, to ComfyUI's estimate."""
    tensors = (tensor for lora in loras for delta, _ in lora.deltas for tensor in list_patch_tensors(delta.patch))
    lora_bytes = sum(tensor.numel() for tensor in tensors) * model.model.get_dtype_inference().itemsize
    return float(model.model.memory_required(latent_shape) + lora_bytes)


def _run_sampler(loras: Sequence[RegionalLoRA], sampling: SamplingContext) -> Tensor:
    if not (loras := select_crop_loras(loras, sampling)):
        return sampling.run_sampler()
    reject_view_grid(sampling, "Region LoRA")
    crop_box = infer_positive_crop_box(sampling)
    if crop_box is None:
        notify_user(
            Message(
                "lora_unknown_crop",
                "The regional LoRAs had no effect in this sampler: its input image may be a crop, and the crop's "
                "offset is unknown. For a full image, connect `positive` to Layout Text Encode. For a detailer, use "
                "Crop Regions, or apply the one LoRA that it needs with ComfyUI's Load LoRA.",
            )
        )
        return sampling.run_sampler()
    backbone, network = create_backbone(sampling.guider.model_patcher), sampling.guider.inner_model.diffusion_model
    network, latent_size = getattr(network, "_orig_mod", network), Size(*sampling.noise.shape[-2:])
    hooks = HOOK_TYPES[type(backbone)](backbone, network, loras, latent_size, crop_box)
    model_options = track_batch_segments(sampling)
    model_options.pop("multigpu_clones", None)  # another device's copy of the model would have no hooks
    with hooks.install_hooks():
        return sampling.replace_model_options(model_options).run_sampler_uncompiled()
