"""Reads a UNet's spatial transformers and their resolutions from its module tree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, UNetModel, Upsample
from comfy.model_patcher import ModelPatcher

from ....layout.geometry.size import Size

type BlockId = tuple[str, int]
"""As in ComfyUI's `transformer_options["block"]`, such as ("input", 7)."""


class SpatialTransformerInfo(NamedTuple):
    block: BlockId
    downsample_level: int
    """The feature map's side is the latent's, divided by `2**downsample_level`."""
    module: SpatialTransformer

    @property
    def key(self) -> str:
        """The block's prefix in a state dict."""
        stage, index = self.block
        return "middle_block" if stage == "middle" else f"{stage}_blocks.{index}"


def list_spatial_transformers(model: ModelPatcher) -> list[SpatialTransformerInfo]:
    """Return a UNet's spatial transformers in execution order, or an empty list for any other model."""
    network = model.get_model_object("diffusion_model")
    unet = getattr(network, "_orig_mod", network)
    if not isinstance(unet, UNetModel):
        return []
    transformers, downsample_level = [], 0
    stages = {"input": unet.input_blocks, "middle": [unet.middle_block or ()], "output": unet.output_blocks}
    for stage, blocks in stages.items():
        for index, layers in enumerate(blocks):
            for layer in layers:
                if isinstance(layer, Downsample):
                    downsample_level += 1
                elif isinstance(layer, Upsample):
                    downsample_level -= 1
                elif type(layer) is SpatialTransformer:
                    transformers.append(SpatialTransformerInfo((stage, index), downsample_level, layer))
    return transformers


def get_context_dim(transformers: Sequence[SpatialTransformerInfo]) -> int:
    return int(transformers[0].module.transformer_blocks[0].attn2.to_k.in_features)


def get_downsampled_size(downsample_level: int, latent_size: Size) -> Size:
    height, width = latent_size
    return Size(math.ceil(height / 2**downsample_level), math.ceil(width / 2**downsample_level))
