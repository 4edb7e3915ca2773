"""Loads the model that the accuracy benchmark runs on, and selects its sampling settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import comfy.sd
import comfy.supported_models
import comfy.utils
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE, CLIPType
from layout_control.patches.models.registry import create_backbone, get_model_config_name, get_model_family

from ...comfyui.in_process import load_checkpoint
from ...toy_models.custom_node.flux import SmallFlux
from ...toy_models.custom_node.unet import SmallModel
from ..errors import UsageError


class SamplingConfig(NamedTuple):
    """The field names are command-line options."""

    size: int = 1024
    """The image side in pixels, for the layout sets that do not specify one."""
    steps: int = 20
    cfg: float = 4.0
    sampler: str = "euler"
    scheduler: str = "simple"


class FamilyDefaults(NamedTuple):
    sampling: SamplingConfig
    clip_type: CLIPType = CLIPType.STABLE_DIFFUSION
    """The `type` input of Load CLIP, for text encoders in separate files."""


UNET_SAMPLING = SamplingConfig(cfg=7.5, scheduler="normal")
DIT_DEFAULTS = {
    "Flux.1": FamilyDefaults(SamplingConfig(cfg=1), CLIPType.FLUX),
    "Flux.2": FamilyDefaults(SamplingConfig(cfg=1), CLIPType.FLUX2),
    "Z-Image": FamilyDefaults(SamplingConfig(steps=8, cfg=1), CLIPType.LUMINA2),
    "Krea 2": FamilyDefaults(SamplingConfig(steps=8, cfg=1), CLIPType.KREA2),
    "Anima": FamilyDefaults(SamplingConfig(steps=30)),
    "Qwen-Image": FamilyDefaults(SamplingConfig(), CLIPType.QWEN_IMAGE),
    "Chroma": FamilyDefaults(SamplingConfig(), CLIPType.CHROMA),
    "SD3": FamilyDefaults(SamplingConfig(), CLIPType.SD3),
    "Qwen-Image 2.1": FamilyDefaults(SamplingConfig(steps=25, cfg=1), CLIPType.QWEN_IMAGE),
    "MiniMax H3 Image": FamilyDefaults(SamplingConfig(size=2048, steps=8, cfg=1), CLIPType.MINIMAX),
    "Wan": FamilyDefaults(SamplingConfig(cfg=5), CLIPType.WAN),
    "Wan 2.2 5B": FamilyDefaults(SamplingConfig(cfg=5), CLIPType.WAN),
}
TOY_MODEL_NAMES = {SmallModel: "unet", SmallFlux: "flux"}


@dataclass(frozen=True)
class ModelUnderTest:
    model: ModelPatcher
    clip: CLIP
    vae: VAE
    sampling: SamplingConfig

    @property
    def is_unet(self) -> bool:
        return not get_model_family(self.model)

    @property
    def family_name(self) -> str:
        family = get_model_family(self.model)
        return family.name if family else get_model_config_name(self.model)

    @property
    def toy_model_name(self) -> str | None:
        """The model's key in `TOY_MODELS`, or None for a real model."""
        return TOY_MODEL_NAMES.get(type(self.model.model.model_config))


def load_model_under_test(
    path: Path, text_encoder_paths: Sequence[Path] = (), vae_path: Path | None = None, **overrides: Any
) -> ModelUnderTest:
    """Load a checkpoint, or a diffusion model with separate text encoders and VAE.

    `overrides` are fields of `SamplingConfig`. A value of None selects the family's default.
    """
    try:
        model, clip, vae = load_checkpoint(path)
    except Exception as error:
        raise UsageError(
            f"ComfyUI cannot load --checkpoint {path.name}. Pass a checkpoint or a diffusion model, not a LoRA or "
            f"another component.\n{error}"
        ) from error
    create_backbone(model, "This benchmark")  # Raises a LayoutError if the model family is unsupported.
    defaults = _get_family_defaults(model)
    if text_encoder_paths:
        clip = comfy.sd.load_clip([str(path) for path in text_encoder_paths], clip_type=defaults.clip_type)
    if vae_path:
        vae = VAE(comfy.utils.load_torch_file(str(vae_path)))
    missing_options = []
    if clip is None:
        missing_options.append("--text-encoders")
    if vae.first_stage_model is None:
        missing_options.append("--vae")
    if missing_options:
        raise UsageError(f"--checkpoint {path.name} is not a complete checkpoint. Add {' and '.join(missing_options)}.")
    sampling = defaults.sampling._replace(**{name: value for name, value in overrides.items() if value is not None})
    return ModelUnderTest(model, clip, vae, sampling)


def _get_family_defaults(model: ModelPatcher) -> FamilyDefaults:
    model_config = model.model.model_config
    if family := get_model_family(model):
        defaults = DIT_DEFAULTS[family.name]
    elif isinstance(model_config, comfy.supported_models.SD15):
        defaults = FamilyDefaults(UNET_SAMPLING._replace(size=512))
    elif isinstance(model_config, comfy.supported_models.SD20):
        is_v_prediction = model.model.model_type.name == "V_PREDICTION"
        defaults = FamilyDefaults(UNET_SAMPLING._replace(size=768 if is_v_prediction else 512))
    else:
        defaults = FamilyDefaults(UNET_SAMPLING)
    if type(model_config) in TOY_MODEL_NAMES:
        return FamilyDefaults(defaults.sampling._replace(size=256, cfg=3))
    return defaults
