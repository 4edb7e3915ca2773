"""Families whose position ids, caches or model inputs depend on the text's length: Qwen-Image 2.1 and MiniMax."""

import threading
from unittest.mock import Mock

import comfy.model_prefetch
import pytest
import torch
from helpers.core_model_nodes import LAYER_OPTIONS, SeededVAE, create_model_patch
from helpers.dit import (
    BOXES,
    LAYOUT,
    SIGMA,
    TEXT,
    assert_same_velocity,
    create_dit_latent,
    create_noisy_latent,
    create_reference_extras,
    encode_layout_prompt,
    encode_prompt,
    get_text_encoder,
    get_tiny_dit,
    predict_unpatched,
    predict_with_layout,
    require_family,
)
from helpers.dit_gradient import compute_gradients, create_positive
from helpers.messages import raises_layout_error
from helpers.sampling import predict_denoised, run_sampler
from layout_control.layout.regions import Box, Region, build_layout
from layout_control.patches.regional_attention import dit_processor
from layout_control.patches.regional_attention.grouped_attention import GroupedAttention
from reference.dit_attention import predict_with_dense_mask

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node

QWEN, MINIMAX = "Qwen-Image 2.1", "MiniMax H3 Image"


@pytest.mark.parametrize("family", [QWEN, MINIMAX])
def test_isolated_full_image_region_equals_its_prompt_alone(family):
    """This compares the position ids, and the isolation of causal text, with the unpatched model's."""
    x, phrase = create_dit_latent(family, 1), LAYOUT[1].phrase
    actual, _ = predict_with_layout(family, x, build_layout([Region(phrase, Box(0, 0, 1, 1))]), keep_apart=1)
    prompt = encode_prompt(family, phrase)
    assert_same_velocity(actual, predict_denoised(get_tiny_dit(family), prompt, prompt, x, SIGMA[:1])[0], x)


@torch.inference_mode()
def test_fun_controlnet_blocks_are_masked_and_differentiable():
    """Its blocks call the attention function of the model's block."""
    require_family(QWEN)
    from comfy.ldm.qwen_image21.model import QwenImage21FunControl
    from comfy_extras.nodes_model_patch import QwenImage21FunControlPatch

    network = QwenImage21FunControl(num_blocks=3, inner_dim=64, attention_head_dim=32, **LAYER_OPTIONS)
    control = QwenImage21FunControlPatch(create_model_patch(network), SeededVAE(64), None, strength=1.0)
    model, x, prompt = get_tiny_dit(QWEN).clone(), create_dit_latent(QWEN, 1), encode_prompt(QWEN, "fox")
    control.register(model)
    actual, _ = predict_with_layout(QWEN, x, build_layout([Region("fox", Box(0, 0, 1, 1))]), model, keep_apart=1)
    assert_same_velocity(actual, predict_denoised(model, prompt, prompt, x, SIGMA[:1])[0], x)
    saved, recomputed = compute_gradients(model, create_positive(QWEN), x)
    assert compute_relative_error(recomputed, saved) < 1e-5
    assert compute_relative_error(compute_gradients(get_tiny_dit(QWEN), create_positive(QWEN), x)[0], saved) > 0.01


@pytest.mark.parametrize("family", [QWEN, MINIMAX])
def test_region_order_has_no_effect(family):
    x = create_dit_latent(family, 1)
    reversed_layout = build_layout(reversed(LAYOUT))
    assert_same_velocity(predict_with_layout(family, x, reversed_layout)[0], predict_with_layout(family, x)[0], x)


@pytest.mark.parametrize("family", [QWEN, MINIMAX])
def test_small_strength_approaches_unpatched_model(family):
    x = create_dit_latent(family, 1)
    assert_same_velocity(predict_with_layout(family, x, strength=1e-6)[0], predict_unpatched(family, x)[0], x)


@pytest.mark.parametrize("family", [QWEN, MINIMAX])
def test_main_conditioning_with_references_matches_dense_mask(family):
    """The families' own encoder nodes splice references into the prompt, or tag its vision tokens."""
    x = create_dit_latent(family, 1)
    references = [create_noisy_latent(family, 4, 6), create_noisy_latent(family, 6, 2)]
    ((context, extras),) = encode_prompt(family, TEXT)
    tags = (torch.arange(context.shape[1]) > 1).long()
    extras = extras | create_reference_extras(family, references) | {"image_slots": [1, 3], "minimax_token_tags": tags}
    inputs = {"clip": get_text_encoder(family), "layout": LAYOUT, "text": ""}
    positive = call_node("LayoutControlTextEncode", **inputs, main_conditioning=[[context, extras]])[0]
    model = call_node("LayoutControlApply", model=get_tiny_dit(family))
    actual, _ = predict_denoised(model, positive, positive, x, SIGMA[:1])
    regional_tags = [torch.ones(encode_prompt(family, text)[0][0].shape[1], dtype=torch.long) for text in BOXES]
    extras["minimax_token_tags"] = torch.cat([tags, *regional_tags])
    assert_same_velocity(actual, predict_with_dense_mask(family, x, references=references, cond_extras=extras), x)


def test_main_conditioning_keeps_its_regions():
    first, x = encode_layout_prompt("Chroma", LAYOUT[:1], TEXT), create_dit_latent("Chroma", 1)
    inputs = {"clip": get_text_encoder("Chroma"), "layout": LAYOUT[1:], "text": "", "main_conditioning": first}
    positive = call_node("LayoutControlTextEncode", **inputs)[0]
    model = call_node("LayoutControlApply", model=get_tiny_dit("Chroma"))
    assert torch.equal(predict_denoised(model, positive, first, x, SIGMA[:1])[0], predict_with_layout("Chroma", x)[0])


def test_main_conditioning_rejects_text_and_other_encoders(toy_model):
    inputs = {"layout": LAYOUT, "main_conditioning": encode_prompt("Chroma", TEXT)}
    with raises_layout_error("main_conditioning_with_text"):
        call_node("LayoutControlTextEncode", clip=get_text_encoder("Chroma"), text="a forest", **inputs)
    with raises_layout_error("main_conditioning_with_clip"):
        call_node("LayoutControlTextEncode", clip=toy_model.clip, text="", **inputs)
    with raises_layout_error("main_conditioning_dim_mismatch", actual_dim=24, expected_dim=64):
        call_node("LayoutControlTextEncode", clip=get_text_encoder("Krea 2"), text="", **inputs)


@pytest.mark.parametrize(("is_dynamic", "end_percent"), [(False, 0.5), (True, 1.0)])
def test_prefix_cache_does_not_change_result(is_dynamic, end_percent, monkeypatch):
    """The cache serves the unmasked passes. With dynamic VRAM, it has the length of the global prompt."""
    require_family(QWEN)
    from comfy.conds import CONDKVCache
    from comfy.ldm.qwen_image21.model import PrefixCacheSlot

    def add_cache_slots(conds, noise_shape, _, device):
        for cond in conds["positive"]:
            shape = (noise_shape[0], 2, cond["cross_attn"].shape[1], 2, 32)
            slot = PrefixCacheSlot(shape, 3, torch.float32, "default")
            cond["model_conds"] = cond["model_conds"] | {"prefix_cache": CONDKVCache({device: slot})}

    def sample_with_cache(device):
        model = call_node("LayoutControlApply", model=get_tiny_dit(QWEN), end_percent=end_percent)
        model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": device}
        positive, latent = encode_layout_prompt(QWEN, LAYOUT, TEXT), {"samples": 0 * create_dit_latent(QWEN, 1)}
        return run_sampler(model, positive, encode_prompt(QWEN, ""), steps=4, latent_image=latent)

    expected = sample_with_cache("off")
    if is_dynamic:
        monkeypatch.setattr(get_tiny_dit(QWEN).model, "get_writable_model", add_cache_slots)
    assert compute_relative_error(sample_with_cache("auto"), expected) < 1e-5


@pytest.mark.parametrize("family", [QWEN, MINIMAX])
def test_masks_are_built_outside_memory_compiler(family, monkeypatch):
    """The compiler reuses a block's allocations, and no patch disables it on these families."""
    graph, pause_depths = Mock(_comfy_active=True), []
    monkeypatch.setattr(comfy.model_prefetch, "MALLOC_GRAPHS", {threading.get_ident(): graph})
    monkeypatch.setattr(comfy.model_prefetch, "malloc_graph_end", lambda: None)

    def build_attention(*args):
        pause_depths.append(graph.pause.call_count - graph.resume.call_count)
        return GroupedAttention(*args)

    monkeypatch.setattr(dit_processor, "GroupedAttention", build_attention)
    predict_with_layout(family, create_dit_latent(family, 1))
    assert set(pause_depths) == {1}
