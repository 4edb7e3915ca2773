"""BoxDiff's nodes on diffusion transformers: whole runs, the report, and memory."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import comfy.model_base
import comfy.model_management
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from helpers.dit import LAYOUT, create_grid_layout
from helpers.dit_gradient import create_contexts, create_latent, create_positive, get_dit
from helpers.lora import add_regional_lora, save_lora
from helpers.messages import raises_layout_error
from helpers.sampling import METHODS, require_core_node, run_sampler
from layout_control.layout.visualization.overlays import get_palette_color
from layout_control.patches.boxdiff import apply
from layout_control.patches.boxdiff.apply import apply_boxdiff
from layout_control.patches.boxdiff.config import BoxDiffConfig
from layout_control.patches.boxdiff.layer_selection import select_layers
from layout_control.patches.boxdiff.strict_guidance import StrictGuidance
from layout_control.patches.boxdiff.visualization import GuidanceReport
from layout_control.patches.comfyui import keys
from layout_control.patches.models.dit import gradient_checkpointing
from PIL import ImageColor
from torch.utils._python_dispatch import TorchDispatchMode

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.lora import create_lora
from tools.random_weights.unet import add_regional_prompts, create_noise


def sample_latent(family, model, method=None, positive=None, batch=1, **inputs):
    negative = [[create_contexts(family)[1], {"pooled_output": create_noise("pooled", (1, 8))}]]
    inputs = {"steps": 4, "cfg": 1.0, "latent_image": {"samples": 0 * create_latent(family, batch)}} | inputs
    return run_sampler(model, positive or create_positive(family), negative, method, **inputs)


@pytest.mark.parametrize("family", ["Flux.1", "Z-Image", "Krea 2", "Anima", "SD3"])
def test_methods_guide_and_report_at_cfg_1_with_4_steps(family):
    masked = sample_latent(family, call_node("LayoutControlApply", model=get_dit(family)))
    for method in METHODS:
        report = GuidanceReport()
        latent = sample_latent(family, apply_boxdiff(get_dit(family), BoxDiffConfig(method=method), report))
        assert torch.equal(latent, masked) == (method == "fast")
        assert compute_relative_error(latent, masked) < 1
        for index, (image, _) in enumerate(zip(report.render_attention_maps(), LAYOUT, strict=True)):
            assert ImageColor.getrgb(get_palette_color(index)) in {color for _, color in image.getcolors(2**16)}
        assert report.losses[0] > 0


def compute_strict_update(positive, next_sigma, step_size=20.0):
    """Return the latent and its update in a first step from sigma 1, on a model whose sigmas are unshifted."""
    steps = []

    def create_guidance(context):
        guidance = StrictGuidance(context)
        return lambda step: steps.append((step.x, guidance(step)))

    with patch.dict(apply.METHODS, strict=apply.METHODS["strict"]._replace(create_guidance=create_guidance)):
        model = call_node("ModelSamplingAuraFlow", model=get_dit("Z-Image"), shift=1.0)
        call_node(
            "SamplerCustom",
            model=call_node("BoxDiffApply", model=model, method="strict", step_size=step_size),
            positive=positive,
            negative=positive,
            cfg=1.0,
            sampler=call_node("KSamplerSelect", sampler_name="euler"),
            sigmas=torch.tensor([1.0, next_sigma]),
            add_noise=True,
            latent_image={"samples": 0 * create_latent("Z-Image", batch=2)},
        )
    ((x, update),) = steps
    return x, update


@pytest.mark.parametrize(
    ("next_sigma", "step_size", "expected_fraction"),
    [(0.95, 20, 0.06), (0.95, 10, 0.03), (0.98, 20, 0.024), (0.5, 20, 0.1)],
)
def test_update_of_each_sample_is_proportional_to_step_and_bounded(next_sigma, step_size, expected_fraction):
    x, update = compute_strict_update(create_positive("Z-Image"), next_sigma, step_size)
    fractions = update.flatten(1).norm(dim=1) / x.flatten(1).norm(dim=1)
    assert fractions.tolist() == pytest.approx([expected_fraction] * 2, rel=0.03)


def test_regions_that_fit_get_no_update():
    """Two regions with one prompt cover the image together, so none of that prompt's attention is outside them."""
    global_prompt, prompt = ([[context, {}]] for context in create_contexts("Z-Image")[:2])
    layout = create_grid_layout((1, 2), {"left": (0, 0, 1, 1), "right": (1, 0, 2, 1)})
    ((context, extras),) = distinct = add_regional_prompts(global_prompt, layout, [prompt, prompt])
    left, right = extras[keys.LAYOUT].regions
    conditioning = replace(extras[keys.LAYOUT], regions=(left, replace(right, regional_prompt=left.regional_prompt)))
    assert not compute_strict_update([[context, extras | {keys.LAYOUT: conditioning}]], 0.95)[1].any()
    assert compute_strict_update(distinct, 0.95)[1].any()


@pytest.mark.parametrize("method", ["paper", "strict"])
def test_samples_of_5d_latent_are_guided_independently(method):
    single, batched = (
        sample_latent("Qwen-Image", get_dit("Qwen-Image"), method, batch=batch, steps=2) for batch in (1, 2)
    )
    assert compute_relative_error(batched[:1], single) < 1e-3


def test_5d_latent_is_unchanged_outside_noise_mask():
    image, noise_mask = create_latent("Qwen-Image"), torch.zeros(1, 1, 13, 17)
    noise_mask[..., :8] = 1
    latent = sample_latent(
        "Qwen-Image", get_dit("Qwen-Image"), "strict", latent_image={"samples": image, "noise_mask": noise_mask}
    )
    assert compute_relative_error(latent[..., 8:], image[..., 8:]) < 1e-4
    assert compute_relative_error(latent[..., :8], image[..., :8]) > 0.1


@pytest.mark.parametrize("node_id", ["EasyCache", "LazyCache", "ForecastCache"])
def test_cache_node_skips_denoising_passes_but_no_gradient_pass_on_dit(node_id):
    require_core_node(node_id)

    def count_passes(model):
        counts = Counter()

        def count_pass(inputs):
            counts["gradient" if inputs["img"].requires_grad else "denoising"] += 1
            return inputs

        model = model.clone()
        model.set_model_post_input_patch(count_pass)
        sample_latent("Flux.1", model, "paper", steps=10)
        return counts

    cached = count_passes(call_node(node_id, model=get_dit("Flux.1"), reuse_threshold=3.0, start_percent=0.0))
    uncached = count_passes(get_dit("Flux.1"))
    assert cached["denoising"] < uncached["denoising"]
    assert cached["gradient"] == uncached["gradient"] > 0


def test_gradient_pass_stops_after_last_block_read():
    def run_block(inputs, extra):
        assert not inputs["img"].requires_grad
        return extra["original_block"](inputs)

    model = get_dit("Flux.1").clone()
    model.set_model_patch_replace(run_block, "dit", "single_block", 2)
    assert torch.equal(sample_latent("Flux.1", model, "paper"), sample_latent("Flux.1", get_dit("Flux.1"), "paper"))


def test_gradient_pass_rejects_block_replacement_that_detaches():
    def run_without_gradient(inputs, extra):
        with torch.no_grad():
            return {name: tensor.detach() for name, tensor in extra["original_block"](inputs).items()}

    model = get_dit("Flux.1").clone()
    model.set_model_patch_replace(run_without_gradient, "dit", "double_block", 0)
    with raises_layout_error("blocks_not_differentiable", block_number=0):
        sample_latent("Flux.1", model, "strict")


def test_gradient_pass_rejects_model_whose_blocks_are_all_replaced():
    model = get_dit("Qwen-Image").clone()
    for index in range(3):
        model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "double_block", index)
    with raises_layout_error("attention_blocks_skipped"):
        sample_latent("Qwen-Image", model, "strict")


def test_gradient_pass_allocates_no_attention_matrix():
    element_counts = []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            if isinstance(output, torch.Tensor) and comfy.model_management.in_training:
                element_counts.append(output.numel())
            return output

    latent = {"samples": 0 * create_latent("Flux.1", grid=(32, 32))}
    with SizeRecorder():
        sample_latent("Flux.1", get_dit("Flux.1"), "strict", steps=1, latent_image=latent)
    assert max(element_counts) < 1024**2 / 2


def estimate_checkpointed_bytes(positive):
    model, ((context, extras),) = get_dit("Flux.1"), positive
    cond_groups = {"positive": [extras | {"cross_attn": context}]}
    return select_layers(model).estimate_checkpointed_bytes(model, create_latent("Flux.1").shape, cond_groups)


def test_memory_estimate_counts_reference_images():
    with_reference = create_positive("Flux.1", reference_latents=[create_latent("Flux.1", grid=(16, 16))])
    assert estimate_checkpointed_bytes(with_reference) > 2 * estimate_checkpointed_bytes(create_positive("Flux.1"))


@pytest.mark.parametrize(("free_fraction", "is_checkpointed"), [(1.01, True), (100, False)])
def test_checkpointing_follows_free_memory(free_fraction, is_checkpointed, monkeypatch):
    free_bytes, calls = free_fraction * estimate_checkpointed_bytes(create_positive("Flux.1")), []
    monkeypatch.setattr(ModelPatcher, "get_free_memory", lambda *_: free_bytes)
    monkeypatch.setattr(gradient_checkpointing, "run_with_checkpointing", lambda run: calls.append(run) or run())
    sample_latent("Flux.1", get_dit("Flux.1"), "strict", steps=1)
    assert bool(calls) == is_checkpointed


def test_gradient_that_cannot_fit_is_refused_before_any_pass(monkeypatch):
    needed_bytes, passes = estimate_checkpointed_bytes(create_positive("Flux.1")), []
    monkeypatch.setattr(ModelPatcher, "get_free_memory", lambda *_: needed_bytes / 2)
    model = get_dit("Flux.1").clone()
    model.set_model_post_input_patch(lambda inputs: passes.append(inputs) or inputs)
    with raises_layout_error(
        "gradient_exceeds_memory", needed_gb=needed_bytes / 2**30, available_gb=needed_bytes / 2**31
    ):
        sample_latent("Flux.1", model, "strict")
    assert passes == []
    sample_latent("Flux.1", model, "fast", steps=1)
    sample_latent("Flux.1", model, "strict", steps=1, denoise=0.1)  # a second pass computes no gradient
    assert len(passes) == 2


def test_memory_reservations_add_up_in_either_order(monkeypatch):
    def get_reserved_bytes(model):
        requests = []
        monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **kwargs: requests.append(kwargs))
        sample_latent("Flux.1", model, steps=1)
        return requests[0]["minimum_memory_required"]

    def add_lora(model):
        return add_regional_lora(model, lora_name, LAYOUT)

    def add_boxdiff(model, method="strict"):
        return call_node("BoxDiffApply", model=model, method=method)

    monkeypatch.setattr(comfy.model_base.BaseModel, "memory_required", lambda _, shape, **__: 1000 * shape[0])
    model = get_dit("Flux.1")
    lora_name = save_lora(create_lora(model, "lora", lambda layer: "qkv" in layer))
    masked_bytes = get_reserved_bytes(call_node("LayoutControlApply", model=model))
    assert get_reserved_bytes(add_boxdiff(model, "fast")) == masked_bytes > 1000
    gradient_bytes = get_reserved_bytes(add_boxdiff(model))
    assert gradient_bytes >= estimate_checkpointed_bytes(create_positive("Flux.1"))
    expected = gradient_bytes + get_reserved_bytes(add_lora(model)) - 1000
    assert (
        get_reserved_bytes(add_lora(add_boxdiff(model))) == get_reserved_bytes(add_boxdiff(add_lora(model))) == expected
    )
