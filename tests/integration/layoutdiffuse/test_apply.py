"""LayoutDiffuse Apply and the GLIGEN node, on the toy model."""

from dataclasses import replace

import pytest
import torch
from helpers.sampling import TWO_OBJECTS, create_empty_latent, write_gligen
from layout_control.layout.geometry.rasterization import rasterize_shape
from layout_control.layout.regions import Box, Mask, Region, build_layout
from layout_control.patches.layoutdiffuse.adapter import Adapter, initialize_weights
from layout_control.patches.layoutdiffuse.instance_masks import AdapterConfig
from layout_control.patches.models.unet.introspection import list_spatial_transformers

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.comfyui.in_process import call_node
from tools.toy_models.unet.detector import detect_shapes

IMAGE_SIDE = 256


def apply_adapter(toy_model, adapter, layout=TWO_OBJECTS, **inputs):
    return call_node("LayoutDiffuseApply", model=toy_model.model, adapter=adapter, layout=layout, **inputs)


def assert_objects_match_layout(toy_model, latent, layout):
    detections = detect_shapes(toy_model.decode_pixels(latent)[0]).detections
    boxes = {detection.phrase: [pixel / IMAGE_SIDE for pixel in detection.box] for detection in detections}
    assert boxes == {region.phrase: pytest.approx(region.shape.corners, abs=0.08) for region in layout}


def test_apply_is_no_op_with_untrained_adapter_or_zero_strength(toy_model, toy_adapter):
    transformers = list_spatial_transformers(toy_model.model)
    weights = initialize_weights(transformers, class_count=2, task_prompts=False, image_tokens=False)
    untrained_adapter = Adapter(weights, ("circle", "square"), AdapterConfig(), context_dim=64)
    unpatched = toy_model.sample_latent()
    assert torch.equal(toy_model.sample_latent(model=apply_adapter(toy_model, untrained_adapter)), unpatched)
    assert torch.equal(toy_model.sample_latent(model=apply_adapter(toy_model, toy_adapter, strength=0)), unpatched)
    assert compute_relative_error(toy_model.sample_latent(model=apply_adapter(toy_model, toy_adapter)), unpatched) > 0.1
    assert torch.equal(toy_model.sample_latent(), unpatched)


@pytest.mark.parametrize("strength", [2.5, 10])
def test_region_strength_saturates_at_one_without_overlap(toy_model, toy_adapter, strength):
    layout = build_layout(replace(region, strength=strength) for region in TWO_OBJECTS)
    expected = toy_model.sample_latent(model=apply_adapter(toy_model, toy_adapter))
    assert torch.equal(toy_model.sample_latent(model=apply_adapter(toy_model, toy_adapter, layout)), expected)


def test_start_and_end_percent_limit_active_steps(toy_model, toy_adapter):
    def sample_first_step(**inputs):
        return toy_model.sample_latent(model=apply_adapter(toy_model, toy_adapter, **inputs), steps=1)

    assert torch.equal(sample_first_step(start_percent=0.5), toy_model.sample_latent(steps=1))
    assert torch.equal(sample_first_step(end_percent=0.5), sample_first_step())


def test_rectangular_mask_matches_box(toy_model, toy_adapter):
    def sample_shape(shape):
        model = apply_adapter(toy_model, toy_adapter, build_layout([Region("red circle", shape)]))
        return toy_model.sample_latent(model=model, latent_image=create_empty_latent(32, 48, 2))

    box = Box(0.25, 0.125, 0.75, 0.5)
    assert torch.equal(sample_shape(Mask.from_bitmap(rasterize_shape(box, 256, 384))), sample_shape(box))


def test_toy_adapter_follows_layout_before_and_after_edit(toy_model, toy_adapter):
    original = toy_model.sample_latent(model=apply_adapter(toy_model, toy_adapter), steps=12)
    assert_objects_match_layout(toy_model, original, TWO_OBJECTS)

    edited_layout = build_layout([TWO_OBJECTS[0], Region("blue square", Box(0.6, 0.06, 0.92, 0.38))])
    mask, _ = call_node(
        "LayoutControlEditMask", before=TWO_OBJECTS, after=edited_layout, width=IMAGE_SIDE, height=IMAGE_SIDE
    )
    masked_latent = call_node("SetLatentNoiseMask", samples={"samples": original}, mask=mask)
    model = apply_adapter(toy_model, toy_adapter, edited_layout)
    edited = toy_model.sample_latent(model=model, latent_image=masked_latent, steps=12, seed=1)
    assert_objects_match_layout(toy_model, edited, edited_layout)
    assert torch.allclose(edited[..., :15], original[..., :15], atol=1e-5)


def test_gligen_node_matches_core_text_box_node(toy_model, base_directory):
    write_gligen(toy_model.model, base_directory / "models" / "gligen" / "seeded.safetensors")
    gligen = call_node("GLIGENLoader", gligen_name="seeded.safetensors")
    layout_conditioning = call_node(
        "LayoutControlGLIGEN",
        conditioning=toy_model.encode_layout(),
        clip=toy_model.clip,
        gligen=gligen,
        layout=build_layout([Region("red circle", Box(0.125, 0.25, 0.5, 1))]),
        latent=create_empty_latent(),
    )
    core_conditioning = call_node(
        "GLIGENTextBoxApply",
        conditioning_to=toy_model.encode_layout(),
        clip=toy_model.clip,
        gligen_textbox_model=gligen,
        text="red circle",
        x=32,
        y=64,
        width=96,
        height=192,
    )
    actual = toy_model.sample_latent("paper", positive=layout_conditioning)
    assert torch.equal(actual, toy_model.sample_latent("paper", positive=core_conditioning))
    assert compute_relative_error(actual, toy_model.sample_latent("paper")) > 0.01
