"""Layout Apply on ComfyUI's own class for each DiT family, against an independent dense mask."""

import math
import random
from dataclasses import replace
from functools import partial

import comfy.controlnet
import comfy.ops
import comfy.sd
import pytest
import torch
import torch.nn.functional as F
from comfy.ldm.flux.controlnet import ControlNetFlux
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_bounding_boxes import build_elements
from helpers.dit import (
    GRID,
    LAYOUT,
    SIGMA,
    TEXT,
    VIDEO_FAMILIES,
    assert_same_velocity,
    create_dit_latent,
    create_grid_layout,
    create_noisy_latent,
    create_reference_latent,
    encode_layout_prompt,
    encode_prompt,
    get_text_encoder,
    get_tiny_dit,
    predict_unpatched,
    predict_with_layout,
    set_attention_override,
)
from helpers.messages import raises_layout_error
from helpers.sampling import predict_denoised, run_sampler
from helpers.third_party_patches import add_tiled_diffusion
from layout_control.layout.regions import Box, Region, build_layout
from layout_control.patches.models.base import OPEN_POLICY, AttentionCallInfo, AttentionType
from layout_control.patches.regional_attention import grouped_attention
from layout_control.patches.regional_attention.grouped_attention import (
    MASKED_LOGIT,
    GroupedAttention,
    GroupedAttentionMask,
    GroupingLimits,
)
from layout_control.patches.regional_attention.joint_attention_mask import build_joint_attention_mask
from layout_control.patches.regional_attention.word_boost import WordBoost
from reference.dit_attention import ISOLATING_FAMILIES, predict_with_dense_mask

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.dit import ARCHITECTURES, build_tiny_dit
from tools.random_weights.unet import create_noise, create_weight, fill_weights


def predict_positive(family, x, *args, **kwargs):
    return predict_with_layout(family, x, *args, **kwargs)[0]


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_family_mask_policy_matches_dense_mask(family):
    x = create_dit_latent(family)
    positive, negative = predict_with_layout(family, x)
    unpatched_positive, unpatched_negative = predict_unpatched(family, x)
    expected = predict_with_dense_mask(family, x)
    assert_same_velocity(positive, expected, x)
    assert_same_velocity(negative, unpatched_negative, x)
    assert compute_relative_error(x - unpatched_positive, x - expected) > 3e-3


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_placement_scales_boost_and_0_leaves_family_policy(family):
    """The schedules of Flux.2 and Wan are past their first half at `SIGMA`."""
    x, sigma = create_dit_latent(family, 1), torch.tensor([0.9]) if family in ("Flux.2", *VIDEO_FAMILIES) else SIGMA
    unboosted, boosted = (predict_positive(family, x, sigma=sigma, placement=placement) for placement in (0, 0.7))
    assert_same_velocity(unboosted, predict_with_dense_mask(family, x, sigma=sigma, placement=0), x)
    assert_same_velocity(boosted, predict_with_dense_mask(family, x, sigma=sigma, placement=0.7), x)
    assert compute_relative_error(x - boosted, x - unboosted) > 1e-3


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_default_isolation_depends_on_family_and_placement(family):
    x, positive = create_dit_latent(family, 1), encode_layout_prompt(family, LAYOUT, TEXT)

    def predict_at(percent, **apply_inputs):
        model = call_node("LayoutControlApply", model=get_tiny_dit(family), **apply_inputs)
        sigma = torch.tensor([model.get_model_object("model_sampling").percent_to_sigma(percent)])
        return predict_denoised(model, positive, positive, x, sigma)[0]

    def is_isolated(percent, **apply_inputs):
        isolated = predict_at(percent, keep_apart=1, background_apart=True, **apply_inputs)
        return torch.equal(predict_at(percent, **apply_inputs), isolated)

    assert is_isolated(0.2) == (family in ISOLATING_FAMILIES)
    assert not is_isolated(0.25, placement=2)
    assert not is_isolated(0.15, placement=0.5)


def test_boost_repeats_a_limited_number_of_keys_and_spares_nested_regions():
    """Region 0 has 3 words and contains region 1, which has 300."""
    region_masks = torch.zeros(2, *GRID, dtype=torch.bool)
    region_masks[0, :3, :7] = region_masks[1, 0, 0] = True
    token_mask = torch.zeros(2, 308)
    token_mask[0, 2:5] = token_mask[1, 8:] = 1
    call_info = AttentionCallInfo(AttentionType.CROSS, GRID)
    mask = build_joint_attention_mask(OPEN_POLICY, call_info, region_masks, [2, 6, 300], torch.ones(2), 63, 308)
    boost = WordBoost(mask, region_masks, token_mask, text_offset=0)
    mask = boost.build_mask(boost.compute_weights(torch.tensor([3.0, 1000.0]).numpy()))
    weights = mask.bias[mask.query_classes][:, mask.key_classes].exp().round()
    word_padding_and_nested_word = [2, 5, 8]
    assert weights[0, word_padding_and_nested_word].tolist() == [1, 1, 1024 // 300]
    assert weights[1, word_padding_and_nested_word].tolist() == [round(math.exp(3 * (1 - 21 / 63))), 1, 0]


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_keep_apart_isolates_regions_in_every_block(family):
    x = create_dit_latent(family, 1)
    predict = partial(predict_positive, family, x)
    assert_same_velocity(predict(keep_apart=0.9), predict_with_dense_mask(family, x, "isolated"), x)
    separated = predict(keep_apart=0.9, background_apart=True)
    assert_same_velocity(separated, predict_with_dense_mask(family, x, "separate"), x)
    assert torch.equal(predict(keep_apart=0.05), predict())


@pytest.mark.parametrize("family", [family for family in ARCHITECTURES if family not in ("Anima", "Chroma", "SD3")])
def test_reference_latent_matches_dense_mask(family):
    x = create_dit_latent(family, 1)
    references = [create_reference_latent(family)]
    expected = predict_with_dense_mask(family, x, references=references)
    assert_same_velocity(predict_positive(family, x, references=references), expected, x)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_inactive_layout_equals_unpatched_model(family):
    x = create_dit_latent(family, 1)
    predict = partial(predict_positive, family, x)
    expected, _ = predict_unpatched(family, x)
    assert torch.equal(predict(layout=build_layout([])), expected)
    assert torch.equal(predict(layout=build_layout(replace(region, strength=0) for region in LAYOUT)), expected)
    assert torch.equal(predict(strength=0), expected)
    assert_same_velocity(predict(end_percent=0.05), expected, x)


def test_strength_interpolates_from_unpatched_model():
    x = create_dit_latent("Flux.1", 1)
    predict = partial(predict_positive, "Flux.1", x)
    unpatched, _ = predict_unpatched("Flux.1", x)
    effects = [compute_relative_error(predict(strength=strength), unpatched) for strength in (1e-4, 0.1, 0.5, 1)]
    assert effects == sorted(effects)
    assert effects[0] < 0.01 * effects[-1]
    assert_same_velocity(predict(strength=0.3), predict_with_dense_mask("Flux.1", x, strength=0.3), x)
    half_strength_layout = build_layout(replace(region, strength=0.5) for region in LAYOUT)
    assert torch.equal(predict(layout=half_strength_layout), predict(strength=0.5))


def test_depth_assigns_overlap_to_front_region():
    x = create_dit_latent("Chroma", 1)
    visible_boxes = {"fox": (0, 1, 4, 5), "rabbit": (4, 1, 7, 5)}
    fox, rabbit = create_grid_layout(GRID, visible_boxes | {"rabbit": (2, 1, 7, 5)})
    actual = predict_positive("Chroma", x, build_layout([replace(fox, depth=0), replace(rabbit, depth=1)]))
    assert_same_velocity(actual, predict_with_dense_mask("Chroma", x, boxes=visible_boxes), x)


@pytest.mark.parametrize("family", ["Flux.1", "Z-Image", "SD3"])
def test_attention_override_is_called_without_masks(family):
    """A backend such as SageAttention does not support masks."""
    masks = []

    def record_mask(backend, *args, **kwargs):
        masks.append(kwargs.get("mask"))
        return backend(*args, **kwargs)

    x = create_dit_latent(family, 1)
    model = get_tiny_dit(family).clone()
    set_attention_override(model, record_mask)
    assert torch.equal(predict_positive(family, x, model=model), predict_positive(family, x))
    assert len(masks) > 20
    assert all(mask is None for mask in masks)


def test_anima_distinguishes_attention_types_at_equal_token_counts():
    """Two prompts have 1,024 tokens, as does an image of 512 x 512 pixels."""
    key_counts = []

    def record_key_count(backend, q, k, *args, **kwargs):
        key_counts.append(k.shape[-2])
        return backend(q, k, *args, **kwargs)

    model = get_tiny_dit("Anima").clone()
    set_attention_override(model, record_key_count)
    positive = encode_layout_prompt("Anima", build_layout([Region("fox", Box(0, 0, 0.5, 1))]), TEXT)
    latent = {"samples": create_noisy_latent("Anima", 64, 64)}
    model = call_node("LayoutControlApply", model=model, placement=0)
    run_sampler(model, positive, positive, steps=1, cfg=1.0, latent_image=latent)
    assert key_counts == [1024, 512, 512, 1024, 1024, 1024, 512, 512]


def test_lora_patch_equals_merged_weights():
    x = create_dit_latent("Flux.1", 1)
    layer = "diffusion_model.double_blocks.0.img_attn.qkv"
    up, down = create_weight("up", (192, 4)), create_weight("down", (4, 64))
    lora = {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}
    lora_model, _ = comfy.sd.load_lora_for_models(get_tiny_dit("Flux.1"), None, lora, 1, 0)
    merged_model = build_tiny_dit("Flux.1")
    with torch.inference_mode():
        merged_model.model.get_submodule(layer).weight += up @ down
    predict = partial(predict_positive, "Flux.1", x)
    assert_same_velocity(predict(model=lora_model), predict(model=merged_model), x)


def test_fp8_weights_equal_their_fp32_copy():
    x = create_dit_latent("Flux.1", 1)
    fp8_model = build_tiny_dit(
        "Flux.1", dtype=torch.float8_e4m3fn, manual_cast_dtype=torch.float32, operations=comfy.ops.manual_cast
    )
    fp32_model = build_tiny_dit("Flux.1")
    with torch.inference_mode():
        fp32_model.model.load_state_dict(fp8_model.model.state_dict())
    predict = partial(predict_positive, "Flux.1", x)
    assert_same_velocity(predict(model=fp8_model), predict(model=fp32_model), x)


@torch.inference_mode()
def test_controlnet_receives_global_prompt_and_modifies_image_tokens():
    x = create_dit_latent("Flux.1", 1)
    model = get_tiny_dit("Flux.1")
    network = ControlNetFlux(
        latent_input=True, operations=comfy.ops.disable_weight_init, **model.model.model_config.unet_config
    )
    fill_weights(network)
    control = comfy.controlnet.ControlNet(network, compression_ratio=1, load_device=x.device, extra_conds=["y"])
    control_extras = {"control": control.set_cond_hint(create_noise("hint", x.shape))}
    ((context, extras),) = encode_layout_prompt("Flux.1", LAYOUT, TEXT)
    positive, negative = [[context, extras | control_extras]], encode_prompt("Flux.1", "")
    actual, _ = predict_denoised(call_node("LayoutControlApply", model=model), positive, negative, x, SIGMA[:1])
    expected = predict_with_dense_mask("Flux.1", x, cond_extras=control_extras | {"cross_attn_controlnet": context})
    assert_same_velocity(actual, expected, x)
    assert compute_relative_error(actual, predict_positive("Flux.1", x)) > 0.1


def test_img2img_applies_same_masks_as_txt2img():
    x = create_dit_latent("Z-Image", 1)
    model = call_node("LayoutControlApply", model=get_tiny_dit("Z-Image"))
    positive, negative = encode_layout_prompt("Z-Image", LAYOUT, TEXT), encode_prompt("Z-Image", "")
    output, _ = call_node(
        "SamplerCustom",
        model=model,
        positive=positive,
        negative=negative,
        cfg=2.0,
        sampler=call_node("KSamplerSelect", sampler_name="euler"),
        sigmas=torch.tensor([0.5, 0.0]),
        add_noise=True,
        latent_image={"samples": x},
    )
    noisy_x = (model.model.process_latent_in(x) + call_node("RandomNoise").generate_noise({"samples": x})) / 2
    conditional, unconditional = predict_denoised(model, positive, negative, noisy_x, torch.tensor([0.5]))
    actual = model.model.process_latent_in(output["samples"])
    assert compute_relative_error(actual, 2 * conditional - unconditional) < 1e-5


def test_layout_on_negative_prompt_matches_dense_mask():
    x = create_dit_latent("Chroma", 1)
    model = call_node("LayoutControlApply", model=get_tiny_dit("Chroma"))
    positive, negative = encode_layout_prompt("Chroma", LAYOUT[:1], TEXT), encode_layout_prompt("Chroma", LAYOUT, TEXT)
    _, actual = predict_denoised(model, positive, negative, x, SIGMA[:1])
    assert_same_velocity(actual, predict_with_dense_mask("Chroma", x), x)


def test_dit_tile_equals_prediction_with_cropped_layout():
    x = create_noisy_latent("Chroma", 16, 16)
    tiled_model = add_tiled_diffusion(get_tiny_dit("Chroma"), [(0, 0), (8, 8)], 8)
    actual = predict_positive("Chroma", x, create_grid_layout((8, 8), {"fox": (5, 4, 7, 7)}), tiled_model)
    expected = predict_positive("Chroma", x[..., 8:, 8:], create_grid_layout((4, 4), {"fox": (1, 0, 3, 3)}))
    assert compute_relative_error(actual[..., 8:, 8:], expected) < 1e-5


def test_layout_apply_rejects_conditioning_from_another_text_encoder(toy_model):
    model = call_node("LayoutControlApply", model=get_tiny_dit("Flux.1"))
    x = create_dit_latent("Flux.1", 1)
    with raises_layout_error("text_encoder_mismatch"):
        predict_denoised(model, toy_model.encode_layout(), toy_model.encode_text(), x, SIGMA[:1])


def test_text_encode_rejects_too_many_tokens():
    with raises_layout_error("limit_exceeded", limit=32768):
        encode_layout_prompt("Flux.1", build_layout([*LAYOUT] * 50), TEXT)


def test_layout_apply_rejects_multiple_frames():
    with raises_layout_error("multiple_frames_unsupported", frame_count=2):
        predict_with_layout("Qwen-Image", create_dit_latent("Qwen-Image", 1).repeat(1, 1, 2, 1, 1))


def test_layout_apply_rejects_model_that_bypasses_comfyui_attention():
    model = get_tiny_dit("Flux.1").clone()
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda _executor, x, *_, **__: x)
    with raises_layout_error("masks_not_applied", block_count=6):
        predict_with_layout("Flux.1", create_dit_latent("Flux.1", 1), model=model)


def test_layout_to_conditioning_equals_set_mask_nodes():
    layout = build_layout(
        [Region("fox", Box(0, 0, 0.5, 1), prompt="a red fox"), Region("sun", Box(0.5, 0, 1, 0.25), 0.5)]
    )
    fox_mask, sun_mask = torch.zeros(2, 1, 512, 512)
    fox_mask[..., :256] = 1
    sun_mask[..., :128, 256:] = 1

    def encode_masked_prompt(text, mask, strength):
        inputs = {"mask": mask, "strength": strength, "set_cond_area": "default"}
        return call_node("ConditioningSetMask", conditioning=encode_prompt("Chroma", text), **inputs)

    def predict_conditioning(conditioning):
        x = create_dit_latent("Chroma", 1)
        return predict_denoised(get_tiny_dit("Chroma"), conditioning, conditioning, x, SIGMA[:1])[0]

    expected = (
        encode_masked_prompt(TEXT, 1 - fox_mask - sun_mask / 2, 1.0)
        + encode_masked_prompt("a red fox", fox_mask, 1.0)
        + encode_masked_prompt("sun", sun_mask, 0.5)
    )
    actual = call_node("LayoutControlToConditioning", clip=get_text_encoder("Chroma"), layout=layout, text=TEXT)
    assert torch.equal(predict_conditioning(actual), predict_conditioning(expected))


def test_export_elements_equal_comfyui_elements():
    layout = build_layout(
        [Region("fox", Box(0.1, 0.2, 0.5, 0.9), prompt="a red fox"), Region("off", Box(0, 0, 1, 1), 0)]
    )
    expected = build_elements([{"x": 0.1, "y": 0.2, "w": 0.4, "h": 0.7, "desc": "a red fox"}])
    assert call_node("LayoutControlExport", layout=layout)[2] == expected


def test_grouped_attention_equals_dense_mask_on_random_inputs(monkeypatch):
    rng = random.Random(0)
    generator = torch.Generator().manual_seed(0)

    def compute_attention(q, k, v, bias=None):
        assert bias is None or bias.numel() <= max(grouped_attention.MAX_MASK_ELEMENTS, k.shape[2])
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)

    for _ in range(200):
        monkeypatch.setattr(grouped_attention, "MAX_GROUP_COUNT", rng.choice([2, 48]))
        monkeypatch.setattr(grouped_attention, "MAX_MASK_ELEMENTS", rng.choice([50, 2**24]))
        class_count = rng.randint(1, 9)
        weight_values = rng.choice([[0, 1], [0, 1, 1, 1, 1], [0, 1, 1, 1, 0.5], [0, 1, 1, 1, 3, 148], [1, 2, 2.5]])
        weights = torch.tensor([[rng.choice(weight_values) for _ in range(class_count)] for _ in range(class_count)])
        weights = weights.float()
        query_classes = torch.randint(class_count, (rng.randint(1, 30),), generator=generator)
        key_classes = torch.randint(class_count, (rng.randint(1, 30),), generator=generator)
        weights[:, key_classes[0]] = 1
        q, k, v = (
            torch.randn(2, 3, len(classes), 4, generator=generator)
            for classes in (query_classes, key_classes, key_classes)
        )
        mask = GroupedAttentionMask(query_classes, key_classes, weights.log().clamp(min=MASKED_LOGIT))
        limits = GroupingLimits(min_group_count=rng.choice([0, 2]), max_dense_pair_count=rng.choice([0, 0, 100]))
        actual = GroupedAttention(mask, q.device, q.dtype, limits)(q, k, v, compute_attention)
        logits = q @ k.mT / math.sqrt(4) + weights[query_classes][:, key_classes].log()
        assert compute_relative_error(actual, (logits.softmax(-1) @ v).transpose(1, 2).flatten(2)) < 1e-5
