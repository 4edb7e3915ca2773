"""Times workloads relative to KSampler, in interleaved rounds, until each ratio's confidence interval is narrow."""

import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import NamedTuple

from scipy import stats

from ..profiling import Measurement, Workload, is_single_threaded_cpu, measure_workload

REFERENCE_ROW = "KSampler"
MIN_ROUNDS = 3
ABSOLUTE_MARGIN = 0.03
RELATIVE_MARGIN = 0.02
"""A ratio has converged when its margin is within `ABSOLUTE_MARGIN`, or within this fraction of its value."""


class TimeRatio(NamedTuple):
    """A row's time divided by KSampler's. The field names are the keys of the `--json` output."""

    value: float
    margin: float
    """The half-width of the 95% confidence interval."""
    rounds: int
    seconds: float
    """The median over the rounds."""
    peak_gb: float
    """The minimum over the rounds."""

    @property
    def has_converged(self) -> bool:
        return self.rounds >= MIN_ROUNDS and self.margin <= max(ABSOLUTE_MARGIN, RELATIVE_MARGIN * self.value)


def run_warm_up(workloads: Mapping[str, Workload], rows: Sequence[str]) -> None:
    for row in (REFERENCE_ROW, *rows):
        workloads[row]()


def compare_workloads(
    workloads: Mapping[str, Workload], rows: Sequence[str], timeout_seconds: float
) -> dict[str, TimeRatio]:
    """Return the ratios of `REFERENCE_ROW` and of `rows`.

    Each round runs the rows that have not converged, in random order. Only the first round ignores `timeout_seconds`.
    """
    measurements: dict[str, list[Measurement]] = {row: [] for row in (REFERENCE_ROW, *rows)}
    references = measurements[REFERENCE_ROW]
    pending_rows = list(rows)
    rng = random.Random(0)
    deadline = time.monotonic() + timeout_seconds
    while pending_rows and (time.monotonic() < deadline or not references):
        order = rng.sample([REFERENCE_ROW, *pending_rows], len(pending_rows) + 1)
        for row, measurement in zip(order, _run_round([workloads[row] for row in order]), strict=True):
            measurements[row].append(measurement)
        pending_rows = [row for row in pending_rows if not _compute_ratio(measurements[row], references).has_converged]
    return {row: _compute_ratio(row_measurements, references) for row, row_measurements in measurements.items()}


def format_ratio_table(ratios: Mapping[str, TimeRatio]) -> str:
    lines = [f"{'':18}{'seconds':>9}{'ratio':>8}{'95%':>8}{'rounds':>8}{'peak GB':>9}"]
    for row, ratio in ratios.items():
        margin = f"±{ratio.margin:.2f}"
        columns = f"{ratio.seconds:9.2f}{ratio.value:8.2f}{margin:>8}{ratio.rounds:8}{ratio.peak_gb:9.2f}"
        status = "" if ratio.has_converged or row == REFERENCE_ROW else "  timed out"
        lines.append(f"{row:18}{columns}{status}")
    return "\n".join(lines)


def _compute_ratio(measurements: Sequence[Measurement], references: Sequence[Measurement]) -> TimeRatio:
    """Divide each time by KSampler's in the same round, so that drift in the machine's speed cancels."""
    ratios = [
        measurement.seconds / reference.seconds
        for measurement, reference in zip(measurements, references, strict=False)
    ]
    margin = stats.t.ppf(0.975, len(ratios) - 1) * stats.sem(ratios) if len(ratios) > 1 else float("inf")
    return TimeRatio(
        value=statistics.mean(ratios),
        margin=float(margin),
        rounds=len(ratios),
        seconds=statistics.median(measurement.seconds for measurement in measurements),
        peak_gb=min(measurement.peak_gb for measurement in measurements),
    )


def _run_round(workloads: Sequence[Workload]) -> list[Measurement]:
    """Measure each workload once.

    A machine's speed can change during a long workload. Where possible, the workloads therefore run concurrently on one
    core, and the scheduler alternates between them every few milliseconds.
    """
    if not (is_single_threaded_cpu() and sys.platform == "linux"):
        return [measure_workload(workload) for workload in workloads]
    context = multiprocessing.get_context("fork")
    receivers = []
    with ExitStack() as cleanup:
        for workload in workloads:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_run_worker, args=(workload, sender, os.getpid()))
            process.start()
            sender.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            receivers.append(receiver)
        return [receiver.recv() for receiver in receivers]


def _run_worker(workload: Workload, sender: Connection, parent_pid: int) -> None:
    """Send one measurement, then repeat the workload, so that contention is constant until the slowest one ends."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    sender.send(measure_workload(workload))
    while os.getppid() == parent_pid:  # A parent that is killed cannot terminate its workers.
        workload()
