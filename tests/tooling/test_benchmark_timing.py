"""The speed benchmark's workloads and their comparison."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
from helpers.sampling import get_tiny_unet

from tools.benchmarks.gradient_utils import compute_relative_error
from tools.benchmarks.profiling import Measurement
from tools.benchmarks.speed import timing
from tools.benchmarks.speed.timing import compare_workloads, format_ratio_table
from tools.benchmarks.speed.workloads import create_unet_workloads

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="Workloads run concurrently only on Linux.")


def test_ratios_converge_despite_machine_drift(monkeypatch):
    rng = random.Random(0)
    slowdowns = (1.002**run_index for run_index in itertools.count())
    monkeypatch.setattr(timing, "is_single_threaded_cpu", lambda: False)
    monkeypatch.setattr(timing, "measure_workload", lambda workload: Measurement(workload() * next(slowdowns), 0))
    workloads = {"KSampler": lambda: 2, "constant": lambda: 2.2, "noisy": lambda: rng.gauss(2.6, 0.3)}
    ratios = compare_workloads(workloads, ["constant", "noisy"], timeout_seconds=60)
    assert ratios["constant"].value == pytest.approx(1.1, abs=0.005)
    assert ratios["constant"].rounds == 3
    assert ratios["noisy"].value == pytest.approx(1.3, abs=0.04)
    assert ratios["noisy"].margin <= 0.03
    # The expected round count is (1.96 * 0.15 / 0.03) ** 2 = 96, over which the times increase by half.
    assert 60 < ratios["noisy"].rounds < 140
    assert "timed out" in format_ratio_table(compare_workloads(workloads, ["noisy"], timeout_seconds=0))


@requires_linux
def test_concurrent_workloads_are_measured_separately_on_one_core(monkeypatch):
    monkeypatch.setattr(timing, "is_single_threaded_cpu", lambda: True)
    # `peak_gb` returns the worker's core count to the test.
    monkeypatch.setattr(
        timing, "measure_workload", lambda workload: Measurement(workload(), peak_gb=len(os.sched_getaffinity(0)))
    )
    ratios = compare_workloads({"KSampler": lambda: 2, "a": lambda: 3, "b": lambda: 5}, ["a", "b"], timeout_seconds=60)
    assert [(ratio.value, ratio.peak_gb) for ratio in ratios.values()] == [(1, 1), (1.5, 1), (2.5, 1)]


@requires_linux
def test_workers_exit_when_parent_is_killed(monkeypatch):
    monkeypatch.setattr(timing, "is_single_threaded_cpu", lambda: True)
    monkeypatch.setattr(timing, "measure_workload", lambda _: os.kill(os.getppid(), signal.SIGKILL))
    context = multiprocessing.get_context("fork")
    receiver, inherited_sender = context.Pipe(duplex=False)
    workloads = {"KSampler": lambda: time.sleep(0.01)}
    context.Process(target=compare_workloads, args=(workloads, ["KSampler"], 60)).start()
    inherited_sender.close()
    assert receiver.poll(30), "A worker still holds the pipe open after 30 s."


def test_dense_workload_matches_grouped_attention():
    """The dense row patches two of the pack's constants by name, which no static check verifies."""
    workloads = create_unet_workloads(get_tiny_unet(), resolution=64, steps=1)
    assert compute_relative_error(workloads["dense"]()["samples"], workloads["masks only"]()["samples"]) < 1e-3
