"""Region LoRA on the families whose layers receive frames, references first, or a stream in chunks."""

import re
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from comfy.samplers import calc_cond_batch
from helpers.dit import (
    BOXES,
    GRID,
    LAYOUT,
    SIGMA,
    TEXT,
    VIDEO_FAMILIES,
    compute_context,
    create_dit_latent,
    create_reference_extras,
    create_reference_latent,
    encode_layout_prompt,
    encode_prompt,
    get_tiny_dit,
)
from helpers.lora import add_global_lora, add_regional_lora, assert_same_lora_effect, save_lora
from helpers.sampling import call_inside_sampler, predict_denoised
from layout_control.patches.regional_lora import hooks
from node_helpers import conditioning_set_values
from reference.dit_attention import label_image_tokens

from tools.comfyui.in_process import call_node
from tools.random_weights.dit import build_tiny_dit
from tools.random_weights.lora import create_lora
from tools.random_weights.unet import create_noise

QWEN, MINIMAX = "Qwen-Image 2.1", "MiniMax H3 Image"
IMAGE_LAYERS = {
    # A single stream's text no longer reaches the image after the last block's attention.
    QWEN: r"^img_in|^proj_out|blocks\.2\.(attn\.to_[qo]|img_mlp)",
    MINIMAX: r"^video_patch_proj|^blocks\.2\.(attn\.out_proj|mlp)",
    **dict.fromkeys(VIDEO_FAMILIES, r"^head|self_attn|ffn|cross_attn\.[qo]"),
}
RABBIT_WEIGHTS = [float(2 in region_numbers) for region_numbers in label_image_tokens(BOXES)]


def create_latent(family):
    x = create_dit_latent(family)
    return create_noise("video", (*x.shape[:2], 3, *x.shape[3:])) if family in VIDEO_FAMILIES else x


@pytest.mark.parametrize("family", IMAGE_LAYERS)
def test_full_image_lora_equals_core_loader_on_image_layers(family):
    model, x, prompt = build_tiny_dit(family), create_latent(family), encode_prompt(family, TEXT)
    lora_name = save_lora(create_lora(model, "a", re.compile(IMAGE_LAYERS[family]).search, size=0.3))
    models = add_regional_lora(model, lora_name), add_global_lora(model, lora_name), model
    assert_same_lora_effect(*(predict_denoised(variant, prompt, prompt, x, SIGMA[: len(x)])[0] for variant in models))


@pytest.mark.parametrize("family", [QWEN, MINIMAX, "Wan"])
def test_lora_with_reference_changes_only_region_tokens(family, monkeypatch):
    """The weights of the layers' tokens are listed for the whole pass, and consumed call by call."""
    monkeypatch.setattr(hooks, "compute_spatial_weights", lambda *_: torch.tensor(RABBIT_WEIGHTS).view(1, *GRID))
    model, x = get_tiny_dit(family), create_latent(family)[:1]
    global_text, *regional_texts = (
        [float(text == LAYOUT[1].phrase)] * compute_context(family, text).shape[1] for text in (TEXT, *BOXES)
    )
    regional_text = [weight for text in regional_texts for weight in text]
    if family == "Wan":
        references = [create_reference_latent(family)]
        weights_by_layer = {
            "blocks.0.ffn.2": [0.0] * len(RABBIT_WEIGHTS) + 3 * RABBIT_WEIGHTS,
            "blocks.0.cross_attn.v": global_text + regional_text,
        }
    elif family == QWEN:  # Only the order of its calls separates a reference of the image's size from the image.
        references, reference = [x.flip(-1)], [0.0] * len(RABBIT_WEIGHTS)
        weights_by_layer = {
            "img_in": reference + RABBIT_WEIGHTS,
            "transformer_blocks.0.img_mlp.out": global_text + reference + regional_text + RABBIT_WEIGHTS,
        }
    else:
        monkeypatch.setattr("comfy.ldm.minimax.model.MLP_CHUNK_TOKENS", 1)
        references, reference = [create_reference_latent(family)], [0.0] * 6
        weights_by_layer = {
            "video_patch_proj": reference + RABBIT_WEIGHTS,
            "blocks.0.mlp.fc2": global_text + regional_text + reference + RABBIT_WEIGHTS,
        }
    lora = create_lora(model, "a", weights_by_layer.__contains__, size=0.5)
    lora_model = add_regional_lora(model, save_lora(lora), LAYOUT, LAYOUT[1].phrase, strength=1.0)

    def predict_positive(model):
        positive = conditioning_set_values(
            encode_layout_prompt(family, LAYOUT, TEXT), create_reference_extras(family, references)
        )

        def predict_one_cond(guider, options):
            return calc_cond_batch(guider.inner_model, [guider.conds["positive"]], x, SIGMA[:1], options)[0]

        return call_inside_sampler(
            call_node("LayoutControlApply", model=model), positive, x, predict_one_cond, positive
        )

    def add_lora_output(layer, _, inputs, output):
        up, down = (lora[f"diffusion_model.{layer}.lora_{factor}.weight"] for factor in ("up", "down"))
        weights = torch.tensor([weights_by_layer[layer].pop(0) for _ in range(output.shape[-2])])
        return output + 0.5 * weights[:, None] * (inputs[0] @ down.T @ up.T)

    actual, without_lora = predict_positive(lora_model), predict_positive(model)
    with ExitStack() as handles:
        for layer in weights_by_layer:
            module = model.model.diffusion_model.get_submodule(layer)
            handles.enter_context(module.register_forward_hook(partial(add_lora_output, layer)))
        assert_same_lora_effect(actual, predict_positive(model), without_lora)
    assert not any(weights_by_layer.values())
