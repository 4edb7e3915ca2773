"""Compares the gradient pass on each DiT family with plain autograd through full attention matrices."""

import ctypes
from functools import partial
from unittest.mock import patch

import comfy.controlnet
import comfy.latent_formats
import comfy.ldm.flux.controlnet
import comfy.ldm.flux.math
import comfy.ldm.qwen_image.controlnet
import comfy.model_management
import comfy.model_prefetch
import comfy.ops
import comfy.utils
import pytest
import torch
from comfy.ldm.modules import attention
from helpers.core_model_nodes import CPU, SeededVAE, create_image, get_setup
from helpers.dit import BOXES, GRID, LAYOUT, create_reference_extras, create_reference_latent, set_attention_override
from helpers.dit_gradient import (
    build_dit,
    compute_gradients,
    compute_seeded_loss,
    create_gradient_contexts,
    create_latent,
    create_positive,
    get_dit,
)
from helpers.lora import add_regional_lora, save_lora
from helpers.quantized_weights import QUANTIZATIONS
from helpers.sampling import require_core_node
from layout_control.patches.boxdiff import layer_selection
from layout_control.patches.models.registry import create_backbone
from layout_control.patches.regional_lora import hooks
from reference.dit_attention import label_image_tokens
from reference.dit_gradient import compute_dense_gradient

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.dit import ARCHITECTURES
from tools.random_weights.lora import create_lora
from tools.random_weights.unet import fill_weights


@pytest.fixture
def all_blocks(monkeypatch):
    """Read every block but the first, so that the pass also runs Flux's single blocks."""
    monkeypatch.setattr(layer_selection, "select_dit_blocks", lambda block_count: range(1, block_count))


def assert_gradient_matches_dense(
    family, model=None, reference_model=None, positive=None, x=None, reference_positive=None
):
    model, positive = model or get_dit(family), positive or create_positive(family)
    x = create_latent(family) if x is None else x
    saved, recomputed = compute_gradients(model, positive, x)
    expected = compute_dense_gradient(
        family,
        reference_model or get_dit(family, for_autograd=True),
        reference_positive or positive,
        x,
        *create_gradient_contexts(family),
        layer_selection.select_dit_blocks(create_backbone(model).block_count),
        compute_seeded_loss,
    )
    assert compute_relative_error(saved, expected) < 1e-3
    assert compute_relative_error(recomputed, expected) < 1e-3
    return saved


def assert_differs_from_unpatched(family, gradient):
    unpatched, _ = compute_gradients(get_dit(family), create_positive(family), create_latent(family))
    assert compute_relative_error(gradient, unpatched) > 0.01


def create_positive_with_reference(family, method):
    reference = create_reference_latent(family) if family == "Wan" else create_latent(family, grid=(4, 6))[..., 1:, 1:]
    return create_positive(family, **create_reference_extras(family, [reference]), reference_latents_method=method)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_gradient_matches_dense_autograd(family):
    assert_gradient_matches_dense(family, x=create_latent(family, batch=2))


@pytest.mark.usefixtures("all_blocks")
@pytest.mark.parametrize(
    ("family", "method"),
    [
        *((family, "index_timestep_zero") for family in ("Z-Image", "Krea 2", "Qwen-Image")),
        pytest.param("Flux.2", "index_timestep_zero", marks=pytest.mark.slow),
        *((family, "index") for family in ("Flux.1", "Krea 2", "Qwen-Image", "Chroma", "SD3", "Anima")),
        *((family, "index") for family in ("Qwen-Image 2.1", "MiniMax H3 Image", "Wan")),
    ],
)
def test_gradient_matches_dense_autograd_with_reference_image(family, method):
    """Chroma, SD3 and Anima ignore the reference."""
    assert_gradient_matches_dense(family, positive=create_positive_with_reference(family, method))


@pytest.mark.parametrize("family", ["Krea 2", "Qwen-Image"])
def test_gradient_pass_leaves_kv_cache_empty(family):
    require_core_node("FluxKVCache")
    model = call_node("FluxKVCache", model=build_dit(family))
    positive = create_positive_with_reference(family, "index_timestep_zero")
    (cache_patch,) = model.model_options["transformer_options"]["patches"]["attn1_patch"]
    with patch.object(type(cache_patch), "cleanup"):
        assert_gradient_matches_dense(family, model, positive=positive)
    assert cache_patch.cache == {}


@pytest.mark.parametrize("loader", ["LoraLoaderModelOnly", "LoraLoaderBypassModelOnly", "offloaded"])
def test_gradient_matches_dense_autograd_with_lora(loader, monkeypatch):
    def load_in_low_vram_mode(patchers, *_, **__):
        if model.is_clone(patchers[0]):
            patchers[0].patch_model(CPU, lowvram_model_memory=1)
            assert model.model.model_lowvram

    weights = create_lora(get_dit("Flux.1"), "lora", lambda layer: "attn" in layer, size=0.3)
    reference_model = build_dit("Flux.1", for_autograd=True)
    for key, weight in reference_model.model.state_dict().items():
        if (up := weights.get(key.replace("weight", "lora_up.weight"))) is not None:
            weight += 0.5 * up @ weights[key.replace("weight", "lora_down.weight")]
    if loader == "offloaded":
        monkeypatch.setattr(comfy.model_management, "load_models_gpu", load_in_low_vram_mode)
        loader = "LoraLoaderModelOnly"
    require_core_node(loader)
    model = call_node(loader, model=build_dit("Flux.1"), lora_name=save_lora(weights), strength_model=1.0)
    assert_differs_from_unpatched("Flux.1", assert_gradient_matches_dense("Flux.1", model, reference_model))


@pytest.mark.usefixtures("all_blocks")
def test_gradient_matches_dense_autograd_with_regional_lora(monkeypatch):
    weights = create_lora(get_dit("Flux.1"), "lora", lambda layer: layer.endswith(("qkv", "linear1")), size=0.3)
    model = add_regional_lora(get_dit("Flux.1"), save_lora(weights), LAYOUT, LAYOUT[1].phrase, strength=1.0)
    contexts, _ = create_gradient_contexts("Flux.1")
    text = [index == 2 for index, context in enumerate(contexts) for _ in range(context.shape[1])]
    image = [2 in region_numbers for region_numbers in label_image_tokens(BOXES)]
    # The LoRA's spatial weights are otherwise feathered.
    monkeypatch.setattr(hooks, "compute_spatial_weights", lambda *_: torch.tensor(image).float().view(1, *GRID))
    masks_by_length = {len(mask): torch.tensor(mask)[:, None] for mask in (text, image, text + image)}

    def add_lora_output(name, _, inputs, output):
        delta = weights[f"{name}.lora_up.weight"] @ weights[f"{name}.lora_down.weight"]
        return output + 0.5 * masks_by_length[output.shape[1]] * (inputs[0] @ delta.T)

    reference_model = build_dit("Flux.1", for_autograd=True)
    for name, layer in reference_model.model.named_modules():
        if f"{name}.alpha" in weights:
            layer.register_forward_hook(partial(add_lora_output, name))
    assert_differs_from_unpatched("Flux.1", assert_gradient_matches_dense("Flux.1", model, reference_model))


@pytest.mark.parametrize(
    "family", [family for family in ARCHITECTURES if family not in ("Flux.1", "Flux.2", "Wan 2.2 5B")]
)
def test_regional_lora_acts_equally_in_recomputed_blocks(family):
    lora_name = save_lora(create_lora(get_dit(family), "lora", size=0.3))
    model = add_regional_lora(get_dit(family), lora_name, LAYOUT, LAYOUT[1].phrase)
    saved, recomputed = compute_gradients(model, create_positive(family), create_latent(family))
    assert compute_relative_error(recomputed, saved) < 1e-5
    assert_differs_from_unpatched(family, saved)


def create_controlnet(family):
    architecture = ARCHITECTURES[family]
    config = architecture.full_width_config | architecture.tiny_overrides
    options = {"operations": comfy.ops.manual_cast, "dtype": torch.float32, "device": CPU}
    if family == "Flux.1":
        network = comfy.ldm.flux.controlnet.ControlNetFlux(latent_input=True, **config, **options)
    else:
        network = comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel(**config, **options)
    fill_weights(network)
    latent_format = get_dit(family).model.latent_format
    return comfy.controlnet.ControlNet(network, compression_ratio=1, latent_format=latent_format, load_device=CPU)


def add_controlnet(family):
    positive = create_positive(family)
    vae = SeededVAE(16, has_frames=family == "Qwen-Image")
    inputs = {"control_net": create_controlnet(family), "image": create_image(), "vae": vae, "strength": 0.7}
    return call_node("ControlNetApplyAdvanced", positive=positive, negative=positive, **inputs)[0]


@pytest.mark.usefixtures("all_blocks")
@pytest.mark.parametrize("family", ["Flux.1", "Qwen-Image"])
def test_gradient_matches_dense_autograd_through_controlnet(family):
    with torch.inference_mode():
        positive = add_controlnet(family)
    with torch.inference_mode(False):
        reference_positive = add_controlnet(family)
    gradient = assert_gradient_matches_dense(family, positive=positive, reference_positive=reference_positive)
    assert_differs_from_unpatched(family, gradient)


@pytest.mark.usefixtures("all_blocks")
@pytest.mark.parametrize("node_id", ["QwenImageDiffsynthControlnet", "ZImageFunControlnet", "AnimaLLLiteApply"])
def test_gradient_matches_dense_autograd_through_model_patch(node_id):
    require_core_node(node_id)
    setup = get_setup(node_id)
    (family,) = setup.families
    with torch.inference_mode():
        model = call_node(node_id, model=get_dit(family), **setup.create_inputs(family))
    with torch.inference_mode(False):
        inputs = setup.create_inputs(family)
        reference_model = call_node(node_id, model=get_dit(family, for_autograd=True), **inputs)
    assert_differs_from_unpatched(family, assert_gradient_matches_dense(family, model, reference_model))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("family", ["Flux.1", "Anima"])
def test_half_precision_gradient_is_near_fp32_gradient(family, dtype, tolerance):
    """The tolerances are the UNet's. In fp16, Anima keeps its residual stream in fp32."""
    inputs = create_positive(family), create_latent(family)
    expected, _ = compute_gradients(get_dit(family), *inputs)
    for gradient in compute_gradients(build_dit(family, dtype=dtype), *inputs):
        assert compute_relative_error(gradient, expected) < tolerance


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_gradient_matches_dense_autograd_with_quantized_weights(name):
    """Z-Image's tiny layers are wide enough for every format's groups, and have no bias."""
    model, reference_model = build_dit("Z-Image"), build_dit("Z-Image", for_autograd=True)
    for layer_name, layer in reference_model.model.named_modules():
        if layer_name.endswith(("layers.0.attention.qkv", "layers.0.feed_forward.w2", "layers.1.attention.qkv")):
            with torch.inference_mode():
                quantized_layer, weight = QUANTIZATIONS[name](layer.weight.clone())
            parent_name, attribute = layer_name.rsplit(".", 1)
            setattr(model.model.get_submodule(parent_name), attribute, quantized_layer)
            layer.weight.copy_(weight)
    assert_gradient_matches_dense("Z-Image", model, reference_model)


@pytest.mark.parametrize(
    ("family", "buffer_kind"),
    [("Flux.1", "dynamic VRAM"), ("Anima", "dynamic VRAM"), ("Z-Image", "earlier pass"), ("SD3", "this pass")],
)
def test_gradient_matches_dense_autograd_with_weights_in_reused_buffer(family, buffer_kind, monkeypatch):
    """A layer's weights are views of a buffer that is overwritten after the layer runs, as offloaded weights are."""
    model, cast_bias_weight = build_dit(family, operations=comfy.ops.manual_cast), comfy.ops.cast_bias_weight
    layers = set(model.model.modules())

    def cast_into_buffer(layer, *args, **kwargs):
        if layer not in layers:
            return cast_bias_weight(layer, *args, **kwargs)
        views = []
        for tensor in (layer.weight, layer.bias):
            if tensor is None:
                views.append(None)
            elif buffer_kind == "dynamic VRAM":
                views.append(torch.from_numpy(tensor.numpy().copy()))
            else:
                with torch.inference_mode(buffer_kind == "earlier pass"):
                    views.append(torch.empty(tensor.shape).copy_(tensor))
        return *views, None

    def overwrite_buffer(layer, *views):
        for view in views[:2] if layer in layers else ():
            if view is not None:
                ctypes.memset(view.data_ptr(), 1, view.nbytes)

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_into_buffer)
    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", overwrite_buffer)
    assert_gradient_matches_dense(family, model)


def test_gradient_pass_does_not_copy_resident_or_dequantized_weights():
    model = build_dit(
        "Flux.1", dtype=torch.float8_e4m3fn, manual_cast_dtype=torch.float32, operations=comfy.ops.manual_cast
    )
    for candidate in (get_dit("Flux.1"), model):
        with torch.profiler.profile(record_shapes=True) as profile:
            compute_gradients(candidate, create_positive("Flux.1"), create_latent("Flux.1"))
        qkv_shape = list(candidate.model.diffusion_model.double_blocks[0].img_attn.qkv.weight.shape)
        names = {event.name for event in profile.events() if event.input_shapes[:1] == [qkv_shape]}
        assert "aten::t" in names
        assert "aten::clone" not in names


@pytest.mark.usefixtures("all_blocks")
def test_gradient_matches_dense_autograd_with_inference_only_attention(monkeypatch):
    """SageAttention has no backward pass. A ControlNet's blocks get it by name, and the model's through an override."""

    def attend_without_gradient(*args, **kwargs):
        with torch.no_grad():
            return attention.attention_pytorch(*args, **kwargs)

    with torch.inference_mode():
        positive = add_controlnet("Flux.1")
    expected, _ = compute_gradients(get_dit("Flux.1"), positive, create_latent("Flux.1"))
    model = get_dit("Flux.1").clone()
    set_attention_override(model, lambda _, *args, **kwargs: attend_without_gradient(*args, **kwargs))
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", attend_without_gradient)
    for gradient in compute_gradients(model, positive, create_latent("Flux.1")):
        assert compute_relative_error(gradient, expected) < 1e-5


def test_model_loading_inside_gradient_pass_runs_as_outside_it(monkeypatch):
    """A ControlNet reloads the models after it encodes its image. Loading may add a LoRA to a layer's functions."""
    model = build_dit(
        "Flux.1", dtype=torch.float8_e4m3fn, manual_cast_dtype=torch.float32, operations=comfy.ops.manual_cast
    )
    layer, states = model.model.diffusion_model.img_in, []

    def record_state(*_, **__):
        states.append((torch.is_inference_mode_enabled(), comfy.model_management.in_training))
        layer.weight_function = [torch.neg] * (len(states) - 1)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", record_state)
    with torch.inference_mode():
        positive = add_controlnet("Flux.1")
    compute_gradients(model, positive, create_latent("Flux.1"))
    assert states == [(True, False)] * 2
    assert layer.weight_function == [torch.neg]


def test_gradient_pass_starts_no_weight_prefetch_or_memory_compiler(monkeypatch):
    if not hasattr(comfy.model_prefetch, "malloc_graph_scope"):
        pytest.skip("Krea 2 uses neither on this ComfyUI.")
    calls = []
    for name in ("make_prefetch_queue", "malloc_graph_begin"):
        monkeypatch.setattr(comfy.model_prefetch, name, lambda *_, name=name: calls.append(name))
    compute_gradients(get_dit("Krea 2"), create_positive("Krea 2"), create_latent("Krea 2"))
    assert calls == []
