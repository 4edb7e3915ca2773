"""Compares the patched model with values that LayoutDiffuse's original implementation computed."""

import pytest
import torch
from helpers.layoutdiffuse import NEGATIVE_BRANCH, POSITIVE_BRANCH, REFERENCE_OUTPUTS, create_box, predict_noise
from helpers.layouts import DATA
from layout_control.layout.geometry.size import Size
from layout_control.layout.regions import Mask
from layout_control.patches.layoutdiffuse.adapter import CLASS_EMBEDDING_KEY
from layout_control.patches.layoutdiffuse.instance_masks import MASK_MODE, AdapterConfig, Instance, build_instance_masks
from layout_control.patches.layoutdiffuse.modules import LayoutBlock
from safetensors.torch import load_file

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.random_weights.unet import create_adapter, create_noise, fill_weights

CLASS_COUNT = 19
UNLABELED = 255


@pytest.mark.parametrize(
    ("name", "size", "branch", "adapter_options"),
    [
        ("square", Size(64, 64), POSITIVE_BRANCH, {}),
        ("wide", Size(32, 48), POSITIVE_BRANCH, {}),
        ("empty", Size(32, 48), NEGATIVE_BRANCH, {}),
        ("task_prompts", Size(32, 48), POSITIVE_BRANCH, {"task_prompts": True}),
        ("task_prompts_image", Size(32, 48), POSITIVE_BRANCH, {"task_prompts": True, "image_tokens": True}),
    ],
)
def test_noise_prediction_matches_reference(narrow_unet, name, size, branch, adapter_options):
    adapter = create_adapter(narrow_unet, **adapter_options)
    assert compute_relative_error(predict_noise(narrow_unet, adapter, size, branch), REFERENCE_OUTPUTS[name]) < 1e-3


@torch.inference_mode()
def run_layout_block(instances, config, size):
    block = LayoutBlock(channels=64, embedding_dim=128, operations=torch.nn)
    fill_weights(block)
    masks = build_instance_masks(instances, CLASS_COUNT, config, size, torch.device("cpu"))
    features = create_noise("features", (1, 64, *size))
    class_embeddings = create_noise(CLASS_EMBEDDING_KEY, (CLASS_COUNT + 1, 128))
    return features + block(features, class_embeddings, [(slice(None), masks)])


def test_layout_block_matches_reference_in_mask_mode():
    class_map = REFERENCE_OUTPUTS["segmentation_block.classes"].reshape(16, 16)
    instances = [
        Instance(class_id, Mask.from_bitmap((class_map == class_id).numpy()))
        for class_id in map(int, class_map.unique())
        if class_id != UNLABELED
    ]
    output = run_layout_block(instances, AdapterConfig(MASK_MODE), Size(16, 16))
    assert compute_relative_error(output, REFERENCE_OUTPUTS["segmentation_block"]) < 1e-3


def test_layout_block_matches_reference_with_background():
    instances = [
        Instance(3, create_box(0.1, 0.2, 0.3, 0.5)),
        Instance(7, create_box(0.3, 0.4, 0.35, 0.4)),
        Instance(3, create_box(0.8, 0.1, 0.1, 0.2)),
    ]
    expected = load_file(DATA / "layoutdiffuse_background.safetensors")["background_block"]
    assert compute_relative_error(run_layout_block(instances, AdapterConfig(), Size(16, 24)), expected) < 1e-5
