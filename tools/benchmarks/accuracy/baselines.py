"""Regional prompting nodes of third-party packs, connected as in their examples. The user supplies the packs."""

import argparse
import asyncio
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nodes
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...comfyui.in_process import call_node
from ..comfyui_types import Conditioning
from ..errors import UsageError


class MaskedPrompt(NamedTuple):
    conditioning: Conditioning
    mask: Tensor
    """Shape (1, height, width)."""


class SamplerInputs(NamedTuple):
    model: ModelPatcher
    positive: Conditioning


class Baseline(NamedTuple):
    title: str
    node_id: str
    """A node that is registered if the pack is loaded."""
    apply_nodes: Callable[[ModelPatcher, MaskedPrompt, Sequence[MaskedPrompt]], SamplerInputs]
    """Takes the model, the background's prompt and the regions' prompts."""


def apply_attention_couple(
    model: ModelPatcher, background: MaskedPrompt, regions: Sequence[MaskedPrompt]
) -> SamplerInputs:
    inputs: dict[str, Any] = {"base_cond": background.conditioning, "base_mask": background.mask}
    for number, region in enumerate(regions, start=1):
        inputs |= {f"cond_{number}": region.conditioning, f"mask_{number}": region.mask}
    return SamplerInputs(call_node("AttentionCouplePPM", model=model, **inputs), background.conditioning)


def apply_dense_diffusion(
    model: ModelPatcher, background: MaskedPrompt, regions: Sequence[MaskedPrompt]
) -> SamplerInputs:
    """This pack implements Omost's attention mask."""
    for conditioning, mask in [background, *regions]:
        model = call_node("DenseDiffusionAddCondNode", model=model, conditioning=conditioning, mask=mask)
    return SamplerInputs(*call_node("DenseDiffusionApplyNode", model=model))


BASELINES = {
    "attention couple": Baseline("ComfyUI-ppm's Attention Couple", "AttentionCouplePPM", apply_attention_couple),
    "dense diffusion": Baseline("ComfyUI_densediffusion", "DenseDiffusionApplyNode", apply_dense_diffusion),
}


def add_baseline_option(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument(
        "--rivals",
        type=Path,
        nargs="+",
        default=(),
        metavar="DIRECTORY",
        help="third-party node packs to measure as baselines: ComfyUI-ppm, ComfyUI_densediffusion",
    )


def load_node_packs(directories: Iterable[Path]) -> None:
    for directory in directories:
        if not asyncio.run(nodes.load_custom_node(str(directory.resolve()))):
            raise UsageError(
                f"ComfyUI cannot load --rivals {directory.name} as a node pack. Pass the pack's root directory."
            )


def get_installed_baselines() -> list[str]:
    """Return the row names of the baselines whose packs are loaded."""
    return [row for row, baseline in BASELINES.items() if baseline.node_id in nodes.NODE_CLASS_MAPPINGS]
