"""Measures the peak memory of one gradient pass above the weights, without and with gradient checkpointing.

A UNet is measured whole. A transformer is measured at its released width and two depths, and extrapolated.
"""

from .bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui()

import argparse
import ctypes
import math
import platform
from functools import partial
from typing import Any
from unittest.mock import patch

import comfy.ops
import comfy.sampler_helpers
import psutil
import torch
from layout_control.patches.boxdiff.layer_selection import select_dit_blocks, select_unet_layers
from layout_control.patches.models.dit.backbone import DiTBackbone
from layout_control.patches.models.dit.memory_estimation import estimate_gradient_bytes
from layout_control.patches.models.registry import FAMILIES
from layout_control.patches.models.unet.memory_estimation import estimate_activation_bytes, estimate_checkpointed_bytes

from ..random_weights.dit import ARCHITECTURES, build_full_width_dit
from ..random_weights.unet import build_unet
from .gradient_utils import DIT_RESOLUTION, create_dit_inputs, run_dit_gradient_pass, run_gradient_pass
from .profiling import BYTES_PER_GB, Workload, measure_workload
from .seeded_inputs import NATIVE_RESOLUTIONS, generate_weights_on_gpu

WARM_UP_RESOLUTION = 64
MEASURED_BLOCK_COUNTS = (2, 4)
M_MMAP_THRESHOLD = -3
"""A parameter of glibc's `mallopt`."""


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run bench memory", description=__doc__)
    parser.add_argument("--family", choices=[*NATIVE_RESOLUTIONS, *ARCHITECTURES], default="SD15")
    parser.add_argument("--size", type=int, help="image side in pixels (default: the family's native resolution)")
    parser.add_argument(
        "--fp8", action="store_true", help="store a transformer's weights in fp8, and cast them per call"
    )
    return parser.parse_args()


def _measure_unet(family: str, resolution: int) -> None:
    dtype = torch.float16 if torch.cuda.is_available() else torch.float32
    model = build_unet(family, dtype=dtype)
    latent_shape = (1, 4, resolution // 8, resolution // 8)
    estimated_bytes = {
        "kept": estimate_activation_bytes(model, select_unet_layers(model).traversed_transformers, latent_shape),
        "recomputed": estimate_checkpointed_bytes(model, latent_shape),
    }
    print(f"{family}, seeded weights of {model.model_size() / BYTES_PER_GB:.2f} GB, {resolution} px, {dtype}")
    run_gradient_pass(model, WARM_UP_RESOLUTION, "paper", checkpointing=True)
    for row, estimate in estimated_bytes.items():
        workload = partial(run_gradient_pass, model, resolution, "paper", checkpointing=row == "recomputed")
        seconds, peak_gb = measure_workload(workload)
        print(f"{row:12}peak {peak_gb:.2f} GB (estimate {estimate / BYTES_PER_GB:.2f}), {seconds:.0f} s", flush=True)


def _measure_peak_and_retained_gb(workload: Workload) -> tuple[float, float]:
    """Return the peak memory of a gradient pass, and the memory that its forward pass retains for backward."""
    used_bytes, compute_gradient = [], torch.autograd.grad

    def record_used_bytes() -> None:
        used_bytes.append(
            torch.cuda.memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss
        )

    def record_and_compute_gradient(*args: Any) -> tuple[torch.Tensor, ...]:
        record_used_bytes()
        return compute_gradient(*args)

    def record_and_run_workload() -> None:
        record_used_bytes()
        workload()

    with patch.object(torch.autograd, "grad", record_and_compute_gradient):
        peak_gb = measure_workload(record_and_run_workload).peak_gb
    return peak_gb, (used_bytes[1] - used_bytes[0]) / BYTES_PER_GB


def _measure_dit(family: str, resolution: int, use_fp8: bool) -> None:
    if platform.libc_ver()[0] == "glibc":
        # Unmap each freed tensor of over 1 MB, so that resident memory follows the tensors in use.
        ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, 2**20)
    architecture, (min_count, max_count) = ARCHITECTURES[family], MEASURED_BLOCK_COUNTS
    built_count = sum(architecture.full_width_config[key] for key in architecture.block_count_keys)
    dtype = torch.float8_e4m3fn if use_fp8 else torch.bfloat16
    options = {"manual_cast_dtype": torch.bfloat16, "operations": comfy.ops.manual_cast} if use_fp8 else {}
    with generate_weights_on_gpu():
        model = build_full_width_dit(family, dtype, math.ceil(max_count / built_count), **options)
    run_dit_gradient_pass(
        model, *create_dit_inputs(model, family, WARM_UP_RESOLUTION), block_count=1, checkpointing=True
    )

    positive, x = create_dit_inputs(model, family, resolution)
    block_count = select_dit_blocks(architecture.released_block_count).stop
    backbone = DiTBackbone(FAMILIES[type(model.model).__name__], model.model.diffusion_model)
    cond_groups = {"positive": comfy.sampler_helpers.convert_cond(positive)}
    estimates = estimate_gradient_bytes(backbone, block_count, model, x.shape, cond_groups)
    print(f"{family}, seeded weights, {resolution} px, 4 regions, {dtype}")
    for row, estimate in zip(("kept", "recomputed"), estimates, strict=True):
        workload = partial(run_dit_gradient_pass, model, positive, x, checkpointing=row == "recomputed")
        (_, min_retained_gb), (peak_gb, max_retained_gb) = (
            _measure_peak_and_retained_gb(partial(workload, block_count=count)) for count in MEASURED_BLOCK_COUNTS
        )
        # The peaks' difference would also include that between two types of block.
        gb_per_block = (max_retained_gb - min_retained_gb) / (max_count - min_count)
        total_gb = peak_gb + gb_per_block * (block_count - max_count)
        print(
            f"{row:12}peak {peak_gb:.2f} GB for {max_count} blocks, and {gb_per_block:.3f} GB per further block: "
            f"{total_gb:.2f} GB for {block_count} (estimate {estimate / BYTES_PER_GB:.2f})",
            flush=True,
        )


def main() -> None:
    args = _parse_arguments()
    if args.family in ARCHITECTURES:
        _measure_dit(args.family, args.size or DIT_RESOLUTION, args.fp8)
    else:
        _measure_unet(args.family, args.size or NATIVE_RESOLUTIONS[args.family])


if __name__ == "__main__":
    main()
