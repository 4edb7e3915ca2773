"""Compiled models, multiple GPUs, other attention backends and dynamic VRAM, simulated on a CPU."""

import gc
import weakref
from types import SimpleNamespace

import comfy.memory_management
import comfy.model_management
import comfy.multigpu
import pytest
import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP
from helpers import third_party_patches
from helpers.messages import assert_single_notice, raises_layout_error
from helpers.sampling import METHODS, ToyModel, create_latent_at_timestep, get_tiny_unet, run_sampler
from helpers.third_party_patches import LAYOUT, add_ip_adapter
from layout_control.patches.comfyui.autograd import enable_backward
from layout_control.patches.layoutdiffuse.serialization import load_adapter
from layout_control.patches.models.unet.introspection import list_spatial_transformers
from layout_control.patches.models.unet.memory_estimation import estimate_activation_bytes, estimate_checkpointed_bytes

from tools.benchmarks.gradient_utils import compute_first_latent_update, compute_relative_error
from tools.comfyui.in_process import call_node, load_checkpoint
from tools.paths import TOY_ADAPTER, TOY_UNET
from tools.random_weights.unet import create_conditioning, create_noise

ALL_METHODS = (*METHODS, "adapter")


@pytest.fixture(scope="module")
def expected_latents(toy_model, toy_adapter):
    return {
        method: toy_model.sample_latent(model=toy_model.apply_method(method, toy_adapter)) for method in ALL_METHODS
    }


@pytest.mark.slow
def test_compiled_model_applies_layout_with_notice(toy_model, toy_adapter, expected_latents, monkeypatch, caplog):
    """Uses ComfyUI's guard filter, with a backend that needs no C++ compiler."""
    original_compile = torch.compile
    graphs = []

    def record_graph(graph, _example_inputs, **_):
        graphs.append(graph)
        return graph

    def compile_without_inductor(model, options, **_):
        return original_compile(model, backend=record_graph, options=options)

    monkeypatch.setattr(torch, "compile", compile_without_inductor)
    compiled_model = call_node("TorchCompileModel", model=toy_model.model, backend="inductor")
    toy_model.sample_latent(model=compiled_model, steps=1)
    for method in ALL_METHODS:
        caplog.clear()
        actual = toy_model.sample_latent(model=toy_model.apply_method(method, toy_adapter, model=compiled_model))
        assert_single_notice(caplog, "model_runs_uncompiled")
        assert compute_relative_error(actual, expected_latents[method]) < 1e-5, method
    assert graphs


@pytest.mark.parametrize("method", ALL_METHODS)
def test_multigpu_run_uses_second_device_and_matches_single_device(toy_adapter, expected_latents, method, monkeypatch):
    checkpoint = ToyModel(*load_checkpoint(TOY_UNET))
    devices = [torch.device("cpu"), torch.device("cpu", 0)]
    monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda **_: devices)
    monkeypatch.setattr(comfy.model_management, "set_torch_device", lambda _: None)
    with torch.inference_mode():
        multigpu_model = comfy.multigpu.create_multigpu_deepclones(checkpoint.apply_method(method, toy_adapter), 2)
    (replica,) = multigpu_model.get_additional_models_with_key("multigpu")
    called_models = set()
    for model in (replica, *replica.get_additional_models()):
        for layer in model.model.modules():
            layer.register_forward_hook(lambda *_, model=model: called_models.add(model))
    assert compute_relative_error(checkpoint.sample_latent(model=multigpu_model), expected_latents[method]) < 1e-3
    assert len(called_models) == (2 if method == "adapter" else 1)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_dynamic_vram_loading_gives_same_latent(expected_latents, method, monkeypatch):
    checkpoint = ToyModel(*load_checkpoint(TOY_UNET))
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    actual = checkpoint.sample_latent(model=checkpoint.apply_method(method, load_adapter(TOY_ADAPTER)))
    assert torch.equal(actual, expected_latents[method])


@pytest.mark.parametrize("method", ALL_METHODS)
def test_patched_model_is_freed_without_garbage_collection(toy_model, toy_adapter, method, caplog):
    caplog.set_level("INFO")
    gc.collect()
    gc.disable()
    try:
        model = toy_model.apply_method("adapter", toy_adapter)
        toy_model.sample_latent(method if method in METHODS else None, model=model)
        model_reference = weakref.ref(model)
        del model
        comfy.model_management.cleanup_models_gc()
    finally:
        gc.enable()
    assert model_reference() is None
    assert "memory leak" not in caplog.text


def enable_flash_attention(monkeypatch):
    """Imitate --use-flash-attention, with a kernel that has no backward pass."""

    def compute_detached_attention(q, k, v, **_):
        q, k, v = (tensor.detach().transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)

    monkeypatch.setattr(attention, "flash_attn_wrapper", compute_detached_attention)
    for module in (attention, third_party_patches):
        monkeypatch.setattr(module, "optimized_attention", attention.attention_flash)


def test_flash_attention_with_ip_adapter_matches_pytorch_attention(monkeypatch, caplog):
    unet = get_tiny_unet()
    model, positive = add_ip_adapter(unet, create_conditioning(unet, "positive", LAYOUT))
    negative = create_conditioning(unet, "negative")
    expected = run_sampler(model, positive, negative, "strict", steps=2)
    enable_flash_attention(monkeypatch)
    assert compute_relative_error(run_sampler(model, positive, negative, "strict", steps=2), expected) < 1e-3
    assert not caplog.text


def test_enable_backward_respects_fp32_attention_precision():
    """These logits overflow if they are accumulated in fp16."""
    tokens = torch.full((1, 4, 64), 200, dtype=torch.float16)
    original_attention = attention.attention_pytorch
    query_dtypes = []

    def record_dtype(q, *args, **kwargs):
        query_dtypes.append(q.dtype)
        return original_attention(q, *args, **kwargs)

    with pytest.MonkeyPatch.context() as monkeypatch, enable_backward([]):
        monkeypatch.setattr(attention, "attention_pytorch", record_dtype)
        output = attention.optimized_attention(tokens, tokens, tokens, 1, attn_precision=torch.float32)
    assert query_dtypes == [torch.float32]
    assert torch.equal(output, tokens)


def test_memory_estimates_include_attention_maps_on_mps(narrow_unet):
    mps_unet = narrow_unet.clone()
    mps_unet.load_device = torch.device("mps")
    latent_shape = (1, 4, 64, 64)
    transformers = list_spatial_transformers(narrow_unet)[:1]
    attention_map_bytes = 8 * 4096**2 * 4
    cpu_bytes = estimate_activation_bytes(narrow_unet, transformers, latent_shape)
    assert estimate_activation_bytes(mps_unet, transformers, latent_shape) == cpu_bytes + attention_map_bytes
    cpu_bytes = estimate_checkpointed_bytes(narrow_unet, latent_shape)
    assert estimate_checkpointed_bytes(mps_unet, latent_shape) == cpu_bytes + 3 * attention_map_bytes


@pytest.mark.parametrize("failure_count", [1, 2])
def test_mps_out_of_memory_retries_with_checkpointing_then_raises(toy_model, failure_count, monkeypatch):
    x, sigma = create_latent_at_timestep(toy_model.model, 901, 32, 32)
    arguments = toy_model.model, toy_model.encode_layout(), x, sigma, "paper"
    expected = compute_first_latent_update(*arguments)
    original_grad = torch.autograd.grad
    errors = [RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")] * failure_count

    def raise_or_compute_gradient(*args):
        if errors:
            raise errors.pop()
        return original_grad(*args)

    monkeypatch.setattr(torch.autograd, "grad", raise_or_compute_gradient)
    if failure_count == 1:
        assert compute_relative_error(compute_first_latent_update(*arguments), expected) < 1e-4
    else:
        with raises_layout_error("gradient_out_of_memory", shape=(1, 4, 32, 32)):
            compute_first_latent_update(*arguments)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_reference_controlnet_pass_gets_no_layout(toy_model, toy_adapter, expected_latents, method):
    """Imitates Advanced-ControlNet's Reference mode, which runs the UNet on a reference latent before each pass."""
    reference = create_noise("reference", (1, 4, 32, 32))
    equals_unpatched = set()

    def run_reference_pass_first(executor, x, timesteps, context, y, control, options, **kwargs):
        options["ref_write_attn_control_list"] = [SimpleNamespace(is_context_ref=False)]
        actual = executor(reference, timesteps[:1], context[:1], y, control, options, **kwargs)
        expected = executor.original(reference, timesteps[:1], context[:1], transformer_options={})
        equals_unpatched.add(torch.equal(actual, expected))
        options["ref_write_attn_control_list"] = []
        return executor(x, timesteps, context, y, control, options, **kwargs)

    model = toy_model.apply_method(method, toy_adapter)
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, run_reference_pass_first)
    assert torch.equal(toy_model.sample_latent(model=model), expected_latents[method])
    assert equals_unpatched == {True}
