"""Crop Regions, Paste Regions and Layout Fit, through their node classes."""

import folder_paths
import pytest
import torch
from helpers.messages import get_notices, raises_layout_error
from layout_control.layout.regions import Box, Layout, Region
from layout_control.patches.comfyui import keys

from tools.comfyui.in_process import call_node
from tools.paths import get_toy_lora_path

CAT, DOG = Region("cat", Box(0.1, 0.1, 0.5, 0.5), depth=1), Region("dog", Box(0.3, 0.3, 0.6, 0.6), depth=2)
LAYOUT = Layout((CAT, DOG), "a cat and a dog in a park")


def create_images(count=1, side=100, channels=3):
    return torch.rand(count, side, side, channels, generator=torch.Generator().manual_seed(count))


def crop_regions(layouts, images, **inputs):
    inputs = {name: [value] for name, value in inputs.items()}
    return call_node("LayoutControlCropRegions", layout=layouts, image=images, **inputs)


def paste_regions(images, crops, placements):
    return call_node("LayoutControlPasteRegions", image=images, crops=crops, placements=placements)


def fill_crops(crops):
    """Return crop `i` filled with (i + 1) / 10."""
    return [torch.full_like(crop, number / 10) for number, crop in enumerate(crops, 1)]


@pytest.mark.parametrize(("side", "resolution", "expected"), [(256, 0, 256), (1500, 0, 1024), (256, 512, 512)])
def test_crop_has_native_size(side, resolution, expected):
    (crop,), (mask,), _, _ = crop_regions([LAYOUT[:1]], [create_images(2, side, 4)], resolution=resolution)
    assert (crop.shape, mask.shape) == ((2, expected, expected, 3), (1, expected, expected))


def test_paste_blends_in_depth_order_and_keeps_other_pixels_and_alpha():
    images = create_images(2, channels=4)
    crops, _, _, placements = crop_regions([LAYOUT], [images])
    (result,) = paste_regions([images], fill_crops(crops), placements)
    assert torch.allclose(result[:, 10:50, 10:50, :3], torch.tensor(0.1))
    assert torch.allclose(result[:, 55:60, 30:60, :3], torch.tensor(0.2))
    assert result[:, 65:].equal(images[:, 65:]) and result[..., 3].equal(images[..., 3])
    assert images.equal(create_images(2, channels=4))


def test_paste_has_no_step_at_mask_edge():
    images = torch.zeros(1, 400, 400, 3)
    crops, _, _, placements = crop_regions([LAYOUT], [images])
    (result,) = paste_regions([images], [torch.ones_like(crop) for crop in crops], placements)
    assert max(result.diff(dim=1).abs().max(), result.diff(dim=2).abs().max()) < 0.2


def test_unchanged_crops_restore_image():
    ramp = torch.linspace(0.2, 0.8, 200)
    smooth = (ramp[:, None] * ramp)[None, ..., None].repeat(1, 1, 1, 3)
    for images, resolution, tolerance in ((smooth, 512, 1e-3), (create_images(side=400), 64, 1e-6)):
        crops, _, _, placements = crop_regions([LAYOUT], [images], resolution=resolution)
        assert torch.allclose(paste_regions([images], crops, placements)[0], images, atol=tolerance)


@pytest.mark.parametrize("is_batch", [False, True])
def test_each_image_gets_crops_of_its_layout(is_batch):
    batch = create_images(3)
    images = [batch] if is_batch else list(batch.split(1))
    crops, _, layouts, placements = crop_regions([LAYOUT[1:], Layout(), LAYOUT[:1]], images)
    assert [layout[0].phrase for layout in layouts] == ["dog", "cat"]
    result = torch.cat(paste_regions(images, fill_crops(crops), placements))
    assert (result[0, 55, 55, 0], result[2, 15, 15, 0]) == pytest.approx((0.1, 0.2))
    assert result[1].equal(batch[1]) and result[0, :20].equal(batch[0, :20])


def test_skipped_region_is_protected_from_crop_behind_it():
    images = create_images()
    crops, _, _, placements = crop_regions([LAYOUT], [images], skip="The Cat")
    (result,) = paste_regions([images], fill_crops(crops), placements)
    assert len(crops) == 1 and result[:, 10:50, 10:50].equal(images[:, 10:50, 10:50])


@pytest.mark.parametrize("layout", [Layout(), Layout((Region("cat", CAT.shape, strength=0),))])
def test_layout_without_enabled_regions_returns_image(layout, caplog):
    images = create_images(2)
    crops, (mask,), _, placements = crop_regions([layout], [images])
    assert not mask.any() and paste_regions([images], fill_crops(crops), placements)[0].equal(images)
    assert [notice.code for notice in get_notices(caplog)] == ["no_regions_to_crop"]


def test_text_replaces_caption():
    _, _, layouts, _ = crop_regions([LAYOUT], [create_images()], text="anime, a dog and a cat")
    assert [layout.caption for layout in layouts] == ["anime, a cat", "anime, a dog"]


def test_selectors_skip_crop_of_other_region_and_reject_unknown_phrase(toy_model, caplog):
    _, _, (layout, _), _ = crop_regions([LAYOUT], [create_images()])
    inputs = {"model": toy_model.model, "layout": layout, "lora_name": "unread.safetensors"}
    assert call_node("LayoutControlRegionLoRA", phrase="dog", **inputs) is toy_model.model
    conditioning, prompt, _ = call_node("LayoutControlTextEncode", clip=toy_model.clip, layout=layout, text="")
    assert prompt == "a cat in a park" and len(conditioning[0][1][keys.LAYOUT].regions) == 1
    inputs = {"conditioning": conditioning, "region_conditioning": conditioning}
    assert call_node("LayoutControlRegionConditioning", phrase="dog", **inputs) is conditioning
    assert not get_notices(caplog)
    with raises_layout_error("phrase_not_in_layout", available="'cat', 'dog'"):
        call_node("LayoutControlRegionConditioning", phrase="dgo", **inputs)


def test_first_pass_loras_follow_crop_layout(toy_model):
    folder_paths.add_model_folder_path("loras", str(get_toy_lora_path("unet", "dots").parent))
    _, _, (crop_layout, _), _ = crop_regions([LAYOUT], [create_images()])
    positive, _, _ = call_node("LayoutControlTextEncode", clip=toy_model.clip, layout=crop_layout, text="")
    latent = call_node("EmptyLatentImage", width=64, height=64)

    def sample_with_loras(*loras):
        model = call_node("LayoutControlApply", model=toy_model.model)
        for layout, phrase, texture in loras:
            name = get_toy_lora_path("unet", texture).name
            model = call_node("LayoutControlRegionLoRA", model=model, layout=layout, phrase=phrase, lora_name=name)
        inputs = {"positive": positive, "negative": positive, "sampler_name": "euler", "scheduler": "simple"}
        return call_node("KSampler", model=model, latent_image=latent, steps=1, cfg=1, **inputs)["samples"]

    expected, without_loras = sample_with_loras((crop_layout, "cat", "stripes")), sample_with_loras()
    assert not expected.equal(without_loras)
    assert sample_with_loras((LAYOUT, "cat", "stripes"), (LAYOUT, "dog", "dots")).equal(expected)
    assert sample_with_loras((LAYOUT, "cat", "dots"), (crop_layout, "cat", "stripes")).equal(expected)
    assert sample_with_loras((LAYOUT, "dog", "dots")).equal(without_loras)


def test_mismatched_and_oversized_inputs_are_rejected():
    images = create_images(2)
    crops, _, _, placements = crop_regions([LAYOUT], [images])
    with raises_layout_error("paste_crop_count", crop_count=2, expected_count=4):
        paste_regions([images], crops[:1], placements)
    with raises_layout_error("paste_image_mismatch", actual="2 of 64 x 64 px", expected="2 of 100 x 100 px"):
        paste_regions([create_images(2, 64)], crops, placements)
    with raises_layout_error("image_count_not_divisible", parameter="image"):
        crop_regions([LAYOUT] * 3, [images])
    with raises_layout_error("limit_exceeded"):
        crop_regions([Layout((CAT,) * 1000)], [images], resolution=1024)


def test_fit_node_keeps_aspect_ratio():
    layout = Layout((Region("cat", Box(0.25, 0.25, 0.75, 0.75)),))
    (region,) = call_node("LayoutControlFit", layout=layout, source_width=600, source_height=300, width=64, height=64)
    assert region.shape == Box(0.25, 0.375, 0.75, 0.625)
