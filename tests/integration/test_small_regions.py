"""The notice for boxes that are too small for the model's grid."""

import pytest
import torch
from helpers.dit import create_noisy_latent, encode_layout_prompt, encode_prompt, get_tiny_dit
from helpers.messages import assert_single_notice, get_notice_codes, get_notices
from helpers.sampling import METHODS, create_empty_latent, get_tiny_unet, run_sampler
from helpers.third_party_patches import crop_like_detailer, crop_like_upscaler
from layout_control.layout.messages import MAX_LISTED_ITEMS
from layout_control.layout.regions import Box, Region, Scribble, Stroke, build_layout
from layout_control.patches.boxdiff.layer_selection import select_layers

from tools.comfyui.in_process import call_node

IMAGE_SIDE = 256


def create_box_region(width, height, phrase="red circle", **fields):
    """`width` and `height` are in pixels of an image of `IMAGE_SIDE`."""
    return Region(phrase, Box(0.1, 0.1, 0.1 + width / IMAGE_SIDE, 0.1 + height / IMAGE_SIDE), **fields)


SMALL_LAYOUT = build_layout([create_box_region(12, 10), create_box_region(100, 100, "blue square")])
SMALL_LABEL = "'red circle' (12 x 10 px)"


def sample_one_step(toy_model, positive, method="apply", **inputs):
    return toy_model.sample_latent(model=toy_model.apply_method(method), positive=positive, steps=1, **inputs)


@pytest.mark.parametrize("method", [*METHODS, "apply"])
def test_small_box_gives_one_notice_per_run(toy_model, method, caplog):
    positive = toy_model.encode_layout(SMALL_LAYOUT)
    model = toy_model.apply_method(method)
    toy_model.sample_latent(model=model, positive=positive + positive, latent_image=create_empty_latent(batch=2))
    assert_single_notice(caplog, "boxes_too_small", regions=SMALL_LABEL, min_side=32, width=256, height=256)


@pytest.mark.parametrize(
    ("family", "method"),
    [("Flux.2", None), ("Qwen-Image", None), ("SD3", None), *(("Flux.1", method) for method in METHODS)],
)
def test_minimum_on_transformer_is_32_pixels(family, method, caplog):
    model = get_tiny_dit(family) if method else call_node("LayoutControlApply", model=get_tiny_dit(family))
    layout = build_layout([Region("bee", Box(0, 0, 30 / 128, 28 / 64)), Region("sun", Box(0.75, 0.5, 1, 1))])
    latent_size = (4, 8) if family == "Flux.2" else (8, 16)
    latent = {"samples": torch.zeros_like(create_noisy_latent(family, *latent_size))}
    positive = encode_layout_prompt(family, layout, "a meadow")
    run_sampler(model, positive, encode_prompt(family, ""), method, steps=1, cfg=1.0, latent_image=latent)
    assert_single_notice(caplog, "boxes_too_small", regions="'bee' (30 x 28 px)", min_side=32, width=128, height=64)


@pytest.mark.parametrize(("method", "expected_side"), [("fast", 16), ("strict", 16), ("paper", 64)])
def test_minimum_on_sd15_depends_on_method(toy_model, method, expected_side, caplog):
    model, embeddings = get_tiny_unet(), torch.ones(1, 77, 768)
    ((_, extras),) = toy_model.encode_layout(SMALL_LAYOUT)
    run_sampler(model, [[embeddings, extras]], [[embeddings, {}]], method, steps=1, cfg=1.0)
    assert_single_notice(caplog, "boxes_too_small", min_side=expected_side)
    if method == "paper":
        map_size = select_layers(model).get_map_size(create_empty_latent()["samples"].shape)
        assert get_notices(caplog)[0].fields["token_side"] == IMAGE_SIDE / map_size.width


@pytest.mark.parametrize(
    ("region", "is_too_small"),
    [
        pytest.param(create_box_region(32, 32), False, id="minimum"),
        pytest.param(create_box_region(31, 32), True, id="below minimum"),
        pytest.param(create_box_region(24, 48), False, id="sufficient area"),
        pytest.param(create_box_region(2, 200), False, id="long thin box"),
        pytest.param(create_box_region(2, 40), True, id="short thin box"),
        pytest.param(create_box_region(8, 8, strength=0), False, id="disabled"),
        pytest.param(Region("red circle", Scribble((Stroke(((0.1, 0.5), (0.9, 0.5)), 0.005),))), False, id="line"),
        pytest.param(Region("red circle", Scribble((Stroke(((0.5, 0.5),), 0.005),))), False, id="dot"),
    ],
)
def test_notice_depends_on_mask_area(toy_model, region, is_too_small, caplog):
    sample_one_step(toy_model, toy_model.encode_layout(build_layout([region, SMALL_LAYOUT[1]])))
    assert get_notice_codes(caplog) == (["boxes_too_small"] if is_too_small else [])


def test_notice_truncates_region_list(toy_model, caplog):
    layout = build_layout(create_box_region(width, 4) for width in range(1, MAX_LISTED_ITEMS + 4))
    sample_one_step(toy_model, toy_model.encode_layout(layout))
    (notice,) = get_notices(caplog)
    assert notice.fields["regions"].endswith(f"({MAX_LISTED_ITEMS} x 4 px) and 3 more")


def test_no_notice_at_higher_resolution(toy_model, caplog):
    positive = toy_model.encode_layout(build_layout([create_box_region(16, 16)]))
    sample_one_step(toy_model, positive, latent_image=create_empty_latent(64, 64))
    assert get_notice_codes(caplog) == []


@pytest.mark.parametrize("crop_conditioning", [crop_like_upscaler, crop_like_detailer])
@pytest.mark.parametrize("denoise", [0.5, 1.0])
def test_no_notice_for_crop(toy_model, crop_conditioning, denoise, caplog):
    positive = crop_conditioning(toy_model.encode_layout(SMALL_LAYOUT), (0.0625, 0.0625, 0.3125, 0.3125))
    sample_one_step(toy_model, positive, "paper", latent_image={"samples": torch.ones(1, 4, 32, 32)}, denoise=denoise)
    assert get_notice_codes(caplog) == []


def test_second_pass_does_not_repeat_notice(toy_model, caplog):
    positive = toy_model.encode_layout(SMALL_LAYOUT)
    first_pass = sample_one_step(toy_model, positive)
    sample_one_step(toy_model, positive, latent_image={"samples": first_pass}, denoise=0.5)
    assert_single_notice(caplog, "boxes_too_small")
