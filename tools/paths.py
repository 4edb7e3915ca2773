"""Paths of the repository, the ComfyUI checkout, its virtual environment and the toy models' weights."""

import hashlib
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".host"
OUTPUT = ROOT / "output"
FALLBACK_COMFYUI_DIRECTORY = CACHE / "ComfyUI"
COMFYUI_DIRECTORY = Path(os.environ.get("COMFYUI_PATH") or FALLBACK_COMFYUI_DIRECTORY).resolve()
USES_FALLBACK_COMFYUI = FALLBACK_COMFYUI_DIRECTORY.resolve() == COMFYUI_DIRECTORY
# Each ComfyUI pins its frontend and kernel packages, so each checkout has a separate environment.
VENV = CACHE / ("venv" if USES_FALLBACK_COMFYUI else f"venv-{hashlib.sha256(bytes(COMFYUI_DIRECTORY)).hexdigest()[:8]}")

TOY_CUSTOM_NODE = ROOT / "tools" / "toy_models" / "custom_node"
TOY_WEIGHTS = ROOT / "tools" / "toy_models" / "weights"
TOY_UNET = TOY_WEIGHTS / "small_shapes.safetensors"
TOY_ADAPTER = TOY_WEIGHTS / "small_shapes_adapter.safetensors"
TOY_FLUX = TOY_WEIGHTS / "small_flux.safetensors"
TOY_MODELS = {"unet": TOY_UNET, "flux": TOY_FLUX}


def get_toy_lora_path(model_name: str, texture: str) -> Path:
    """Return the LoRA file for a key of `TOY_MODELS` and a `texture` of "stripes" or "dots"."""
    return TOY_WEIGHTS / f"small_{model_name}_{texture}.safetensors"
