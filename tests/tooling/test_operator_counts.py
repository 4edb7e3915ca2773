"""The speed benchmark's operator counter, and the limits that Layout Apply keeps to."""

import latent_preview
import pytest
import torch

from tools.benchmarks.speed.operator_counts import count_per_step
from tools.benchmarks.speed.workloads import create_dit_workloads, create_unet_workloads
from tools.random_weights.dit import build_tiny_dit
from tools.random_weights.unet import build_unet


def test_counter_skips_views_and_first_step():
    @torch.inference_mode()
    def run_steps():
        record_step, x = latent_preview.prepare_callback(), torch.ones(2, 3)
        for _ in range(3):
            x.T.reshape(6).add_(1).view(2, 3)[0].sum().item()
            x.reshape(6).to(x.dtype).tolist()
            record_step()

    operators, synchronizations = count_per_step(run_steps)
    assert operators == {"reshape": 1, "add_": 1, "sum": 1}
    assert synchronizations == {"item": 1, "tolist": 1}


def assert_layout_apply_within_limits(workloads, max_operator_ratio):
    expected, actual = count_per_step(workloads["KSampler"]), count_per_step(workloads["apply"])
    assert 1 < actual.operators.total() / expected.operators.total() <= max_operator_ratio
    assert actual.synchronizations.total() - expected.synchronizations.total() <= 2


@pytest.mark.slow
def test_layout_apply_on_unet_keeps_to_operator_limit():
    assert_layout_apply_within_limits(create_unet_workloads(build_unet("SD15", 32), resolution=512, steps=2), 1.2)


@pytest.mark.slow
def test_layout_apply_on_flux_keeps_to_operator_limit():
    workloads = create_dit_workloads(build_tiny_dit("Flux.1"), "Flux.1", 384, steps=10, region_count=4, is_tiny=True)
    assert_layout_apply_within_limits(workloads, 1.6)
