"""Measures the time and the peak memory of one call."""

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

type Workload = Callable[[], object]

BYTES_PER_GB = 2**30
MEMORY_POLL_SECONDS = 0.02


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float
    """Peak usage above that at the start: allocated VRAM with CUDA, and otherwise the process's resident memory."""


def is_single_threaded_cpu() -> bool:
    return torch.get_num_threads() == 1 and not (torch.cuda.is_available() or torch.backends.mps.is_available())


def read_clock() -> float:
    """Return wall-clock seconds. On a single CPU thread, return its CPU seconds, which other load affects less."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.thread_time() if is_single_threaded_cpu() else time.perf_counter()


def measure_workload(workload: Workload) -> Measurement:
    return _measure_on_cuda(workload) if torch.cuda.is_available() else _measure_on_cpu(workload)


def _measure_on_cuda(workload: Workload) -> Measurement:
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    start_time = read_clock()
    workload()
    return Measurement(read_clock() - start_time, (torch.cuda.max_memory_allocated() - initial_bytes) / BYTES_PER_GB)


def _measure_on_cpu(workload: Workload) -> Measurement:
    _release_freed_memory()
    process = psutil.Process()
    finished = threading.Event()
    resident_bytes = [process.memory_info().rss]

    def poll_memory() -> None:
        while not finished.wait(MEMORY_POLL_SECONDS):
            resident_bytes.append(process.memory_info().rss)

    threading.Thread(target=poll_memory, daemon=True).start()
    start_time = read_clock()
    workload()
    finished.set()
    return Measurement(read_clock() - start_time, (max(resident_bytes) - resident_bytes[0]) / BYTES_PER_GB)


def _release_freed_memory() -> None:
    """glibc retains the memory that the previous workload freed, which would hide the next one's allocations."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
