"""Region LoRA on layers that the model does not call."""

import comfy.utils
import pytest
import torch
import torch.nn.functional as F
from helpers.dit import TEXT, create_noisy_latent, encode_prompt, get_tiny_dit
from helpers.lora import add_regional_lora, assert_same_lora_effect, save_lora
from helpers.messages import raises_layout_error
from helpers.quantized_weights import QUANTIZATIONS
from helpers.sampling import require_core_node, run_sampler
from layout_control.patches.comfyui.monkeypatches import wrap_module_calls

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.dit import build_tiny_dit
from tools.random_weights.lora import create_lora

FUSED_LAYERS = {
    "Qwen-Image 2.1": "transformer_blocks.2.img_mlp.out",
    "MiniMax H3 Image": "blocks.2.mlp.fc2",
    "Wan": "blocks.2.ffn.2",
}
"""The last block's layer that `linear_input_act` runs. Its text tokens do not affect the image."""


def sample_dit(model, family="Flux.1", steps=2):
    prompt, latent = encode_prompt(family, TEXT), {"samples": create_noisy_latent(family, 4, 4)}
    return run_sampler(model, prompt, prompt, steps=steps, cfg=1.0, latent_image=latent)


def add_layer_lora(model, layer_name):
    return add_regional_lora(model, save_lora(create_lora(model, "a", layer_name.__eq__, size=0.3)))


def bypass_layer_calls(model, layer_name):
    """Use the layer's weight without its hooks, as a fused function does."""
    layer = model.model.diffusion_model.get_submodule(layer_name)

    def call_layer(call_module, module, x):
        return F.linear(x, module.weight, module.bias) if module is layer else call_module(module, x)

    return wrap_module_calls([type(layer)], call_layer)


@pytest.mark.parametrize("quantization", ["int8_tensorwise", "float8_e4m3fn"])
@pytest.mark.parametrize("family", FUSED_LAYERS)
def test_full_image_lora_on_quantized_weights_equals_core_loader(family, quantization):
    """Core's bypass loader is the reference, because Load LoRA quantizes the sum of the weight and the LoRA."""
    model, layer_name = build_tiny_dit(family), FUSED_LAYERS[family]
    lora_name = save_lora(create_lora(model, "a", layer_name.__eq__, size=1))
    with torch.inference_mode():
        layer, _ = QUANTIZATIONS[quantization](model.model.diffusion_model.get_submodule(layer_name).weight)
    comfy.utils.set_attr(model.model.diffusion_model, layer_name, layer)
    require_core_node("LoraLoaderBypassModelOnly")
    core_model = call_node("LoraLoaderBypassModelOnly", model=model, lora_name=lora_name, strength_model=0.8)
    models = add_regional_lora(model, lora_name), core_model, model
    assert_same_lora_effect(*(sample_dit(variant, family, steps=1) for variant in models))


@pytest.mark.parametrize("layer_name", ["img_in", "double_blocks.1.img_mlp.2"])
def test_dit_layer_that_is_not_called_raises(layer_name):
    model = add_layer_lora(get_tiny_dit("Flux.1"), layer_name)
    with (
        bypass_layer_calls(model, layer_name),
        raises_layout_error("lora_layers_not_called", layer_name=layer_name, layer_count=1),
    ):
        sample_dit(model)
    assert not any(module._forward_hooks or "comfy_force_forward" in vars(module) for module in model.model.modules())


@pytest.mark.parametrize("method", ["apply", "paper"])
def test_unet_layer_that_is_not_called_raises(toy_model, method):
    layer_name = "middle_block.1.transformer_blocks.0.attn2.to_k"
    model = add_layer_lora(toy_model.apply_method(method), layer_name)
    with bypass_layer_calls(model, layer_name), raises_layout_error("lora_layers_not_called", layer_name=layer_name):
        toy_model.sample_latent(model=model)


def test_lora_on_skipped_block_has_no_effect():
    model = get_tiny_dit("Flux.1").clone()
    model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "double_block", 1)
    lora_model = add_layer_lora(model, "double_blocks.1.img_mlp.2")
    assert compute_relative_error(sample_dit(lora_model), sample_dit(model)) == 0


def test_layer_that_is_cached_after_the_first_pass_keeps_its_lora(monkeypatch):
    model, outputs = get_tiny_dit("Flux.1"), []
    mlp = model.model.diffusion_model.double_blocks[1].img_mlp

    def run_cached(x):
        outputs[:] = outputs or [type(mlp).forward(mlp, x)]
        return outputs[0]

    monkeypatch.setitem(vars(mlp), "forward", run_cached)
    without_lora = sample_dit(model)
    outputs.clear()
    assert compute_relative_error(sample_dit(add_layer_lora(model, "double_blocks.1.img_mlp.2")), without_lora) > 1e-4
