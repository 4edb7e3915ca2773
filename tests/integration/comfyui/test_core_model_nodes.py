"""Each core node that patches a MODEL, with each method, on each tiny family on which the node has an effect.

A pair must have both effects, or raise the expected error before a step completes. A node that a later
ComfyUI adds is found and tested without a change here. If it has no effect at its defaults, it fails until it is listed
in `SETUPS`, `NODES_FOR_OTHER_MODELS` or `NODES_WITHOUT_EFFECT`.
"""

import random
from functools import cache, lru_cache

import comfy.sample
import pytest
import torch
from helpers.core_model_nodes import (
    REPRESENTATIVE_FAMILIES,
    UNET_CONFIGS,
    apply_node,
    create_node_inputs,
    create_prompt,
    find_model_nodes,
    get_model,
    get_setup,
    save_family_lora,
)
from helpers.dit import UNPATCHIFIED_FAMILIES
from helpers.lora import add_regional_lora
from helpers.messages import get_notices, raises_layout_error
from layout_control.layout.regions import Box, Region, build_layout

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.unet import add_regional_prompts, create_adapter, create_noise

pytestmark = pytest.mark.slow

LEFT, RIGHT = Box(0.05, 0.1, 0.45, 0.9), Box(0.55, 0.1, 0.95, 0.9)
LAYOUT = build_layout([Region("1", LEFT), Region("2", RIGHT)])
MIRRORED_LAYOUT = build_layout([Region("1", RIGHT), Region("2", LEFT)])
ROUNDING_ERROR = 1e-4
MIN_EFFECT_FRACTION = 0.1
"""The minimum effect of the node or the method in a pair, relative to its effect alone."""

EXPECTED_ERROR_CODES = {
    ("SeamlessTiling", "Layout Apply"): "seamless_tiling_unsupported",
    ("SeamlessTiling", "strict"): "seamless_tiling_unsupported",
    ("TomePatchModel", "Region LoRA"): "lora_tokens_merged",
    ("HyperTile", "Region LoRA"): "lora_tokens_merged",
}
NODES_FOR_OTHER_MODELS = {
    "ARVideoI2V",
    "HiDreamO1PatchSeamSmoothing",
    "LTXVReferenceAudio",
    "MiniMaxH3FunControlNetApply",
    "TripoSplatSamplingPreview",
    "WanInfiniteTalkToVideo",
    "WanUni3CControlnetApply",
}
"""These run on no tiny model: they need another family, or weights or audio that `SETUPS` does not build."""
NODES_WITHOUT_EFFECT = {
    # These change the speed or the device, and not the result on a CPU.
    *("BlockSparseAttention", "ModelAttentionBackend", "MultiGPU_WorkUnits", "SelectModelDevice", "TorchCompileModel"),
    # These act on video frames, or set options that only other models read.
    *("ContextWindowsManual", "LTXVContextWindows", "MiniMaxH3ContextWindows", "WanContextWindowsManual"),
    *("ChromaRadianceOptions", "LTXVModalityGuidance", "LTXVSpatioTemporalGuidance", "QwenImage21Cache"),
    *("UNetTemporalAttentionMultiply", "WanAnimate2Cache", "wanBlockSwap"),
}
"""With these, a method must give the same latent as it does alone."""


def get_methods(family):
    if family in UNET_CONFIGS:
        return "Layout Apply", "Region LoRA", "strict", "LayoutDiffuse"
    if family in REPRESENTATIVE_FAMILIES:
        return "Layout Apply", "Region LoRA", "strict"
    return "Layout Apply", "Region LoRA"


def create_layout_prompt(family, layout):
    regional_prompts = [create_prompt(family, region.phrase) for region in layout]
    return add_regional_prompts(create_prompt(family, "positive"), layout, regional_prompts)


@cache
def get_adapter(family):
    return create_adapter(get_model(family))


def apply_method(method, family, model, layout):
    """Return the patched model and the positive prompt. No second method is applied, so that the effect is isolated."""
    if method == "Region LoRA":
        return add_regional_lora(model, save_family_lora(family, "region"), layout), create_prompt(family, "positive")
    if method == "LayoutDiffuse":
        patched_model = call_node("LayoutDiffuseApply", model=model, adapter=get_adapter(family), layout=layout)
        return patched_model, create_prompt(family, "positive")
    if method == "strict":
        return call_node("BoxDiffApply", model=model, method=method), create_layout_prompt(family, layout)
    return call_node("LayoutControlApply", model=model), create_layout_prompt(family, layout)


@cache
def apply_method_to_base_model(method, family, layout):
    return apply_method(method, family, get_model(family), layout)


@lru_cache(maxsize=1)
def get_node_inputs(node_id, family):
    return create_node_inputs(node_id, family)


@lru_cache(maxsize=1)
def apply_node_to_base_model(node_id, family):
    return apply_node(node_id, get_model(family), get_node_inputs(node_id, family))


@torch.inference_mode()
def sample_latent(family, scenario, model, positive, callback=None):
    size = 8 if family in UNPATCHIFIED_FAMILIES else 16
    latent = comfy.sample.fix_empty_latent_channels(model, torch.zeros(scenario.batch_size, 4, size, size))
    negative = create_prompt(family, "negative")
    if scenario.has_reference:
        reference = {"samples": create_noise("reference", latent.shape)}
        positive = call_node("ReferenceLatent", conditioning=positive, latent=reference)
        negative = call_node("ReferenceLatent", conditioning=negative, latent=reference)
    # ToMe and HyperTile use the global generators. `torch.manual_seed` also formats a stack trace for each device type.
    torch.default_generator.manual_seed(0)
    random.seed(0)
    return comfy.sample.sample(
        model,
        create_noise("noise", latent.shape),
        steps=scenario.steps,
        cfg=scenario.cfg,
        sampler_name="euler",
        scheduler="simple",
        positive=positive,
        negative=negative,
        latent_image=latent,
        noise_mask=torch.linspace(0.3, 1, size).expand(1, 1, size, size) if scenario.has_noise_mask else None,
        callback=callback,
        disable_pbar=True,
        seed=0,
    )


@cache
def sample_unpatched(family, scenario):
    return sample_latent(family, scenario, get_model(family), create_prompt(family, "positive"))


@cache
def sample_method_only(family, method, scenario, layout):
    return sample_latent(family, scenario, *apply_method_to_base_model(method, family, layout))


def sample_node_first(node_id, family, method, scenario, callback=None):
    model, positive = apply_method(method, family, apply_node_to_base_model(node_id, family), LAYOUT)
    return sample_latent(family, scenario, model, positive, callback)


def sample_mirrored_with_node_last(node_id, family, method, scenario):
    model, positive = apply_method_to_base_model(method, family, MIRRORED_LAYOUT)
    return sample_latent(family, scenario, apply_node(node_id, model, get_node_inputs(node_id, family)), positive)


def find_node_effect(node_id, family, scenario):
    """Return the shortest scenario that the node changes, and its latent, or None if there is no such scenario."""
    for steps in (scenario.steps, scenario.steps + 1):
        candidate = scenario._replace(steps=steps)
        try:
            model = apply_node_to_base_model(node_id, family)
            latent = sample_latent(family, candidate, model, create_prompt(family, "positive"))
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            return None  # ComfyUI cannot run this node on this family, even without the pack.
        effect = compute_relative_error(latent, sample_unpatched(family, candidate))
        if latent.isfinite().all() and effect > 10 * ROUNDING_ERROR:
            return candidate, latent
    return None


def assert_error_before_first_step(node_id, family, method, scenario):
    completed_steps = []
    with raises_layout_error(EXPECTED_ERROR_CODES[node_id, method]):
        sample_node_first(node_id, family, method, scenario, lambda step, *_: completed_steps.append(step))
    assert completed_steps == []


def assert_node_and_method_affect_latent(node_id, family, method, scenario, node_only):
    unpatched = sample_unpatched(family, scenario)
    method_only = sample_method_only(family, method, scenario, LAYOUT)
    mirrored_method_only = sample_method_only(family, method, scenario, MIRRORED_LAYOUT)
    node_first = sample_node_first(node_id, family, method, scenario)
    mirrored_node_last = sample_mirrored_with_node_last(node_id, family, method, scenario)
    # The two latents that differ by each effect: first with the node and the method combined, then in isolation.
    comparisons = {
        "the node, applied first": ((node_first, method_only), (node_only, unpatched)),
        "the node, applied last": ((mirrored_node_last, mirrored_method_only), (node_only, unpatched)),
        "the method, applied last": ((node_first, node_only), (method_only, unpatched)),
        "the method, applied first": ((mirrored_node_last, node_only), (mirrored_method_only, unpatched)),
        "the regions' positions": ((mirrored_node_last, node_first), (mirrored_method_only, method_only)),
    }
    for name, (combined, isolated) in comparisons.items():
        min_effect = max(ROUNDING_ERROR, MIN_EFFECT_FRACTION * compute_relative_error(*isolated))
        assert compute_relative_error(*combined) > min_effect, f"{method} on {family} loses the effect of {name}."


def get_sampling_notices(caplog):
    """Omit Region LoRA's notice about the layers that it skips, which does not depend on other nodes."""
    return [notice for notice in get_notices(caplog) if notice.code != "lora_global_layers_skipped"]


@pytest.mark.parametrize("node_id", [node_id for node_id in find_model_nodes() if node_id not in NODES_WITHOUT_EFFECT])
def test_core_node_and_method_both_have_effect_or_raise(node_id, caplog):
    setup = get_setup(node_id)
    tested_families = []
    for family in setup.families:
        if not (effect := find_node_effect(node_id, family, setup.scenario)):
            continue
        scenario, node_only = effect
        tested_families.append(family)
        for method in get_methods(family):
            if (node_id, method) in EXPECTED_ERROR_CODES:
                assert_error_before_first_step(node_id, family, method, scenario)
            else:
                assert_node_and_method_affect_latent(node_id, family, method, scenario, node_only)
    assert bool(tested_families) != (node_id in NODES_FOR_OTHER_MODELS), (
        f"{node_id} has an effect on {tested_families}. Update SETUPS, NODES_FOR_OTHER_MODELS or NODES_WITHOUT_EFFECT."
    )
    assert get_sampling_notices(caplog) == []


@pytest.mark.parametrize("node_id", [node_id for node_id in find_model_nodes() if node_id in NODES_WITHOUT_EFFECT])
def test_core_node_without_effect_leaves_each_method_unchanged(node_id, caplog):
    scenario = get_setup(node_id).scenario
    for family in REPRESENTATIVE_FAMILIES:
        for method in get_methods(family):
            expected = sample_method_only(family, method, scenario, LAYOUT)
            actual = sample_node_first(node_id, family, method, scenario)
            assert compute_relative_error(actual, expected) < ROUNDING_ERROR, method
    expected_codes = {"model_runs_uncompiled"} if node_id == "TorchCompileModel" else set()
    assert {notice.code for notice in get_sampling_notices(caplog)} == expected_codes
