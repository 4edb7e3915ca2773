"""Layout Apply on Wan's videos: text-to-video, image-to-video, and runs that are split between models or windows."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from helpers.dit import (
    LAYOUT,
    SIGMA,
    TEXT,
    VIDEO_FAMILIES,
    assert_same_velocity,
    create_dit_latent,
    create_noisy_latent,
    create_reference_latent,
    encode_layout_prompt,
    encode_prompt,
    get_tiny_dit,
    predict_with_layout,
    set_attention_override,
)
from helpers.messages import get_notice_codes, raises_layout_error
from helpers.sampling import predict_denoised, run_sampler
from layout_control.layout.regions import Box, Region, build_layout
from reference.dit_attention import predict_with_dense_mask
from torch.utils._python_dispatch import TorchDispatchMode

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node, load_nodes
from tools.random_weights.dit import TINY_WAN, WAN_14B
from tools.random_weights.unet import build_model_patcher, create_noise

BOOSTED_SIGMA = torch.tensor([0.95, 0.95])


def create_video_latent(family="Wan", frame_count=3, batch=1):
    batch, channel_count, _, height, width = create_dit_latent(family, batch).shape
    return create_noise("video", (batch, channel_count, frame_count, height, width))


@cache
def get_image_to_video_model(model_type):
    """Wan 2.1's `model_type` is "i2v". Wan 2.2's is "t2v", and it has no attention to the start image."""
    config = WAN_14B | TINY_WAN | {"model_type": model_type, "in_dim": 36}
    return build_model_patcher("WAN21_I2V" if model_type == "i2v" else "WAN21_T2V", config)


def assert_matches_dense_mask(family, x, policy=None, apply_inputs=None, **inputs):
    actual, _ = predict_with_layout(family, x, sigma=BOOSTED_SIGMA, **inputs, **(apply_inputs or {}))
    assert_same_velocity(actual, predict_with_dense_mask(family, x, policy, sigma=BOOSTED_SIGMA, **inputs), x)


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_text_to_video_matches_dense_mask(family):
    assert_matches_dense_mask(family, create_video_latent(family, batch=2))


def test_isolated_video_with_reference_matches_dense_mask():
    references = [create_reference_latent("Wan")]
    assert_matches_dense_mask("Wan", create_video_latent(), "isolated", {"keep_apart": 0.9}, references=references)


@pytest.mark.parametrize(("model_type", "clip_token_count"), [("i2v", 257), ("i2v", 0), ("t2v", 257)])
def test_image_to_video_matches_dense_mask(model_type, clip_token_count):
    """Without CLIP's tokens, Wan 2.1 attends to the text twice, and both calls need the mask."""
    x = create_video_latent()
    extras = {"concat_latent_image": create_noise("start", x.shape), "concat_mask": torch.ones_like(x[:, :1])}
    extras["concat_mask"][:, :, 0] = 0
    if clip_token_count:
        states = create_noise("clip", (1, clip_token_count, 1280))
        extras["clip_vision_output"] = SimpleNamespace(penultimate_hidden_states=states)
    assert_matches_dense_mask("Wan", x, model=get_image_to_video_model(model_type), cond_extras=extras)


@pytest.mark.parametrize("model_type", ["t2v", "i2v"])
def test_attention_types_are_distinguished_at_equal_token_counts(model_type):
    """Two prompts have 1,024 tokens, as do four frames of 256 x 256 pixels."""
    x, model = create_noisy_latent("Wan", 32, 32).repeat(1, 1, 4, 1, 1), get_image_to_video_model(model_type)
    layout = build_layout([Region("a red fox", Box(0, 0, 1, 1))])
    actual, _ = predict_with_layout("Wan", x, layout, model)
    prompt = encode_prompt("Wan", "a red fox")
    assert_same_velocity(actual, predict_denoised(model, prompt, prompt, x, SIGMA[:1])[0], x)


def sample_video(model, family="Wan", latent=None, **inputs):
    positive, negative = encode_layout_prompt(family, LAYOUT, TEXT), encode_prompt(family, "")
    inputs = {"steps": 4, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple"} | inputs
    latent = latent or {"samples": 0 * create_video_latent(family)}
    return call_node(
        "KSamplerAdvanced", model=model, positive=positive, negative=negative, latent_image=latent, **inputs
    )


def test_run_split_between_two_models_equals_single_run(caplog):
    """As in Wan 2.2's templates, the second sampler adds no noise and has its own Layout Apply."""
    high_noise, low_noise = (call_node("LayoutControlApply", model=get_tiny_dit("Wan")) for _ in range(2))
    expected = sample_video(high_noise, add_noise="enable", return_with_leftover_noise="disable")["samples"]
    latent = sample_video(high_noise, add_noise="enable", end_at_step=1, return_with_leftover_noise="enable")
    inputs = {"latent": latent, "add_noise": "disable", "start_at_step": 1, "return_with_leftover_noise": "disable"}
    assert compute_relative_error(sample_video(low_noise, **inputs)["samples"], expected) < 1e-4
    assert get_notice_codes(caplog) == []
    assert compute_relative_error(sample_video(get_tiny_dit("Wan"), **inputs)["samples"], expected) > 1e-2
    assert get_notice_codes(caplog) == ["model_not_patched"]


def test_start_frame_under_noise_mask_keeps_layout(caplog):
    """Wan 2.2 5B gets its start image in the latent. A full-image region equals its prompt alone."""
    family, samples = "Wan 2.2 5B", create_video_latent("Wan 2.2 5B")
    noise_mask = torch.ones_like(samples[:, :1])
    noise_mask[:, :, 0], samples[:, :, 1:] = 0, 0
    inputs = {"steps": 2, "cfg": 1.0, "latent_image": {"samples": samples, "noise_mask": noise_mask}}
    positive = encode_layout_prompt(family, build_layout([Region("a red fox", Box(0, 0, 1, 1))]), TEXT)
    prompt, model = encode_prompt(family, "a red fox"), get_tiny_dit(family)
    actual = run_sampler(call_node("LayoutControlApply", model=model), positive, prompt, **inputs)
    assert compute_relative_error(actual, run_sampler(model, prompt, prompt, **inputs)) < 1e-4
    assert get_notice_codes(caplog) == []


def test_context_windows_apply_layout_in_every_window(caplog):
    load_nodes("context_windows")
    inputs = {"context_length": 2, "context_overlap": 0, "context_schedule": "standard_static", "fuse_method": "flat"}
    model = call_node("ContextWindowsManual", model=get_tiny_dit("Wan"), dim=2, causal_window_fix=False, **inputs)
    x = create_video_latent(frame_count=4)
    actual, _ = predict_with_layout("Wan", x, model=model)
    assert_same_velocity(actual, torch.cat([predict_with_dense_mask("Wan", window) for window in x.split(2, 2)], 2), x)
    assert get_notice_codes(caplog) == []


class LargestTensorRecorder(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            self.element_count = max(self.element_count, output.numel())
        return output


@pytest.mark.parametrize("apply_inputs", [{}, {"keep_apart": 0.9}], ids=str)
def test_largest_tensor_is_linear_in_frame_count(apply_inputs):
    """The attention back end is replaced, because the CPU's allocates a matrix of logits."""
    model = get_tiny_dit("Wan").clone()
    set_attention_override(model, lambda _, q, *__, **___: q.transpose(1, 2).flatten(2) if q.ndim == 4 else q)

    def measure_element_count(frame_count):
        x = create_video_latent(frame_count=frame_count)
        with LargestTensorRecorder() as recorder:
            predict_with_layout("Wan", x, model=model, sigma=BOOSTED_SIGMA, **apply_inputs)
        return recorder.element_count

    assert measure_element_count(256) <= 2 * measure_element_count(128)


def test_boxdiff_computes_no_gradient_on_video(caplog):
    positive, latent = encode_layout_prompt("Wan", LAYOUT, TEXT), {"samples": 0 * create_video_latent()}
    inputs = {"negative": encode_prompt("Wan", ""), "steps": 2, "cfg": 1.0, "latent_image": latent}
    with raises_layout_error("video_gradient_unsupported", frame_count=3):
        run_sampler(get_tiny_dit("Wan"), positive, method="strict", **inputs)
    expected = run_sampler(call_node("LayoutControlApply", model=get_tiny_dit("Wan")), positive, **inputs)
    assert torch.equal(run_sampler(get_tiny_dit("Wan"), positive, method="fast", **inputs), expected)
    assert get_notice_codes(caplog) == []
