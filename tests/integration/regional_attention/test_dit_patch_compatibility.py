"""Layout Apply and Region LoRA on DiTs, under other nodes that change the tokens, the batch or attention."""

import comfy.model_prefetch
import pytest
import torch
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP
from helpers.dit import (
    LAYOUT,
    SIGMA,
    TEXT,
    assert_same_velocity,
    create_dit_latent,
    create_noisy_latent,
    encode_layout_prompt,
    encode_prompt,
    get_tiny_dit,
    predict_with_layout,
    set_attention_override,
)
from helpers.lora import add_regional_lora, save_lora
from helpers.messages import assert_single_notice, get_notices, raises_layout_error
from helpers.sampling import predict_denoised, require_core_node, run_sampler
from layout_control.layout.regions import Box, Region, build_layout
from layout_control.patches.comfyui.attention_backend import get_kernel_selectors
from reference.dit_attention import predict_with_dense_mask

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.random_weights.dit import ARCHITECTURES
from tools.random_weights.lora import create_lora
from tools.random_weights.unet import create_noise


def create_regional_lora_model(family):
    model = get_tiny_dit(family)
    weights = create_lora(model, "a", lambda layer: "blocks.0" in layer, size=0.3)
    return add_regional_lora(model, save_lora(weights), LAYOUT, LAYOUT[1].phrase)


def sample_family(family, model, positive, negative_text="", **inputs):
    inputs = {"steps": 2, "cfg": 1.0, "latent_image": {"samples": 0 * create_dit_latent(family, 1)}} | inputs
    return run_sampler(model, positive, encode_prompt(family, negative_text), **inputs)


@pytest.mark.parametrize("family", ["Flux.2", "Qwen-Image", "Krea 2"])
def test_kv_cache_pass_equals_pass_that_filled_cache(family):
    """For one latent and sigma the cached keys are exact, so both passes must match the dense mask."""
    outputs = []

    def repeat_pass(executor, *args, **kwargs):
        outputs.extend(executor(*args, **kwargs) for _ in range(2))
        return outputs[-1]

    x = create_dit_latent(family, 1)
    reference = create_noisy_latent(family, 6, 10)
    model = call_node("LayoutControlApply", model=call_node("FluxKVCache", model=get_tiny_dit(family)))
    model.add_wrapper(WrappersMP.APPLY_MODEL, repeat_pass)
    positive = call_node(
        "ReferenceLatent", conditioning=encode_layout_prompt(family, LAYOUT, TEXT), latent={"samples": reference}
    )
    predict_denoised(model, positive, positive, x, SIGMA[:1])
    cond_extras = {"reference_latents_method": "index_timestep_zero"}
    expected = predict_with_dense_mask(family, x, references=[reference], cond_extras=cond_extras)
    assert len(outputs) == 4
    for output in outputs:
        assert_same_velocity(output, expected, x)


@pytest.mark.parametrize("family", ["Flux.1", "Flux.2", "Krea 2", "Chroma"])
def test_nag_applies_negative_prompt_at_cfg_1(family):
    model = call_node("LayoutControlApply", model=call_node("NAGuidance", model=get_tiny_dit(family)))
    positive = encode_layout_prompt(family, LAYOUT, "a town square")
    first, second = (sample_family(family, model, positive, text) for text in ("a grey bird", "a red flag"))
    assert compute_relative_error(first, second) > 1e-3


@pytest.mark.parametrize("family", ["Flux.1", "Flux.2", "Krea 2", "Chroma"])
def test_batched_prompts_equal_separate_passes(family):
    batch_sizes = set()

    def record_batch_size(output, _options):
        batch_sizes.add(len(output))
        return output

    x = create_dit_latent(family)
    positive, negative = encode_layout_prompt(family, LAYOUT, "a town square"), encode_prompt(family, "a grey bird")
    unbatched_model = create_regional_lora_model(family)
    batched_model = unbatched_model.clone()
    batched_model.set_model_attn1_output_patch(record_batch_size)
    batched, unbatched = (
        predict_denoised(call_node("LayoutControlApply", model=model), positive, negative, x, SIGMA)
        for model in (batched_model, unbatched_model)
    )
    assert batch_sizes == {4}
    for actual, expected in zip(batched, unbatched, strict=True):
        assert_same_velocity(actual, expected, x)


@pytest.mark.parametrize("gap", [0, 1 / 18])
def test_flux_2_regions_covering_image_attend_to_global_prompt_and_each_other(gap):
    x = create_noisy_latent("Flux.2", 4, 18)
    model = call_node("LayoutControlApply", model=get_tiny_dit("Flux.2"))

    def predict_right_half(global_prompt, left_prompt):
        layout = build_layout(
            [
                Region("left", Box(0, 0, 0.5 - gap, 1), prompt=left_prompt),
                Region("right", Box(0.5, 0, 1, 1), prompt="a potter glazing a jug"),
            ]
        )
        positive = encode_layout_prompt("Flux.2", layout, global_prompt)
        return (x - predict_denoised(model, positive, encode_prompt("Flux.2", ""), x, SIGMA[:1])[0])[..., 9:]

    baseline = predict_right_half("two potters in one studio", "a potter at a wheel")
    other_global_prompt = predict_right_half("a woodcut of a stormy night", "a potter at a wheel")
    other_left_prompt = predict_right_half("two potters in one studio", "a sleeping dog")
    assert compute_relative_error(other_global_prompt, baseline) > 0.01
    assert compute_relative_error(other_left_prompt, baseline) > 1e-4


def insert_text_tokens(model, index):
    """Imitate USO Style Reference: insert five tokens into the text at `index`, or append them if it is None."""

    def insert_tokens(inputs):
        text, text_ids = inputs["txt"], inputs["txt_ids"]
        tokens = create_noise("style", (len(text), 5, text.shape[2]))
        chunks = (text, tokens) if index is None else (text[:, :index], tokens, text[:, index:])
        return inputs | {"txt": torch.cat(chunks, 1), "txt_ids": torch.cat([text_ids[:, :5], text_ids], 1)}

    model = model.clone()
    model.set_model_post_input_patch(insert_tokens)
    return model


def test_masks_and_regional_lora_account_for_added_text_tokens():
    """Flux.1's text has no positional encoding, so prepending and appending tokens are equivalent."""
    x = create_dit_latent("Flux.1", 1)
    model = create_regional_lora_model("Flux.1")
    unchanged, _ = predict_with_layout("Flux.1", x, model=model)
    prepended, _ = predict_with_layout("Flux.1", x, model=insert_text_tokens(model, 0))
    appended, _ = predict_with_layout("Flux.1", x, model=insert_text_tokens(model, None))
    assert_same_velocity(prepended, appended, x)
    assert compute_relative_error(x - prepended, x - unchanged) > 1e-3
    with raises_layout_error("text_stream_changed", original_length=1024, patched_length=1029):
        predict_with_layout("Flux.1", x, model=insert_text_tokens(model, 9))


def test_masks_that_reach_no_image_queries_raise():
    """Three regions at 512 px give as many text queries as image tokens, and only the text's reach the override."""

    def attend_with_text_queries_only(inputs, _):
        q, k = torch.zeros(1, 2, 1024, 32), torch.zeros(1, 2, 2048, 32)
        attention.optimized_attention(q, k, k, 2, skip_reshape=True, transformer_options=inputs["transformer_options"])
        return inputs

    model = get_tiny_dit("Flux.1").clone()
    for block_type in ("double_block", "single_block"):
        for index in range(3):
            model.set_model_patch_replace(attend_with_text_queries_only, "dit", block_type, index)
    with raises_layout_error("masks_not_applied", block_count=6):
        predict_with_layout("Flux.1", create_noisy_latent("Flux.1", 64, 64), model=model)


def test_masks_that_miss_some_blocks_give_notice(caplog):
    model = get_tiny_dit("Flux.1").clone()
    model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "single_block", 1)
    predict_with_layout("Flux.1", create_dit_latent("Flux.1", 1), model=model)
    assert_single_notice(caplog, "masks_partly_applied", masked_count=5, block_count=6)


@pytest.mark.parametrize("node_name", ["Layout Apply", "Region LoRA"])
def test_ultratex_view_grid_raises(node_name):
    ((context, extras),) = encode_layout_prompt("Flux.2", LAYOUT, TEXT)
    if node_name == "Region LoRA":
        model = create_regional_lora_model("Flux.2")
    else:
        model = call_node("LayoutControlApply", model=get_tiny_dit("Flux.2"))
    with raises_layout_error("view_grid_unsupported", node_name=node_name):
        sample_family("Flux.2", model, [[context, extras | {"view_grid": ((0, 0),)}]])


def install_kernel(model, method, monkeypatch):
    """Select a kernel for every layer, as a checkpoint does. Return a list of each call's query and key shapes."""
    selectors = get_kernel_selectors(model.model.diffusion_model)
    if not selectors:
        pytest.skip("This ComfyUI has no checkpoint-selected attention kernels.")
    shapes = []

    @attention.wrap_attn
    def record_shapes(q, k, *args, **kwargs):
        shapes.append((q.shape, k.shape))
        return attention.attention_pytorch(q, k, *args, **kwargs).detach()

    for selector in selectors:
        monkeypatch.setattr(selector, "function", record_shapes)
        monkeypatch.setattr(selector, "method", method)
    return shapes


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_checkpoint_kernel_computes_every_attention_call(family, monkeypatch):
    override_call_count = 0

    def count_call(backend, *args, **kwargs):
        nonlocal override_call_count
        override_call_count += 1
        return backend(*args, **kwargs)

    x = create_dit_latent(family, 1)
    overridden_model = get_tiny_dit(family).clone()
    set_attention_override(overridden_model, count_call)
    kernel_shapes = install_kernel(get_tiny_dit(family), "comfy_kitchen_int8", monkeypatch)
    expected, _ = predict_with_layout(family, x, model=overridden_model)
    assert kernel_shapes == [], "An override has precedence over the checkpoint's kernel, as in ComfyUI."
    assert torch.equal(predict_with_layout(family, x)[0], expected)
    assert len(kernel_shapes) == override_call_count


def test_sparse_checkpoint_kernel_gets_one_key_per_query(monkeypatch):
    x = create_dit_latent("Flux.1", 1)
    expected, _ = predict_with_layout("Flux.1", x, placement=0)
    kernel_shapes = install_kernel(get_tiny_dit("Flux.1"), "comfy_kitchen_spark", monkeypatch)
    assert torch.equal(predict_with_layout("Flux.1", x, placement=0)[0], expected)
    assert len(kernel_shapes) > 6
    assert all(query_shape == key_shape for query_shape, key_shape in kernel_shapes)


def test_unet_checkpoint_kernel_is_used_for_masks_but_not_gradients(toy_model, monkeypatch):
    expected = toy_model.sample_latent("strict", steps=2)
    kernel_shapes = install_kernel(toy_model.model, "comfy_kitchen_int8", monkeypatch)
    assert compute_relative_error(toy_model.sample_latent("strict", steps=2), expected) < 1e-5
    assert len(kernel_shapes) >= 2 * 5 * 2


def test_krea_2_disables_memory_compiler_and_cuda_graphs_under_masks_and_hooks(monkeypatch):
    if not hasattr(comfy.model_prefetch, "malloc_graph_scope"):
        pytest.skip("This ComfyUI has no memory compiler.")
    used_features = set()

    def run_block(*_, core=lambda: None, enable_graph=False, **__):
        if enable_graph:
            used_features.add("graph")
        core()

    model = get_tiny_dit("Krea 2")
    monkeypatch.setattr(model.model.diffusion_model, "diffusion_graphs", True)
    monkeypatch.setattr(comfy.model_prefetch, "malloc_graph_begin", lambda _: used_features.add("compiler"))
    monkeypatch.setattr(comfy.model_prefetch, "prefetch_queue_pop", run_block)
    sample_family("Krea 2", call_node("LayoutControlApply", model=model), encode_layout_prompt("Krea 2", LAYOUT, TEXT))
    sample_family("Krea 2", create_regional_lora_model("Krea 2"), encode_prompt("Krea 2", TEXT))
    assert used_features == set()
    sample_family("Krea 2", model, encode_prompt("Krea 2", TEXT))
    assert used_features == {"compiler", "graph"}


def test_notice_under_seamless_tiling_recommends_layout_to_conditioning(caplog):
    require_core_node("SeamlessTiling")
    model = call_node("SeamlessTiling", model=get_tiny_dit("Flux.1"))
    latent = {"samples": torch.zeros(1, 16, 8, 8)}
    sample_family("Flux.1", model, encode_layout_prompt("Flux.1", LAYOUT, TEXT), latent_image=latent)
    assert_single_notice(caplog, "model_not_patched")
    assert get_notices(caplog)[0].fields["remedy"].code == "use_masked_conditioning_with_tiling"
