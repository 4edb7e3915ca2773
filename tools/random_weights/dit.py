"""ComfyUI's diffusion transformers with seeded random weights: tiny for tests, and at full width for benchmarks."""

from typing import Any, NamedTuple

import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher

from .unet import ModelConfig, build_model_patcher


class Architecture(NamedTuple):
    config_class_name: str
    """A class in `comfy.supported_models`."""
    full_width_config: ModelConfig
    """The released width with few blocks: an even number of each type, because some families mask alternate blocks."""
    tiny_overrides: ModelConfig
    context_dims: tuple[int, int]
    """The text embedding dimension of the full-width model and of the tiny model."""
    token_counts: tuple[int, int]
    """The token count of a global prompt and of a regional prompt, including the text encoder's padding."""
    released_block_count: int
    """Of the model that has this width."""
    block_count_keys: tuple[str, ...] = ("depth", "depth_single_blocks")
    max_batch_size: int | None = None

    @property
    def is_available(self) -> bool:
        """Whether this version of ComfyUI has the model."""
        return hasattr(comfy.supported_models, self.config_class_name)


FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "num_heads": 24,
    "mlp_ratio": 4.0,
    "depth": 2,
    "depth_single_blocks": 2,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "qkv_bias": True,
    "guidance_embed": False,
    "txt_ids_dims": [],
}
TINY_FLUX = {
    "vec_in_dim": 8,
    "context_in_dim": 24,
    "hidden_size": 64,
    "num_heads": 2,
    "mlp_ratio": 2.0,
    "depth": 3,
    "depth_single_blocks": 3,
    "axes_dim": [8, 12, 12],
}
KLEIN = FLUX | {
    "image_model": "flux2",
    "in_channels": 128,
    "out_channels": 128,
    "patch_size": 1,
    "vec_in_dim": None,
    "context_in_dim": 7680,
    "mlp_ratio": 3.0,
    "depth": 1,
    "axes_dim": [32, 32, 32, 32],
    "theta": 2000,
    "qkv_bias": False,
    "ops_bias": False,
    "global_modulation": True,
    "mlp_silu_act": True,
    "default_ref_method": "index",
    "ref_index_scale": 10.0,
    "txt_ids_dims": [3],
}
CHROMA = {key: value for key, value in FLUX.items() if key != "guidance_embed"} | {
    "image_model": "chroma",
    "in_channels": 64,
    "out_channels": 64,
    "in_dim": 64,
    "out_dim": 3072,
    "hidden_dim": 5120,
    "n_layers": 5,
}
Z_IMAGE = {
    "image_model": "lumina2",
    "in_channels": 16,
    "dim": 3840,
    "cap_feat_dim": 2560,
    "n_layers": 2,
    "n_refiner_layers": 0,
    "n_heads": 30,
    "n_kv_heads": 30,
    "qk_norm": True,
    "axes_dims": [32, 48, 48],
    "axes_lens": [1536, 512, 512],
    "rope_theta": 256.0,
    "ffn_dim_multiplier": 8 / 3,
    "z_image_modulation": True,
    "time_scale": 1000.0,
    "pad_tokens_multiple": 32,
}
TINY_Z_IMAGE = {"dim": 256, "cap_feat_dim": 24, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
TINY_QWEN = {
    "num_layers": 3,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "joint_attention_dim": 24,
    "axes_dims_rope": (8, 12, 12),
}
TINY_KREA = {
    "features": 64,
    "heads": 2,
    "kvheads": 1,
    "layers": 3,
    "txtdim": 32,
    "txtlayers": 2,
    "txtheads": 2,
    "txtkvheads": 2,
}
ANIMA = {
    "image_model": "anima",
    "max_img_h": 240,
    "max_img_w": 240,
    "max_frames": 128,
    "in_channels": 16,
    "out_channels": 16,
    "patch_spatial": 2,
    "patch_temporal": 1,
    "model_channels": 2048,
    "num_blocks": 4,
    "num_heads": 16,
    "crossattn_emb_channels": 1024,
    "pos_emb_cls": "rope3d",
    "pos_emb_learnable": True,
    "use_adaln_lora": True,
    "rope_enable_fps_modulation": False,
}
TINY_QWEN_21 = {
    "num_layers": 3,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "context_in_dim": 24,
    "axes_dims_rope": (8, 12, 12),
}
MINIMAX = {
    "image_model": "minimax_h3_image",
    "num_layers": 2,
    "token_refiner_num_layers": 0,
    "time_embed_dim": 64,  # The modulation is not per token, and would have 40% of the weights.
    "pdd_steps": 4,
    "pdd_sigmas": [1.0, 0.9, 0.7, 0.4, 0.0],
}
TINY_MINIMAX = {
    "hidden_size": 64,
    "num_layers": 3,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "ffn_hidden_size": 96,
    "text_dim": 24,
    "time_embed_hidden_size": 32,
    "rope_inv_freq_len": 4,
}
WAN_14B = {
    "image_model": "wan2.1",
    "model_type": "t2v",
    "dim": 5120,
    "ffn_dim": 13824,
    "num_heads": 40,
    "num_layers": 2,
}
WAN_5B = WAN_14B | {"in_dim": 48, "out_dim": 48, "dim": 3072, "ffn_dim": 14336, "num_heads": 24}
TINY_WAN = {"dim": 64, "ffn_dim": 96, "num_heads": 2, "num_layers": 3, "text_dim": 24}


def _create_sd3_config(*, depth: int, block_count: int, context_dim: int, pooled_dim: int) -> ModelConfig:
    return {
        "in_channels": 16,
        "out_channels": 16,
        "input_size": None,
        "depth": depth,
        "num_blocks": block_count,
        "adm_in_channels": pooled_dim,
        "context_embedder_config": {
            "target": "torch.nn.Linear",
            "params": {"in_features": context_dim, "out_features": 64 * depth},
        },
        "num_patches": 192**2,
        "pos_embed_max_size": 192,
        "qk_norm": "rms",
        "x_block_self_attn_layers": [0, 1],
    }


ARCHITECTURES = {
    "Flux.1": Architecture(
        "Flux", FLUX, TINY_FLUX, context_dims=(4096, 24), token_counts=(256, 256), released_block_count=57
    ),
    "Flux.2": Architecture(
        "Flux2",
        KLEIN,
        TINY_FLUX | {"vec_in_dim": None, "axes_dim": [8] * 4},
        context_dims=(7680, 24),
        token_counts=(512, 512),
        released_block_count=25,
    ),
    "Z-Image": Architecture(
        "ZImage",
        Z_IMAGE,
        TINY_Z_IMAGE,
        context_dims=(2560, 24),
        token_counts=(48, 24),
        released_block_count=30,
        block_count_keys=("n_layers",),
    ),
    "Krea 2": Architecture(
        "Krea2",
        {"image_model": "krea2", "layers": 2, "default_ref_method": "index"},
        TINY_KREA,
        context_dims=(30720, 64),
        token_counts=(48, 24),
        released_block_count=28,
        block_count_keys=("layers",),
    ),
    "Anima": Architecture(
        "Anima",
        ANIMA,
        {"model_channels": 96, "num_blocks": 3, "num_heads": 2},
        context_dims=(1024, 1024),
        token_counts=(512, 512),
        released_block_count=28,
        block_count_keys=("num_blocks",),
    ),
    "Qwen-Image": Architecture(
        "QwenImage",
        {"image_model": "qwen_image", "num_layers": 2},
        TINY_QWEN,
        context_dims=(3584, 24),
        token_counts=(48, 24),
        released_block_count=60,
        block_count_keys=("num_layers",),
    ),
    "Chroma": Architecture(
        "Chroma",
        CHROMA,
        TINY_FLUX | {"out_dim": 64, "hidden_dim": 32, "n_layers": 1},
        context_dims=(4096, 24),
        token_counts=(48, 24),
        released_block_count=57,
    ),
    "SD3": Architecture(
        "SD3",
        _create_sd3_config(depth=24, block_count=4, context_dim=4096, pooled_dim=2048),
        _create_sd3_config(depth=2, block_count=3, context_dim=24, pooled_dim=8),
        context_dims=(4096, 24),
        token_counts=(154, 154),
        released_block_count=24,
        block_count_keys=("num_blocks",),
    ),
    "Qwen-Image 2.1": Architecture(
        "QwenImage21",
        {"image_model": "qwen_image21", "num_layers": 2},
        TINY_QWEN_21,
        context_dims=(4096, 24),
        token_counts=(48, 24),
        released_block_count=32,
        block_count_keys=("num_layers",),
    ),
    "MiniMax H3 Image": Architecture(
        "MiniMaxH3Image",
        MINIMAX,
        TINY_MINIMAX,
        context_dims=(5120, 24),
        token_counts=(48, 24),
        released_block_count=50,
        block_count_keys=("num_layers",),
        max_batch_size=1,
    ),
    "Wan": Architecture(
        "WAN21_T2V",
        WAN_14B,
        TINY_WAN | {"in_dim_ref_conv": 16},
        context_dims=(4096, 24),
        token_counts=(512, 512),
        released_block_count=40,
        block_count_keys=("num_layers",),
    ),
    "Wan 2.2 5B": Architecture(
        "WAN22_T2V",
        WAN_5B,
        TINY_WAN | {"in_dim_ref_conv": 48},
        context_dims=(4096, 24),
        token_counts=(512, 512),
        released_block_count=30,
        block_count_keys=("num_layers",),
    ),
}


def build_tiny_dit(family: str, **options: Any) -> ModelPatcher:
    """Return a tiny model of one of `ARCHITECTURES`. `options` are passed to `build_model_patcher`."""
    architecture = ARCHITECTURES[family]
    config = architecture.full_width_config | architecture.tiny_overrides
    return build_model_patcher(architecture.config_class_name, config, **options)


def build_full_width_dit(family: str, dtype: torch.dtype, depth_multiplier: int = 1, **options: Any) -> ModelPatcher:
    """Return a model with the family's `full_width_config` and `depth_multiplier` times as many blocks."""
    architecture = ARCHITECTURES[family]
    config = architecture.full_width_config
    block_counts = {key: depth_multiplier * config[key] for key in architecture.block_count_keys}
    return build_model_patcher(architecture.config_class_name, config | block_counts, dtype, **options)
