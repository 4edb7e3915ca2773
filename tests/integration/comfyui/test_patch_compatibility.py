"""Complete runs with other nodes, against the same runs with a reference implementation in place of the pack."""

import math
from contextlib import nullcontext
from functools import partial

import comfy.sample
import comfy.samplers
import pytest
import torch
from comfy.k_diffusion.sampling import sample_euler
from comfy.ldm.modules import attention
from helpers.messages import raises_layout_error
from helpers.sampling import (
    METHODS,
    build_tiny_unet,
    create_empty_latent,
    create_latent_at_timestep,
    get_tiny_unet,
    run_sampler,
)
from helpers.third_party_patches import LAYOUT, THIRD_PARTY_PATCHES, TOKENS, add_ip_adapter, add_layoutdiffuse_adapter
from layout_control.patches.comfyui import keys
from reference.boxdiff import clamp_latent_update, compute_gradients, compute_latent_updates, gradient_to_latent_update
from reference.unet_attention import apply_reference_adapter, apply_reference_masks

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.unet import create_adapter, create_conditioning

ALL_METHODS = (*METHODS, "layoutdiffuse")
LATENT_SIZE = 16
ADAPTER_STRENGTH = 0.7
GUIDED_TIMESTEP = 901
UNGUIDED_TIMESTEP = 301
"""At this timestep the masks apply, but there is no latent update and no logit boost."""
BOOST_WEIGHTS = {"fast": 0.4, "strict": 0.15}

run_short_sampler = partial(run_sampler, steps=2, latent_image=create_empty_latent(LATENT_SIZE, LATENT_SIZE))


def create_positive(model):
    return create_conditioning(model, "positive", LAYOUT, TOKENS)


def create_negative(model):
    return create_conditioning(model, "negative")


def sample_layout(model, method=None, **inputs):
    return run_short_sampler(model, create_positive(model), create_negative(model), method, **inputs)


@pytest.fixture(scope="module")
def tiny_unet():
    return get_tiny_unet()


@pytest.fixture(scope="module")
def adapter(tiny_unet):
    return create_adapter(tiny_unet)


@pytest.fixture(scope="module")
def apply_method(adapter):
    def patch_model(model, method):
        if method == "layoutdiffuse":
            inputs = {"adapter": adapter, "layout": LAYOUT, "strength": ADAPTER_STRENGTH}
            return call_node("LayoutDiffuseApply", model=model, **inputs)
        return call_node("BoxDiffApply", model=model, method=method)

    return patch_model


@pytest.fixture(scope="module")
def expected_latents(tiny_unet, apply_method):
    """The final latent of each method without other nodes."""
    return {method: sample_layout(apply_method(tiny_unet, method)) for method in ALL_METHODS}


@torch.inference_mode()
def sample_two_euler_steps(model, positive, latent_update=0, noise_mask=None):
    """Return the latent after steps at `GUIDED_TIMESTEP` and `UNGUIDED_TIMESTEP`. `latent_update` is added first."""
    x, first_sigma = create_latent_at_timestep(model, GUIDED_TIMESTEP, LATENT_SIZE, LATENT_SIZE)
    _, second_sigma = create_latent_at_timestep(model, UNGUIDED_TIMESTEP, 1, 1)

    def sample_from_updated_latent(denoiser, latent, *args, **kwargs):
        return sample_euler(denoiser, latent + latent_update, *args, **kwargs)

    return comfy.sample.sample_custom(
        model,
        noise=x / first_sigma,
        cfg=3.0,
        sampler=comfy.samplers.KSAMPLER(sample_from_updated_latent),
        sigmas=torch.cat([first_sigma, second_sigma, torch.zeros(1)]),
        positive=positive,
        negative=create_negative(model),
        latent_image=torch.zeros_like(x),
        noise_mask=noise_mask,
        seed=0,
    )


@pytest.fixture(scope="module")
def assert_matches_reference(tiny_unet, adapter, apply_method):
    def compare_runs(add_patch, methods=ALL_METHODS, token_indices=TOKENS, unets=None, min_sigma=0, tolerance=0.01):
        """`add_patch` is like a value of `THIRD_PARTY_PATCHES`. `unets` is a UNet and its copy for autograd."""
        unet, autograd_unet = unets or (tiny_unet, get_tiny_unet(for_autograd=True))
        model, positive = add_patch(unet, create_positive(unet))
        autograd_model, autograd_positive = add_patch(autograd_unet, create_positive(autograd_unet))
        x, guided_sigma = create_latent_at_timestep(model, GUIDED_TIMESTEP, LATENT_SIZE, LATENT_SIZE)
        latent_updates = compute_latent_updates(
            autograd_model, autograd_positive, x, guided_sigma, GUIDED_TIMESTEP, LAYOUT, token_indices
        )
        (layout_context,) = (context for context, extras in positive if keys.LAYOUT in extras)
        ((negative_context, _),) = create_negative(model)

        def get_logit_boost(method, sigma):
            return BOOST_WEIGHTS[method] * math.log(1 + sigma) if sigma == float(guided_sigma) else 0

        def apply_reference(method):
            if method == "paper":
                return nullcontext(model)
            if method == "layoutdiffuse":
                return apply_reference_adapter(
                    model, adapter.weights, LAYOUT, LATENT_SIZE, ADAPTER_STRENGTH, negative_context
                )
            return apply_reference_masks(
                model, layout_context, LAYOUT, token_indices, LATENT_SIZE, partial(get_logit_boost, method), min_sigma
            )

        unguided = sample_two_euler_steps(model, positive)
        for method in methods:
            with apply_reference(method) as reference_model:
                expected = sample_two_euler_steps(reference_model, positive, latent_updates.get(method, 0))
            actual = sample_two_euler_steps(apply_method(model, method), positive)
            assert compute_relative_error(actual - unguided, expected - unguided) < tolerance, method

    return compare_runs


@pytest.mark.parametrize("name", THIRD_PARTY_PATCHES)
def test_third_party_patch_matches_reference_and_leaves_model_unchanged(tiny_unet, assert_matches_reference, name):
    def sample_unpatched():
        prompts = create_negative(tiny_unet), create_positive(tiny_unet)
        return run_sampler(tiny_unet, *prompts, steps=1, cfg=1.0, latent_image=create_empty_latent(8, 8))

    before = sample_unpatched()
    min_sigma = tiny_unet.get_model_object("model_sampling").percent_to_sigma(0.3) if name == "timestep_range" else 0
    methods = METHODS if name == "adapter" else ALL_METHODS
    assert_matches_reference(THIRD_PARTY_PATCHES[name], methods, min_sigma=min_sigma)
    assert torch.equal(sample_unpatched(), before)


def test_layoutdiffuse_apply_rejects_second_adapter(tiny_unet, apply_method):
    model = apply_method(tiny_unet, "layoutdiffuse")
    with raises_layout_error("adapter_already_applied"):
        apply_method(model, "layoutdiffuse")


def test_concat_offsets_phrase_tokens_by_one_chunk(assert_matches_reference):
    def prepend_style_prompt(model, positive):
        style = create_conditioning(model, "style")
        return model, call_node("ConditioningConcat", conditioning_to=style, conditioning_from=positive)

    assert_matches_reference(prepend_style_prompt, METHODS, token_indices=[77 + index for index in TOKENS])


@pytest.mark.parametrize("method", ["paper", "strict"])
def test_latent_update_is_limited_to_noise_mask(tiny_unet, apply_method, method):
    positive = create_positive(tiny_unet)
    x, sigma = create_latent_at_timestep(tiny_unet, GUIDED_TIMESTEP, LATENT_SIZE, LATENT_SIZE)
    mask = torch.zeros(1, 1, LATENT_SIZE, LATENT_SIZE).index_fill(3, torch.arange(LATENT_SIZE // 2), 1)
    gradients = compute_gradients(get_tiny_unet(for_autograd=True), positive, x, sigma, LAYOUT, TOKENS, [method])
    latent_update = gradient_to_latent_update(gradients[method] * mask, sigma, GUIDED_TIMESTEP)
    reference_model = tiny_unet
    if method == "strict":
        latent_update = clamp_latent_update(latent_update, x)
        step_size = 20 * BOOST_WEIGHTS["strict"] / BOOST_WEIGHTS["fast"]
        reference_model = call_node("BoxDiffApply", model=tiny_unet, method="fast", step_size=step_size)
    actual = sample_two_euler_steps(apply_method(tiny_unet, method), positive, noise_mask=mask)
    expected = sample_two_euler_steps(reference_model, positive, latent_update, noise_mask=mask)
    without_update = sample_two_euler_steps(reference_model, positive, noise_mask=mask)
    assert compute_relative_error(actual - without_update, expected - without_update) < 0.01


@pytest.mark.parametrize("method", ["fast", "strict"])
def test_masks_apply_under_attn2_replacement(tiny_unet, apply_method, expected_latents, method):
    def compute_attention(q, k, v, options):
        return attention.optimized_attention(q, k, v, options["n_heads"])

    model = tiny_unet.clone()
    for block_index in (1, 2, 4, 5, 7, 8):
        model.set_model_attn2_replace(compute_attention, "input", block_index)
    assert compute_relative_error(sample_layout(apply_method(model, method)), expected_latents[method]) < 1e-4


def sample_with_guider(guider, model):
    output, _ = call_node(
        "SamplerCustomAdvanced",
        noise=call_node("RandomNoise"),
        guider=guider,
        sampler=call_node("KSamplerSelect", sampler_name="euler"),
        sigmas=call_node("BasicScheduler", model=model, scheduler="normal", steps=2),
        latent_image=create_empty_latent(LATENT_SIZE, LATENT_SIZE),
    )
    return output["samples"]


@pytest.mark.parametrize("method", ALL_METHODS)
def test_basic_and_dual_cfg_guiders_match_ksampler(tiny_unet, apply_method, expected_latents, method):
    model = apply_method(tiny_unet, method)
    basic_guider = call_node("BasicGuider", model=model, conditioning=create_positive(model))
    assert compute_relative_error(sample_with_guider(basic_guider, model), sample_layout(model, cfg=1.0)) < 1e-5
    # With `cfg_conds` at 0, dual CFG is ordinary CFG on `cond2`, which is not at batch index 0.
    dual_guider = call_node(
        "DualCFGGuider",
        model=model,
        cond1=create_conditioning(model, "other"),
        cond2=create_positive(model),
        negative=create_negative(model),
        cfg_conds=0.0,
        cfg_cond2_negative=3.0,
        style="regular",
    )
    assert compute_relative_error(sample_with_guider(dual_guider, model), expected_latents[method]) < 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_second_boxdiff_node_overrides_first(tiny_unet, apply_method, expected_latents, method):
    model = apply_method(call_node("BoxDiffApply", model=tiny_unet, method="strict", step_size=90), method)
    assert torch.equal(sample_layout(model), expected_latents[method])
    assert torch.equal(sample_layout(model, method), expected_latents[method])


def test_inpainting_model_matches_reference(assert_matches_reference):
    unets = build_tiny_unet(in_channels=9), build_tiny_unet(for_autograd=True, in_channels=9)
    assert_matches_reference(lambda model, positive: (model, positive), unets=unets)


@pytest.mark.parametrize("method", METHODS)
def test_set_area_on_layout_conditioning_raises(tiny_unet, apply_method, method):
    positive = call_node("ConditioningSetArea", conditioning=create_positive(tiny_unet))
    with raises_layout_error("area_unsupported"):
        run_short_sampler(apply_method(tiny_unet, method), positive, create_negative(tiny_unet))


@pytest.mark.parametrize(
    ("node_id", "inputs"), [("TomePatchModel", {"ratio": 0.3}), ("HyperTile", {"tile_size": 64, "swap_size": 1})]
)
def test_merged_or_tiled_self_attention_matches_reference(assert_matches_reference, node_id, inputs):
    def reset_seed(hidden_states, _options):
        """Both nodes use the global generator, which a gradient pass would advance."""
        torch.default_generator.manual_seed(0)
        return hidden_states

    def add_node(model, positive):
        model = call_node(node_id, model=model, **inputs)
        model.set_model_input_block_patch(reset_seed)
        return model, positive

    # Rounding errors decide which tokens ToMe merges when their similarities are almost equal.
    assert_matches_reference(add_node, tolerance=0.05 if node_id == "TomePatchModel" else 0.01)


def add_attention_couple(model):
    """Double the batch of cross-attention, as Attention Couple packs do. The halves are equal, so it has no effect."""
    model = model.clone()
    model.set_model_attn2_patch(lambda q, k, v, _: [tensor.repeat(2, 1, 1) for tensor in (q, k, v)])
    model.set_model_attn2_output_patch(lambda hidden_states, _: hidden_states.unflatten(0, (2, -1)).mean(0))
    return model


@pytest.mark.parametrize("method", METHODS)
def test_attention_couple_raises(tiny_unet, method):
    with raises_layout_error("attention_reshaped"):
        sample_layout(add_attention_couple(tiny_unet), method)


def test_adapter_with_task_prompts_supports_attention_couple(tiny_unet):
    model, _ = add_layoutdiffuse_adapter(tiny_unet, create_positive(tiny_unet))
    assert compute_relative_error(sample_layout(add_attention_couple(model)), sample_layout(model)) < 1e-3


def test_odd_batch_with_attn2_replacement_matches_single_sample(tiny_unet):
    model, _ = add_ip_adapter(tiny_unet, create_positive(tiny_unet))
    batch = sample_layout(model, "strict", latent_image=create_empty_latent(LATENT_SIZE, LATENT_SIZE, batch=3))
    assert compute_relative_error(batch[:1], sample_layout(model, "strict")) < 1e-3


def test_adapter_preserves_transformer_index(tiny_unet, apply_method):
    """GLIGEN and IPAdapter select their weights by `transformer_index`."""
    indices = []

    def record_index(q, k, v, options):
        indices.append(options["transformer_index"])
        return q, k, v

    model = tiny_unet.clone()
    model.set_model_attn2_patch(record_index)
    sample_layout(apply_method(model, "layoutdiffuse"), steps=1, cfg=1.0)
    assert indices == list(range(16))


@pytest.mark.parametrize("backend", ["attention_sub_quad", "attention_split", "attention_basic"])
def test_masks_match_on_other_attention_backends(tiny_unet, apply_method, expected_latents, backend, monkeypatch):
    for name in ("optimized_attention", "optimized_attention_masked"):
        monkeypatch.setattr(attention, name, getattr(attention, backend))
    assert compute_relative_error(sample_layout(apply_method(tiny_unet, "strict")), expected_latents["strict"]) < 1e-3
