"""Reads and writes the toy models' checkpoints, and the state files from which training resumes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

type StateDict = dict[str, Tensor]
type Stateful = torch.nn.Module | torch.optim.Optimizer

# The key prefixes by which ComfyUI's loader finds each component.
DIFFUSION_MODEL_PREFIX = "model.diffusion_model."
TEXT_ENCODER_PREFIX = "cond_stage_model.transformer."
UNET_VAE_PREFIX = "first_stage_model."
FLUX_VAE_PREFIX = "vae."


def load_component(path: Path, prefix: str) -> StateDict:
    """Return the tensors of a checkpoint whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in load_file(path).items() if key.startswith(prefix)}


def save_checkpoint(path: Path, state_dicts_by_prefix: dict[str, StateDict]) -> None:
    """Write the state dicts to one float16 safetensors file."""
    tensors = {
        prefix + key: tensor.half().cpu().contiguous()
        for prefix, state_dict in state_dicts_by_prefix.items()
        for key, tensor in state_dict.items()
    }
    save_file(tensors, path)


def save_training_state(path: Path, counters: Sequence[float], components: Sequence[Stateful]) -> None:
    """Atomically write progress `counters`, such as the step count, and the state dict of each component."""
    temporary_path = path.with_suffix(".part")
    torch.save((*counters, [component.state_dict() for component in components]), temporary_path)
    temporary_path.replace(path)


def load_training_state(path: Path, components: Sequence[Stateful], device: torch.device) -> list[Any]:
    """Restore `components` in place from a file of `save_training_state`, and return its counters."""
    *counters, state_dicts = torch.load(path, map_location=device)
    if len(state_dicts) != len(components):
        raise ValueError(
            f"{path} has {len(state_dicts)} state dicts, but {len(components)} were expected. "
            "Delete it, or set --work to another directory."
        )
    for component, state_dict in zip(components, state_dicts, strict=True):
        component.load_state_dict(state_dict)
    return counters
