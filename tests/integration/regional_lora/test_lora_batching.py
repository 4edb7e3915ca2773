"""Region LoRA's operator count, and the results of LoRAs that share one call."""

import pytest
import torch
from helpers.dit import TEXT, create_noisy_latent, encode_prompt, get_tiny_dit
from helpers.lora import add_global_lora, add_regional_lora, assert_same_lora_effect, save_lora
from helpers.sampling import run_sampler
from layout_control.patches.comfyui.masked_kv import QuerySelection
from layout_control.patches.regional_lora import layer_adapters

from tools.benchmarks.seeded_inputs import create_box_layout
from tools.benchmarks.speed.operator_counts import count_per_step
from tools.random_weights.lora import create_lora
from tools.random_weights.unet import create_noise


def add_lora_per_region(model, lora_names):
    layout = create_box_layout(len(lora_names))
    for region, lora_name in zip(layout, lora_names, strict=True):
        model = add_regional_lora(model, lora_name, layout, region.phrase)
    return model


@pytest.mark.parametrize("family", ["UNet", "Flux.1"])
def test_operator_count_is_independent_of_lora_count(toy_model, family):
    if family == "UNet":
        model, prompt, latent = toy_model.model, toy_model.encode_text(), torch.zeros(1, 4, 16, 16)
    else:
        model, prompt, latent = get_tiny_dit(family), encode_prompt(family, TEXT), create_noisy_latent(family, 16, 16)

    def count_operators(model):
        return count_per_step(lambda: run_sampler(model, prompt, prompt, steps=2, latent_image={"samples": latent}))

    lora = create_lora(model, "a")
    lora_name, layer_count = save_lora(lora), len(lora) // 3
    reference, two, eight = (count_operators(add_lora_per_region(model, [lora_name] * count)) for count in (0, 2, 8))
    assert two == eight
    # Three for each layer, and a UNet also runs its cross-attention and its time embedding again.
    assert 0 < (eight.operators - reference.operators).total() <= (4.5 if family == "UNet" else 3) * layer_count
    assert (eight.synchronizations - reference.synchronizations).total() <= 1


@pytest.fixture(scope="module")
def mixed_lora_names(toy_model):
    """They differ in rank, type and layers."""
    options = [
        {"rank": 2},
        {"rank": 5, "layer_filter": lambda layer: "to_k" not in layer},
        {"rank": layer_adapters.MAX_BATCHED_RANK + 1, "layer_filter": lambda layer: "middle" in layer},
        {"kind": "LoHa", "layer_filter": lambda layer: "input_blocks" in layer},
    ]
    return [save_lora(create_lora(toy_model.model, str(index), **entry)) for index, entry in enumerate(options)]


def test_mixed_loras_on_one_region_equal_global_loras(toy_model, mixed_lora_names):
    regional_model = global_model = toy_model.model
    for lora_name in mixed_lora_names:
        regional_model = add_regional_lora(regional_model, lora_name)
        global_model = add_global_lora(global_model, lora_name)
    models = regional_model, global_model, toy_model.model
    assert_same_lora_effect(*(toy_model.sample_latent(model=model, steps=1) for model in models))


def test_concatenated_loras_equal_one_call_per_lora(toy_model, mixed_lora_names, monkeypatch):
    model = add_lora_per_region(toy_model.model, mixed_lora_names)
    concatenated = toy_model.sample_latent(model=model, steps=1)
    monkeypatch.setattr(layer_adapters, "MAX_BATCHED_RANK", 0)
    separate = toy_model.sample_latent(model=model, steps=1)
    assert_same_lora_effect(concatenated, separate, toy_model.sample_latent(steps=1))


def test_query_selection_blends_each_loras_result_at_its_tokens():
    """The weights differ between the samples, the LoRAs overlap, and the last one has no token."""
    weights = (create_noise("weights", (2, 30, 4)) - torch.tensor([0, 0.5, 1, 9])).clamp(0, 0.3)
    base, results = create_noise("base", (2, 30, 5)), create_noise("results", (4, 2, 30, 5))
    selection = QuerySelection(weights, base.device, base.dtype)
    selected = selection.gather_queries(results.flatten(0, 1)).unflatten(0, (4, 2)).transpose(0, 1)
    assert selected.shape[2] < 30
    expected = base + torch.einsum("btl,lbtc->btc", weights, results - base)
    torch.testing.assert_close(selection.blend_results(base, selected), expected)
