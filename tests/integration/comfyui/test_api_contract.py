"""One test for each internal of ComfyUI that the pack's Python depends on. A failure names what a release has changed.

test_samplers.py covers the samplers' names, and test_crop_detection.py the detection of tiles.
"""

import dataclasses
import inspect

import comfy.hooks
import comfy.lora
import comfy.model_base
import comfy.model_management
import comfy.model_prefetch
import comfy.ops
import comfy.sampler_helpers
import comfy.samplers
import nodes
import pytest
import torch
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.patcher_extension import WrappersMP
from comfy.weight_adapter import BypassForwardHook, LoKrAdapter, LoRAAdapter
from helpers.dit import create_noisy_latent, encode_prompt, get_tiny_dit, set_attention_override
from helpers.sampling import predict_denoised, require_core_node, run_sampler
from layout_control.patches.comfyui import monkeypatches
from layout_control.patches.comfyui.attention_backend import DENSE_KERNELS
from layout_control.patches.comfyui.autograd import CACHE_WRAPPER_KEYS
from layout_control.patches.comfyui.sampling_context import SamplingContext
from layout_control.patches.models.registry import FAMILIES, create_backbone, get_model_family
from layout_control.patches.regional_lora.lora_loading import DORA_SCALE_INDEX

from tools.comfyui.in_process import call_node
from tools.random_weights.dit import ARCHITECTURES
from tools.random_weights.lora import LORA_FORMATS
from tools.random_weights.unet import create_noise, create_weight

PATCH_TARGETS = [value for value in vars(monkeypatches).values() if isinstance(value, monkeypatches.PatchTarget)]


def get_parameter_names(function):
    return tuple(inspect.signature(function).parameters)


def run_forward_pass(model, family):
    prompt = encode_prompt(family, "a fox")
    run_sampler(model, prompt, prompt, steps=1, cfg=1.0, latent_image={"samples": create_noisy_latent(family, 4, 4)})


@pytest.mark.parametrize("target", PATCH_TARGETS, ids=lambda target: target.name)
def test_patched_function_has_the_expected_leading_parameters(target):
    names = get_parameter_names(getattr(target.owner, target.name))
    assert names[: len(target.parameter_names)] == target.parameter_names
    assert monkeypatches.has_post_hook(target)


def test_prepare_model_patcher_runs_before_a_conditioning_mask_is_applied(toy_model):
    layout_prompt = toy_model.encode_layout()
    assert "mask" in layout_prompt[0][1]
    without_layout = [[layout_prompt[0][0], {"pooled_output": layout_prompt[0][1]["pooled_output"]}]]
    inputs = {"steps": 1, "latent_image": {"samples": torch.zeros(3, 4, 16, 16)}}
    assert torch.equal(
        toy_model.sample_latent(positive=layout_prompt, **inputs),
        toy_model.sample_latent(positive=without_layout, **inputs),
    )


def test_hooks_on_a_conditioning_disable_dynamic_vram(toy_model, monkeypatch):
    """The reason why a TransformerOptionsHook does not replace the patch on `prepare_model_patcher`."""
    model = toy_model.model.clone()
    monkeypatch.setattr(model, "is_dynamic", lambda: True)
    monkeypatch.setattr(model, "get_non_dynamic_delegate", lambda: "delegate", raising=False)
    guider = comfy.samplers.CFGGuider(model)
    guider.inner_set_conds({"positive": [[None, {"hooks": comfy.hooks.HookGroup()}]]})
    assert guider.model_patcher == "delegate"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (comfy.samplers.CFGGuider.outer_sample, ("self", "noise")),
        (comfy.sampler_helpers._prepare_sampling, ("model", "noise_shape", "conds")),
        (comfy.samplers._calc_cond_batch, ("model", "conds", "x_in", "timestep", "model_options")),
        (
            comfy.model_base.BaseModel._apply_model,
            ("self", "x", "t", "c_concat", "c_crossattn", "control", "transformer_options", "kwargs"),
        ),
        (UNetModel._forward, ("self", "x", "timesteps", "context", "y", "control", "transformer_options", "kwargs")),
    ],
    ids=["OUTER_SAMPLE", "PREPARE_SAMPLING", "CALC_COND_BATCH", "APPLY_MODEL", "DIFFUSION_MODEL"],
)
def test_wrapper_arguments_have_the_expected_order(function, expected):
    assert get_parameter_names(function)[: len(expected)] == expected


def test_sampler_sample_arguments_match_the_sampling_fields():
    fields = [field.name for field in dataclasses.fields(SamplingContext)]
    assert list(zip(get_parameter_names(comfy.samplers.KSAMPLER.sample), fields, strict=True)) == [
        ("self", "executor"),
        ("model_wrap", "guider"),
        ("sigmas", "sigmas"),
        ("extra_args", "extra_args"),
        ("callback", "callback"),
        ("noise", "noise"),
        ("latent_image", "latent"),
        ("denoise_mask", "noise_mask"),
        ("disable_pbar", "disable_progress"),
    ]


def test_ksampler_x0_inpaint_blends_as_the_gradient_pass_does(toy_model):
    """With a step size too small to change the latent, both passes must get the same input."""
    inputs = []

    def record_input(executor, x, *args, **kwargs):
        inputs.append(x.detach())
        return executor(x, *args, **kwargs)

    model = call_node("BoxDiffApply", model=toy_model.model, method="paper", step_size=1e-12)
    model.add_wrapper(WrappersMP.APPLY_MODEL, record_input)
    latent = {
        "samples": create_noise("image", (1, 4, 16, 16)),
        "noise_mask": create_noise("mask", (1, 16, 16)).sigmoid(),
    }
    toy_model.sample_latent(model=model, latent_image=latent, steps=1, cfg=1.0)
    gradient_input, denoiser_input = inputs
    assert torch.allclose(gradient_input, denoiser_input, atol=1e-4)


@pytest.mark.parametrize(("name", "mask"), [("optimized_attention", None), ("optimized_attention_masked", 0.0)])
def test_cross_attention_looks_up_the_module_global_and_wrap_attn_passes_tensors(name, mask, monkeypatch):
    argument_types = []

    @attention.wrap_attn
    def record_types(q, k, v, *_, **__):
        argument_types.extend(map(type, (q, k, v)))
        return q

    layer = attention.CrossAttention(8, heads=1, dim_head=8)
    monkeypatch.setattr(attention, name, record_types)
    layer(torch.zeros(1, 2, 8), mask=mask)
    assert argument_types == [torch.Tensor] * 3


def test_attention_flash_looks_up_flash_attn_wrapper(monkeypatch):
    monkeypatch.setattr(attention, "flash_attn_wrapper", lambda q, *_, **__: torch.full_like(q, 7))
    assert attention.attention_flash(*torch.zeros(3, 1, 2, 8), 1).eq(7).all()


def test_comfy_attention_function_is_called_unless_in_training_or_overridden(monkeypatch):
    if not hasattr(attention, "ComfyAttention"):
        pytest.skip("This ComfyUI has no checkpoint-selected attention kernels.")
    calls = []

    @attention.wrap_attn
    def record_kernel_call(q, *_, **__):
        calls.append("kernel")
        return q

    def record_override_call(_backend, q, *_, **__):
        calls.append("override")
        return q

    layer = attention.CrossAttention(8, heads=1, dim_head=8)
    layer.comfy_attention.function = record_kernel_call
    x = torch.zeros(1, 2, 8)
    layer(x)
    layer(x, transformer_options={"optimized_attention_override": record_override_call})
    monkeypatch.setattr(comfy.model_management, "in_training", True)
    layer(x)
    assert calls == ["kernel", "override"]
    assert layer.comfy_attention.method is None
    assert all(f'"{method}"' in inspect.getsource(attention.ComfyAttention) for method in DENSE_KERNELS)


def test_weight_function_makes_an_fp8_layer_skip_fp8_linear(monkeypatch):
    layer = comfy.ops.fp8_ops.Linear(4, 4, dtype=torch.float8_e4m3fn)
    calls = []
    monkeypatch.setattr(comfy.ops, "fp8_linear", lambda *_: calls.append("fp8"))
    assert layer.weight_function == []
    layer(torch.zeros(1, 4))
    layer.weight_function = [lambda weight: weight]
    layer(torch.zeros(1, 4))
    assert calls == ["fp8"]


def load_weight_adapter(kind, **extra_tensors):
    """Return ComfyUI's adapter of rank 2 for an 8 x 8 layer, and its tensors by key suffix."""
    tensors = {
        suffix: create_weight(suffix, shape) for suffix, shape in LORA_FORMATS[kind](2, (8, 8)).items()
    } | extra_tensors
    weights = {f"layer.{suffix}": tensor for suffix, tensor in tensors.items()}
    return comfy.lora.load_lora(weights, {"layer": "weight"}, log_missing=False)["weight"], tensors


@pytest.mark.parametrize("kind", ["LoRA", "LoHa", "LoKr"])
def test_adapter_weights_tuple_has_dora_scale_at_the_expected_index(kind):
    adapter, tensors = load_weight_adapter(kind, dora_scale=torch.ones(8, 1))
    assert adapter.weights[DORA_SCALE_INDEX[type(adapter)]] is tensors["dora_scale"]


def test_adapter_weights_tuple_starts_with_the_factors_and_alpha():
    for kind, adapter_class, names in (
        ("LoRA", LoRAAdapter, ("lora_up.weight", "lora_down.weight")),
        ("LoKr", LoKrAdapter, ("lokr_w1", "lokr_w2")),
    ):
        adapter, tensors = load_weight_adapter(kind, alpha=torch.tensor(3.0))
        first_factor, second_factor, alpha, optional_factor = adapter.weights[:4]
        assert type(adapter) is adapter_class and (alpha, optional_factor) == (3.0, None)
        assert first_factor is tensors[names[0]] and second_factor is tensors[names[1]]


def test_bypass_forward_hook_constructor_configures_the_adapter_without_patching_the_layer():
    adapter, tensors = load_weight_adapter("LoRA")
    layer = torch.nn.Linear(8, 8)
    x = create_noise("x", (3, 8))
    BypassForwardHook(layer, adapter, 0.5)
    expected = 0.5 * x @ tensors["lora_down.weight"].T @ tensors["lora_up.weight"].T
    assert torch.allclose(adapter.h(x, None), expected, atol=1e-6)
    assert adapter.kw_dict == {} and "forward" not in vars(layer)


def test_each_family_has_an_architecture():
    assert {family.name for family in FAMILIES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_family_has_its_block_lists_and_stream_patterns(family):
    model = get_tiny_dit(family)
    model_family, network = get_model_family(model), model.model.diffusion_model
    assert model_family.name == family
    assert create_backbone(model).block_count == (6 if len(model_family.block_attributes) == 2 else 3)
    streams = {model_family.stream_patterns.find_stream(name) for name, _ in network.named_modules()} - {None}
    assert len(streams) == len(list(filter(None, model_family.stream_patterns)))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_family_runs_attn1_output_patch_as_registry_declares(family):
    outputs = []

    def record_output(output, _options):
        outputs.append(output)
        return output

    model = get_tiny_dit(family).clone()
    model.set_model_attn1_output_patch(record_output)
    run_forward_pass(model, family)
    assert bool(outputs) == get_model_family(model).runs_output_patches


def test_anima_calls_self_attention_and_then_cross_attention_in_each_block():
    model = get_tiny_dit("Anima").clone()
    calls = []

    def record_call(backend, q, k, *args, **kwargs):
        calls.append((kwargs["transformer_options"]["block_index"], k.shape[-2]))
        return backend(q, k, *args, **kwargs)

    set_attention_override(model, record_call)
    run_forward_pass(model, "Anima")
    assert calls == [(block, key_count) for block in range(3) for key_count in (4, 512)]


def test_forward_timestep_embed_patch_runs_only_the_first_handler_and_skips_transformer_index(toy_model):
    model = toy_model.model.clone()
    calls = []
    for name in ("first", "second"):

        def skip_layer(layer, x, emb, context, options, *_, name=name):
            calls.append((name, options["transformer_index"]))
            return x

        model.set_model_forward_timestep_embed_patch((attention.SpatialTransformer, skip_layer))
    predict_denoised(model, toy_model.encode_text(), toy_model.encode_text(), torch.zeros(1, 4, 16, 16), torch.ones(1))
    assert set(calls) == {("first", 0)}


@pytest.mark.parametrize(("node_id", "key"), list(zip(("EasyCache", "ForecastCache"), CACHE_WRAPPER_KEYS, strict=True)))
def test_cache_node_uses_the_expected_wrapper_key(toy_model, node_id, key):
    require_core_node(node_id)
    assert call_node(node_id, model=toy_model.model).get_wrappers(WrappersMP.DIFFUSION_MODEL, key)


def test_ultratex_conditioning_sets_view_grid_and_token_masks():
    require_core_node("UltraTexConditioning")
    source = inspect.getsource(nodes.NODE_CLASS_MAPPINGS["UltraTexConditioning"].execute)
    assert '"view_grid"' in source and '"token_masks"' in source
