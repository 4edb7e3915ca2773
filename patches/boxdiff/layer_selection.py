"""Selects the attention layers that the losses read, from the model's structure."""

import math

from comfy.model_patcher import ModelPatcher

from ..models.dit.backbone import DiTBackbone
from ..models.registry import create_backbone
from ..models.unet.introspection import list_spatial_transformers
from .attention_store import LayerSelection
from .dit_attention import DiTLayerSelection
from .unet_attention import TransformerGroup, UNetLayerSelection


def select_layers(model: ModelPatcher) -> LayerSelection:
    backbone = create_backbone(model)
    if isinstance(backbone, DiTBackbone):
        return DiTLayerSelection(backbone, select_dit_blocks(backbone.block_count))
    return select_unet_layers(model)


def select_dit_blocks(block_count: int) -> range:
    """Return the first half of the blocks, in execution order. EnMMDiT stops after 28 of Flux.1's 57."""
    return range(math.ceil(block_count / 2))


def select_unet_layers(model: ModelPatcher) -> UNetLayerSelection:
    """Select the lowest resolution with attention outside the middle block: on SD 1.x and 2.x, `PAPER_BLOCKS`."""
    transformers = list_spatial_transformers(model)
    candidates = [transformer for transformer in transformers if transformer.block[0] != "middle"] or transformers
    level = max(transformer.downsample_level for transformer in candidates)
    coarse = [transformer for transformer in candidates if transformer.downsample_level == level]
    if len(coarse[0].module.transformer_blocks) > 2:
        # SDXL's transformers have ten blocks each. Bounded Attention reads only the decoder's first transformer.
        coarse = [transformer for transformer in coarse if transformer.block[0] == "output"][:1] or coarse
    # The encoder's transformers at twice the resolution run before `coarse`, so they add no layer to a pass.
    fine = [
        transformer
        for transformer in candidates
        if transformer.downsample_level == level - 1 and transformer.block[0] == "input"
    ]
    return UNetLayerSelection(transformers, TransformerGroup(coarse), TransformerGroup(fine + coarse))
