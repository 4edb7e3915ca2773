"""Region Image under real samplers: what is held, on which models and passes, and when it reports no effect."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import comfy.samplers
import folder_paths
import pytest
import torch
import torch.nn.functional as F
from helpers import dit
from helpers.lora import add_regional_lora
from helpers.messages import get_notice_codes, raises_layout_error
from helpers.sampling import METHODS, create_empty_latent, run_sampler
from helpers.third_party_patches import add_tiled_diffusion, crop_like_detailer, crop_like_upscaler
from layout_control.layout.geometry.size import Size
from layout_control.layout.regions import Box, Region, build_layout
from layout_control.patches.comfyui.crop_detection import detach_coordinate_grid, read_crop_box

from tools.comfyui.in_process import call_node
from tools.paths import get_toy_lora_path
from tools.random_weights.dit import ARCHITECTURES
from tools.toy_models.unet.detector import detect_shapes

CIRCLE = Region("red circle", Box(0.125, 0.125, 0.5, 0.5))
SQUARE = Region("blue square", Box(0.625, 0.625, 0.9375, 0.9375))
LAYOUT = build_layout([CIRCLE, SQUARE])
CIRCLE_SLICE, SQUARE_SLICE = (..., slice(4, 16), slice(4, 16)), (..., slice(20, 30), slice(20, 30))
"""In a latent of 32 x 32."""
PATTERN = torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def create_pattern(side):
    return F.interpolate(PATTERN, side).movedim(1, -1)


def encode_pattern(toy_model, side=96):
    return toy_model.vae.encode(create_pattern(side))


def attach_image(toy_model, conditioning=None, side=96, **inputs):
    """The default is a square pattern with a transparent border, which fills the circle's box."""
    image = F.pad(F.pad(create_pattern(side), (0, 1), value=1), (0, 0, 5, 5, 5, 5))
    defaults = {"vae": toy_model.vae, "phrase": CIRCLE.phrase, "image": image, "width": 256, "height": 256}
    conditioning = conditioning or toy_model.encode_layout(LAYOUT)
    return call_node("LayoutControlRegionImage", conditioning=conditioning, **defaults | inputs)


def sample_with_apply(toy_model, positive, model=None, **inputs):
    return toy_model.sample_latent(model=toy_model.apply_method("apply", model=model), positive=positive, **inputs)


def is_held(actual, expected, tolerance=0.02):
    """The tolerance is that of an 8-bit image."""
    return (actual - expected).abs().max() < tolerance


@pytest.mark.parametrize("method", ["apply", *METHODS, "adapter"])
def test_region_image_is_held_under_every_method(toy_model, toy_adapter, method, caplog):
    model = toy_model.apply_method(method, toy_adapter, LAYOUT)
    latent = toy_model.sample_latent(model=model, positive=attach_image(toy_model), steps=2)
    assert is_held(latent[CIRCLE_SLICE], encode_pattern(toy_model))
    assert get_notice_codes(caplog) == []


def test_region_image_is_held_under_every_sampler(toy_model):
    """The model is the exact denoiser for Gaussian data. Some samplers end at the smallest sigma, with its noise."""
    model, positive = toy_model.model.clone(), attach_image(toy_model)
    model.set_model_unet_function_wrapper(lambda _, call: call["input"] / (1 + call["timestep"][0] ** 2))
    for name in comfy.samplers.KSampler.SAMPLERS:
        latent = toy_model.sample_latent(model=model, positive=positive, sampler_name=name, steps=12, cfg=1.0)
        assert (latent[CIRCLE_SLICE] - encode_pattern(toy_model)).abs().mean() < 0.05, name


def test_region_image_is_held_by_guider_without_post_cfg_functions(toy_model):
    prompts = {"cond1": attach_image(toy_model), "cond2": toy_model.encode_text(), "negative": toy_model.encode_text()}
    guider = call_node("DualCFGGuider", model=toy_model.model, style="nested", **prompts)
    latent, _ = call_node(
        "SamplerCustomAdvanced",
        noise=call_node("RandomNoise"),
        guider=guider,
        sampler=call_node("KSamplerSelect", sampler_name="euler"),
        sigmas=torch.tensor([14.0, 0.0]),
        latent_image=create_empty_latent(),
    )
    assert is_held(latent["samples"][CIRCLE_SLICE], encode_pattern(toy_model))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_region_image_is_held_on_every_family(family, caplog):
    """The VAE is a stand-in with the family's stride, channels and dimensions."""
    dit.require_family(family)
    model = dit.get_tiny_dit(family)
    latent_format = model.get_model_object("latent_format")
    stride, shape = latent_format.spacial_downscale_ratio, dit.create_noisy_latent(family, 8, 12).shape

    def encode(pixels):
        return F.avg_pool2d(pixels[..., 0], stride).expand(shape)

    vae = SimpleNamespace(encode=encode, latent_channels=shape[1], spacial_compression_encode=lambda: stride)
    positive = call_node(
        "LayoutControlRegionImage",
        conditioning=dit.encode_layout_prompt(family, build_layout([Region("fox", Box(0.5, 0, 1, 0.75))]), dit.TEXT),
        vae=vae,
        phrase="fox",
        image=create_pattern(6 * stride),
        width=12 * stride,
        height=8 * stride,
    )
    samples = torch.zeros(shape).repeat_interleave(2 if family in dit.VIDEO_FAMILIES else 1, 2)
    model = call_node("LayoutControlApply", model=model)
    latent = run_sampler(model, positive, positive, steps=2, cfg=1.0, latent_image={"samples": samples})
    assert is_held(latent[..., :6, 6:], F.avg_pool2d(create_pattern(6 * stride)[..., 0], stride))
    assert get_notice_codes(caplog) == ["region_image_opaque"]


def test_region_image_draws_object_once_in_larger_box(toy_model):
    """The mask is Load Image's. The text is confined to the silhouette, so the rest of the box stays empty."""
    layout = build_layout([replace(CIRCLE, shape=Box(0, 0.125, 1, 0.5)), SQUARE])
    inverted_alpha = (torch.hypot(*(torch.meshgrid(*[torch.linspace(-1, 1, 200)] * 2, indexing="ij"))) > 1).float()
    image = torch.tensor([0.9, 0.12, 0.12]) * (1 - inverted_alpha[None, ..., None])
    positive = attach_image(toy_model, toy_model.encode_layout(layout), image=image, mask=inverted_alpha[None])
    result = detect_shapes(toy_model.decode_pixels(sample_with_apply(toy_model, positive, steps=12))[0])
    assert not result.malformed_count
    assert [found.phrase for found in result.detections] == [CIRCLE.phrase, SQUARE.phrase]
    assert result.detections[0].box == pytest.approx((80, 32, 176, 128), abs=4)


def test_chained_images_keep_their_own_end_percent(toy_model):
    positive = attach_image(toy_model, attach_image(toy_model, end_percent=0.5), side=80, phrase=SQUARE.phrase)
    latent = sample_with_apply(toy_model, positive, steps=4, latent_image=create_empty_latent(batch=2))
    assert is_held(latent[SQUARE_SLICE], encode_pattern(toy_model, 80))
    assert not is_held(latent[CIRCLE_SLICE], encode_pattern(toy_model), 0.2)


@pytest.mark.parametrize("depth", [1, None])
def test_nested_region_is_drawn_in_front_or_reported(toy_model, depth, caplog):
    """The model predicts each position's column, which shows that the guard band leaves the nested region alone."""
    nested = replace(SQUARE, shape=Box(0.25, 0.25, 0.375, 0.375), depth=depth)
    positive = attach_image(toy_model, toy_model.encode_layout(build_layout([replace(CIRCLE, depth=2), nested])))
    model, prediction = toy_model.model.clone(), torch.arange(32.0).expand(1, 4, 32, 32)
    model.set_model_sampler_post_cfg_function(lambda _: prediction)
    latent = sample_with_apply(toy_model, positive, model, steps=1)
    assert is_held(latent[..., 8:12, 8:12], prediction[..., 8:12, 8:12]) == bool(depth)
    assert get_notice_codes(caplog) == ([] if depth else ["region_covered_by_image"])
    assert is_held(latent[..., 8, 16:19], prediction[..., 8, 19:20])


def test_region_image_survives_plural_expansion_concat_lora_and_tiles(toy_model):
    layout = build_layout([CIRCLE, replace(CIRCLE, shape=Box(0.625, 0.625, 1, 1))])
    positive = attach_image(toy_model, toy_model.encode_layout(layout, "two red circles"))
    joined = call_node("ConditioningConcat", conditioning_to=toy_model.encode_text("sharp"), conditioning_from=positive)
    lora_path = get_toy_lora_path("unet", "stripes")
    folder_paths.add_model_folder_path("loras", str(lora_path.parent))
    with_lora = add_regional_lora(toy_model.model, lora_path.name, layout)
    tiled = add_tiled_diffusion(toy_model.model, list(itertools.product((0, 16), repeat=2)), 16)
    for conditioning, model in ((positive, with_lora), (joined, tiled)):
        latent = sample_with_apply(toy_model, conditioning, model, steps=1)
        assert is_held(latent[CIRCLE_SLICE], encode_pattern(toy_model))
        assert is_held(latent[..., 20:, 20:], encode_pattern(toy_model))


@pytest.mark.parametrize("crop_conditioning", [None, crop_like_upscaler, crop_like_detailer])
def test_second_pass_encodes_image_at_its_resolution(toy_model, crop_conditioning):
    positive, side = attach_image(toy_model, side=192), 64
    if crop_conditioning:
        positive, side = crop_conditioning(positive, (0.0625, 0.0625, 0.5625, 0.5625)), 32
    inputs = {"latent_image": {"samples": torch.ones(1, 4, side, side)}, "denoise": 0.4, "steps": 1}
    start = 4 if crop_conditioning else 8
    latent = sample_with_apply(toy_model, positive, **inputs)
    assert is_held(latent[..., start : start + 24, start : start + 24], encode_pattern(toy_model, 192))


def test_upscaler_tiles_agree_on_position_within_three_pixels(toy_model):
    """One level of the 8-bit grid is 8 px."""
    for left, top in itertools.product((480, 992), (224, 1504)):
        expected = torch.tensor([left, top, left + 512, top + 512])
        ((_, cond),) = crop_like_upscaler(toy_model.encode_layout(), (expected / 2048).tolist(), Size(2048, 2048))
        detach_coordinate_grid(cond)
        assert is_held(torch.tensor(read_crop_box(cond, torch.zeros(64, 64)).corners) * 2048, expected, 3)


def test_edit_moves_object_and_fills_its_old_box(toy_model, caplog):
    image = torch.full((1, 256, 256, 3), 0.93)
    image[:, 32:128, 32:128] = torch.tensor([0.9, 0.12, 0.12]) * (0.7 + 0.3 * create_pattern(96)[..., :1])
    before = build_layout([replace(CIRCLE, phrase="red square")])
    after = build_layout([replace(before[0], shape=Box(0.5, 0.5, 0.875, 0.875))])
    mask, _ = call_node("LayoutControlEditMask", before=before, after=after, width=256, height=256)
    positive = toy_model.encode_layout(after, "a red square on a white background")
    positive = attach_image(toy_model, positive, phrase="", image=image, source_layout=before)
    original = toy_model.vae.encode(image)
    latent = sample_with_apply(toy_model, positive, steps=8, latent_image={"samples": original, "noise_mask": mask})
    assert is_held(latent[..., 17:27, 17:27], original[..., 5:15, 5:15])
    assert is_held(latent[..., 4:14, 4:14], original[..., :1, :1], 0.15)
    assert get_notice_codes(caplog) == []


def test_edit_starts_deleted_region_from_its_rows(toy_model):
    """One step returns the first prediction. An object next to the mask does not extend into it."""
    background = torch.linspace(-1, 1, 32)[:, None].expand(1, 4, 32, 32)
    original = background.clone()
    original[..., 4:16, 4:22] = 3
    mask, _ = call_node("LayoutControlEditMask", before=LAYOUT, after=LAYOUT[1:], width=256, height=256)
    positive = attach_image(toy_model, toy_model.encode_layout(LAYOUT[1:]), phrase="", source_layout=LAYOUT)
    latent = sample_with_apply(toy_model, positive, steps=1, latent_image={"samples": original, "noise_mask": mask})
    assert is_held(latent[CIRCLE_SLICE], background[CIRCLE_SLICE], 0.1)


def test_edit_fills_rows_that_are_fully_inpainted(toy_model):
    original, mask = torch.ones(1, 4, 32, 32), F.pad(torch.ones(1, 16, 32), (0, 0, 1, 15))
    positive = attach_image(toy_model, toy_model.encode_layout(LAYOUT[1:]), phrase="", source_layout=LAYOUT)
    latent = sample_with_apply(toy_model, positive, steps=1, latent_image={"samples": original, "noise_mask": mask})
    assert is_held(latent, original)


def test_edit_takes_no_background_from_neighbor_that_exceeds_its_box(toy_model):
    original, mask = torch.zeros(1, 4, 32, 32), F.pad(torch.ones(1, 14, 18), (0, 14, 18, 0))
    original[..., 18:, 18:] = 3
    positive = attach_image(toy_model, toy_model.encode_layout(LAYOUT[1:]), phrase="", source_layout=LAYOUT)
    latent = sample_with_apply(toy_model, positive, steps=1, latent_image={"samples": original, "noise_mask": mask})
    assert latent[..., 18:, :18].abs().max() < 0.05


def test_edit_mask_removes_deleted_object_from_caption():
    before = build_layout(LAYOUT, "a red circle and a blue square on a white background")
    _, text = call_node("LayoutControlEditMask", before=before, after=before[1:], width=64, height=64)
    assert text == "a blue square on a white background"


def test_region_image_without_layout_apply_is_held_and_reported(toy_model, caplog):
    latent = toy_model.sample_latent(positive=attach_image(toy_model), steps=1)
    assert is_held(latent[CIRCLE_SLICE], encode_pattern(toy_model))
    assert get_notice_codes(caplog) == ["only_region_images_applied"]


def test_region_image_without_effect_is_reported(toy_model, caplog):
    positive, img2img = attach_image(toy_model), {"latent_image": {"samples": torch.ones(1, 4, 32, 32)}, "denoise": 0.3}
    corner_mask = F.pad(torch.ones(1, 8, 8), (24, 0, 24, 0))
    masked = call_node("ConditioningSetMask", conditioning=positive, mask=corner_mask, set_cond_area="default")
    cases = {
        "region_image_on_negative": {"positive": toy_model.encode_layout(LAYOUT), "negative": positive},
        "region_image_hidden": {
            "positive": positive,
            "latent_image": create_empty_latent() | {"noise_mask": corner_mask},
        },
        "region_image_unknown_crop": {"positive": masked, **img2img},
        "run_starts_after_image_end_percent": {"positive": attach_image(toy_model, end_percent=0.5), **img2img},
    }
    for code, inputs in cases.items():
        caplog.clear()
        latent = sample_with_apply(toy_model, steps=1, **inputs)
        assert code in get_notice_codes(caplog) and not is_held(latent[CIRCLE_SLICE], encode_pattern(toy_model), 0.2)
    caplog.clear()
    attach_image(toy_model, positive)
    assert get_notice_codes(caplog) == ["region_image_replaced"]


def test_region_image_rejects_invalid_inputs(toy_model):
    with raises_layout_error("region_image_without_layout"):
        attach_image(toy_model, toy_model.encode_text("a circle"))
    with raises_layout_error("phrase_not_in_layout", phrase="cube"):
        attach_image(toy_model, phrase="cube")
    with raises_layout_error("region_image_batch_size", parameter="mask", batch_size=3):
        attach_image(toy_model, mask=torch.zeros(3, 64, 64))
    with raises_layout_error("region_image_canvas_mismatch", width=512, image_width=256):
        sample_with_apply(toy_model, attach_image(toy_model, width=512))
    other_vae = SimpleNamespace(latent_channels=16, spacial_compression_encode=lambda: 8)
    with raises_layout_error("region_image_latent_mismatch", channel_count=16):
        sample_with_apply(toy_model, attach_image(toy_model, vae=other_vae))
