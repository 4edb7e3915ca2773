"""LayoutDiffuse's batched attention, against one call per instance, and its operator count."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layout_control.patches.layoutdiffuse.instance_attention import (
    MAX_OVERLAP_COUNT,
    InstanceAttention,
    split_instances,
)

from tools.benchmarks.speed.operator_counts import count_per_step
from tools.benchmarks.speed.timing import REFERENCE_ROW
from tools.benchmarks.speed.workloads import create_unet_workloads
from tools.random_weights.unet import build_unet, create_noise


@pytest.mark.parametrize("instance_count", [1, 2, 7, 3 * MAX_OVERLAP_COUNT])
def test_instance_attention_and_its_gradient_equal_one_call_per_instance(instance_count):
    """The instances range from empty to the full feature map."""
    rng = np.random.default_rng(instance_count)
    masks = rng.random((instance_count, 60)) < np.linspace(1, 0, instance_count)[:, None]
    weights = rng.random(60, np.float32)
    qkv = create_noise("qkv", (2, 60, 24)).requires_grad_()
    expected = torch.zeros(2, 60, 8)
    for positions in map(np.flatnonzero, masks[masks.any(1)]):
        expected[:, positions] += F.scaled_dot_product_attention(*qkv[:, positions].chunk(3, -1))
    expected = expected * torch.from_numpy(weights)[:, None]

    groups = list(split_instances(masks))
    actual = sum(InstanceAttention(group, weights, qkv.device, qkv.dtype)(qkv) for group in groups)
    assert max(group.sum(0).max() for group in groups) <= MAX_OVERLAP_COUNT
    torch.testing.assert_close(actual, expected)
    compute_gradient = partial(torch.autograd.grad, inputs=qkv, grad_outputs=create_noise("gradient", expected.shape))
    torch.testing.assert_close(compute_gradient(actual), compute_gradient(expected))


def test_layoutdiffuse_operator_count_is_independent_of_box_count():
    workloads = create_unet_workloads(build_unet(channels=32), resolution=256, steps=2)
    reference, few, many = (count_per_step(workloads[row]) for row in (REFERENCE_ROW, "adapter-5", "adapter-30"))
    assert few.operators.total() == many.operators.total() <= 1.35 * reference.operators.total()
    assert (many.synchronizations - reference.synchronizations).total() <= 1
