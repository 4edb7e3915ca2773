"""Tiny diffusion transformers with their real tokenizers, a shared layout, and single predictions on them."""

import importlib
import zlib
from functools import cache

import comfy.sample
import node_helpers
import pytest
import torch
import torch.nn.functional as F
from layout_control.layout.geometry.size import Size
from layout_control.layout.regions import Box, Region, build_layout
from layout_control.patches.conditioning.region_override import record_word_tokens

from helpers.identity_text_encoders import create_sentencepiece_model
from helpers.sampling import predict_denoised
from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.dit import ARCHITECTURES, build_tiny_dit
from tools.random_weights.unet import create_noise

# ComfyUI includes no tokenizer for Flux.2 dev, so the family is tested with Klein's.
TOKENIZERS = {
    "Flux.1": "flux.FluxTokenizer",
    "Flux.2": "flux.KleinTokenizer",
    "Z-Image": "z_image.ZImageTokenizer",
    "Krea 2": "krea2.Krea2Tokenizer",
    "Anima": "anima.AnimaTokenizer",
    "Qwen-Image": "qwen_image.QwenImageTokenizer",
    "Chroma": "pixart_t5.PixArtTokenizer",
    "SD3": "sd3_clip.SD3Tokenizer",
    "Qwen-Image 2.1": "qwen_image21.QwenImage21Tokenizer",
    "MiniMax H3 Image": "minimax.MiniMaxH3Tokenizer",
    "Wan": "wan.WanT5Tokenizer",
    "Wan 2.2 5B": "wan.WanT5Tokenizer",
}
UNPATCHIFIED_FAMILIES = ("Flux.2", "Qwen-Image 2.1")
"""Each position of their latent is an image token."""
VIDEO_FAMILIES = ("Wan", "Wan 2.2 5B")


def require_family(family):
    if family in ARCHITECTURES and not ARCHITECTURES[family].is_available:
        pytest.skip(f"This ComfyUI has no {family}.")


def create_grid_layout(grid, boxes):
    """Return a layout. `boxes` maps each phrase to (x0, y0, x1, y1) in image tokens of a (height, width) `grid`."""
    height, width = grid
    return build_layout(
        Region(phrase, Box(x0 / width, y0 / height, x1 / width, y1 / height))
        for phrase, (x0, y0, x1, y1) in boxes.items()
    )


GRID = Size(7, 9)
BOXES = {"a red fox": (0, 1, 4, 5), "a small white rabbit with long ears": (3, 3, 7, 7), "sun": (7, 0, 9, 2)}
LAYOUT = create_grid_layout(GRID, BOXES)
TEXT = "a meadow at dawn"
NEGATIVE_TEXT = "a meadow at dusk"
SIGMA = torch.tensor([0.8, 0.8])


class SeededTextEncoder:
    """A fake CLIP whose embeddings are seeded by the real tokenizer's token ids, including padding."""

    def __init__(self, family):
        module_name, class_name = TOKENIZERS[family].split(".")
        tokenizer_class = getattr(importlib.import_module(f"comfy.text_encoders.{module_name}"), class_name)
        self.tokenizer = tokenizer_class(tokenizer_data={"spiece_model": create_sentencepiece_model()})
        self.tokenize = self.tokenizer.tokenize_with_weights
        self._family = family

    def encode_from_tokens_scheduled(self, tokens, add_dict=None):
        token_ids = {
            key: [token[0] for chunk in chunks for token in chunk]
            for key, chunks in tokens.items()
            if isinstance(chunks, list)
        }
        longest_ids = max(token_ids.values(), key=len)
        seed_name = str(zlib.crc32(repr(longest_ids).encode()))
        extras = {"pooled_output": create_noise(seed_name, (1, 8)), **(add_dict or {})}
        if self._family == "Anima":
            t5_ids = token_ids["t5xxl"]
            extras |= {"t5xxl_ids": torch.tensor(t5_ids), "t5xxl_weights": torch.ones(len(t5_ids))}
        row_count = max(len(ids) for key, ids in token_ids.items() if key not in ("l", "g"))
        if self._family == "MiniMax H3 Image":
            extras["minimax_token_tags"] = torch.ones(row_count, dtype=torch.long)
        conditioning = [[create_noise(seed_name, (1, row_count, get_tiny_context_dim(self._family))), extras]]
        record_word_tokens(conditioning, self, tokens)
        return conditioning


get_tiny_dit = cache(build_tiny_dit)
get_text_encoder = cache(SeededTextEncoder)


def get_tiny_context_dim(family):
    return ARCHITECTURES[family].context_dims[1]


def encode_prompt(family, text):
    return call_node("CLIPTextEncode", clip=get_text_encoder(family), text=text)


def encode_layout_prompt(family, layout, text):
    return call_node("LayoutControlTextEncode", clip=get_text_encoder(family), layout=layout, text=text)[0]


@cache
@torch.inference_mode()
def compute_context(family, text):
    """Return the (1, tokens, dim) context that the blocks receive, after Anima's adapter or MiniMax's refiner."""
    ((context, extras),) = encode_prompt(family, text)
    if family == "Anima":
        context = get_tiny_dit(family).model.diffusion_model.llm_adapter(context, extras["t5xxl_ids"][None])
        return F.pad(context, (0, 0, 0, 512 - context.shape[1]))
    if family == "MiniMax H3 Image":
        return get_tiny_dit(family).model.diffusion_model.preprocess_text_embeds(context)
    return context


def limit_batch_size(family, batch):
    return min(batch, ARCHITECTURES[family].max_batch_size or batch)


def create_noisy_latent(family, height, width, batch=1):
    """Return seeded noise with the family's number of channels and dimensions."""
    latent = comfy.sample.fix_empty_latent_channels(get_tiny_dit(family), torch.zeros(batch, 4, height, width))
    return create_noise("latent", latent.shape)


def create_dit_latent(family, batch=2):
    """Return a latent of `GRID` image tokens. Its sides are odd, so that ComfyUI pads it to whole patches."""
    height, width = GRID if family in UNPATCHIFIED_FAMILIES else (13, 17)
    return create_noisy_latent(family, height, width, limit_batch_size(family, batch))


def create_reference_latent(family):
    """Wan's reference must have the image's grid."""
    return create_noisy_latent(family, *((14, 18) if family in VIDEO_FAMILIES else (4, 6)))


def create_reference_extras(family, references):
    """Return the extras in which the family's conditioning has reference images."""
    if family == "MiniMax H3 Image" and references:
        sizes = [dict(zip(("latent_h", "latent_w"), latent.shape[-2:], strict=True)) for latent in references]
        entries = [{"kind": "image", "latent": latent, **size} for latent, size in zip(references, sizes, strict=True)]
        return {"minimax_refs": entries}
    return {"reference_latents": list(references)} if references else {}


def predict_with_layout(
    family, x, layout=LAYOUT, model=None, references=(), sigma=SIGMA, cond_extras=None, **apply_inputs
):
    """Return the positive and the negative prediction under Layout Apply, which receives `apply_inputs`."""
    model = call_node("LayoutControlApply", model=model or get_tiny_dit(family), **apply_inputs)
    extras = create_reference_extras(family, references) | (cond_extras or {})
    positive = node_helpers.conditioning_set_values(encode_layout_prompt(family, layout, TEXT), extras)
    return predict_denoised(model, positive, encode_prompt(family, NEGATIVE_TEXT), x, sigma[: len(x)])


def predict_unpatched(family, x):
    """Return the positive and the negative prediction without a layout."""
    positive, negative = encode_prompt(family, TEXT), encode_prompt(family, NEGATIVE_TEXT)
    return predict_denoised(get_tiny_dit(family), positive, negative, x, SIGMA[: len(x)])


def assert_same_velocity(actual, expected, x):
    """Compare two denoised latents by their differences from the input `x`, which would otherwise hide an error."""
    assert compute_relative_error(x - actual, x - expected) < 1e-4


def set_attention_override(model, override):
    """Make `model` call `override(backend, q, k, v, heads, ...)` in place of each attention call."""
    model.model_options["transformer_options"]["optimized_attention_override"] = override
