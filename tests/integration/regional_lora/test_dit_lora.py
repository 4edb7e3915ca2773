"""Region LoRA on each DiT family, against a naive reference that adds the LoRA's output per token."""

import re
from contextlib import ExitStack
from functools import partial

import comfy.utils
import pytest
import torch
from helpers.dit import (
    BOXES,
    GRID,
    LAYOUT,
    NEGATIVE_TEXT,
    SIGMA,
    TEXT,
    compute_context,
    create_dit_latent,
    create_noisy_latent,
    encode_prompt,
    get_tiny_dit,
    predict_with_layout,
)
from helpers.lora import add_global_lora, add_regional_lora, assert_same_lora_effect, save_lora
from helpers.messages import assert_single_notice
from helpers.sampling import predict_denoised
from layout_control.patches.regional_lora import hooks
from reference.dit_attention import Z_IMAGE_PAD_MULTIPLE, label_image_tokens, pad_z_image_tokens

from tools.random_weights.dit import ARCHITECTURES
from tools.random_weights.lora import create_lora
from tools.random_weights.unet import create_weight

RABBIT_PHRASE = LAYOUT[1].phrase
RABBIT_IMAGE_WEIGHTS = [float(2 in region_numbers) for region_numbers in label_image_tokens(BOXES)]
LORA_SCALE = 0.4
"""The strength of 0.8, times alpha / rank."""


def create_token_weight_lookup(family, texts, reference_token_count):
    """Return a function of a layer's name and token count, which identify its stream, that gives the token weights.

    The weight is 1 for the rabbit's image tokens and text tokens. The function returns None for an unknown count.
    """
    text_weights = [
        float(text == RABBIT_PHRASE) for text in texts for _ in range(compute_context(family, text).shape[1])
    ]
    if family == "Z-Image":
        reference_weights = [0.0] * Z_IMAGE_PAD_MULTIPLE if reference_token_count else []
        text_stream = reference_weights + pad_z_image_tokens(text_weights, 0.0)
        image_stream = reference_weights + pad_z_image_tokens(RABBIT_IMAGE_WEIGHTS, 0.0)
    else:
        text_stream = text_weights
        image_stream = RABBIT_IMAGE_WEIGHTS + [0.0] * reference_token_count

    def get_token_weights(layer, token_count):
        streams = [text_weights, RABBIT_IMAGE_WEIGHTS, image_stream, text_stream + image_stream]
        if "context_refiner" in layer:
            streams = [text_stream]
        weights = {len(stream): stream for stream in streams}.get(token_count)
        return None if weights is None else torch.tensor(weights)

    return get_token_weights


def predict_with_reference_lora(family, lora, get_token_weights, x, references):
    """Return both predictions, with the weighted LoRA output added in every layer whose input has tokens."""

    def add_lora_output(layer, _module, inputs, output):
        up, down = (lora[f"diffusion_model.{layer}.lora_{factor}.weight"] for factor in ("up", "down"))
        (tokens,) = inputs
        if up.ndim == 4:
            delta = torch.conv2d(torch.conv2d(tokens, down, stride=2), up)
            return output + LORA_SCALE * delta * torch.tensor(RABBIT_IMAGE_WEIGHTS).view(GRID)
        if family == "MiniMax H3 Image" and layer.startswith(("blocks", "video_patch_proj")):
            tokens = tokens[None]  # its only sample has no batch dimension
        if tokens.ndim == 2:
            return output
        if tokens.ndim == 5:
            tokens = tokens.flatten(1, 3)
        elif "layerwise" in layer:
            tokens = tokens.unflatten(0, (len(x), -1))
        if (weights := get_token_weights(layer, tokens.shape[1])) is None:
            return output
        weighted_tokens = tokens * weights.view(-1, *[1] * (tokens.ndim - 2))
        return output + LORA_SCALE * (weighted_tokens @ down.T @ up.T).view(output.shape)

    with ExitStack() as handles:
        for layer, module in get_tiny_dit(family).model.diffusion_model.named_modules():
            if f"diffusion_model.{layer}.alpha" in lora:
                handles.enter_context(module.register_forward_hook(partial(add_lora_output, layer)))
        return predict_with_layout(family, x, references=references)


@pytest.mark.parametrize(
    ("family", "has_reference"),
    [(family, False) for family in ARCHITECTURES]
    + [(family, True) for family in ("Flux.1", "Z-Image", "Krea 2", "Qwen-Image")],
)
def test_regional_lora_applies_to_region_image_and_text_tokens(family, has_reference, monkeypatch):
    spatial_weights = torch.tensor(RABBIT_IMAGE_WEIGHTS).view(1, *GRID)
    monkeypatch.setattr(hooks, "compute_spatial_weights", lambda *_: spatial_weights)
    model = get_tiny_dit(family)
    x = create_dit_latent(family)
    references = [create_noisy_latent(family, 4, 6)] if has_reference else []
    lora = create_lora(model, "a", lambda layer: not layer.startswith(("llm_adapter", "condition_proj")), size=0.3)
    lora_model = add_regional_lora(model, save_lora(lora), LAYOUT, RABBIT_PHRASE)
    actual = predict_with_layout(family, x, model=lora_model, references=references)
    without_lora = predict_with_layout(family, x, references=references)
    positive_lookup = create_token_weight_lookup(family, (TEXT, *BOXES), 6 if has_reference else 0)
    negative_lookup = create_token_weight_lookup(family, (NEGATIVE_TEXT,), 0)
    for cond_index, get_token_weights in enumerate((positive_lookup, negative_lookup)):
        expected = predict_with_reference_lora(family, lora, get_token_weights, x, references)
        assert_same_lora_effect(actual[cond_index], expected[cond_index], without_lora[cond_index])


def test_diffusers_keys_apply_to_their_slice_of_fused_projection():
    model = get_tiny_dit("Flux.1")
    lora = {}
    for key in comfy.utils.flux_to_diffusers(model.model.model_config.unet_config):
        if re.search(r"^transformer_blocks.*attn\.to_[qv]\.weight", key):
            layer = f"transformer.{key.removesuffix('.weight')}"
            lora[f"{layer}.lora_A.weight"] = create_weight(f"{layer}A", (4, 64))
            lora[f"{layer}.lora_B.weight"] = create_weight(f"{layer}B", (64, 4))
    lora_name = save_lora(lora)
    x = create_dit_latent("Flux.1")
    prompt = encode_prompt("Flux.1", TEXT)
    models = add_regional_lora(model, lora_name), add_global_lora(model, lora_name), model
    assert_same_lora_effect(*(predict_denoised(variant, prompt, prompt, x, SIGMA)[0] for variant in models))


def test_notice_reports_fraction_of_weights_in_layers_without_tokens(caplog):
    """A modulation layer (64 to 384 features) has 64% of the parameters, and a projection (64 to 192) the rest."""
    model = get_tiny_dit("Flux.1")
    lora_name = save_lora(create_lora(model, "a", re.compile("img_mod|img_attn.qkv").search))
    add_regional_lora(model, lora_name)
    assert_single_notice(caplog, "lora_global_layers_skipped", percent="64%", lora_name=lora_name)
