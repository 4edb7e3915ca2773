"""Checks BoxDiff's gradient on a CUDA GPU in each precision and weight-loading mode, and times the `--timed` modes."""

from .bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui(dynamic_vram=True)

import argparse
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import comfy.memory_management
import comfy.model_patcher
import comfy.ops
import comfy_aimdo.control
import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from layout_control.patches.models.registry import create_backbone
from torch import Tensor

from ..random_weights import dit, unet
from .accuracy.baselines import BASELINES, add_baseline_option, get_installed_baselines, load_node_packs
from .gradient_utils import (
    DIT_RESOLUTION,
    compute_relative_error,
    create_dit_inputs,
    run_dit_gradient_pass,
    run_gradient_pass,
)
from .profiling import Workload, measure_workload
from .seeded_inputs import NATIVE_RESOLUTIONS, generate_weights_on_gpu
from .speed.timing import compare_workloads, format_ratio_table, run_warm_up
from .speed.workloads import UNET_ROWS, create_dit_workloads, create_unet_workloads

TOLERANCE = 0.02
"""The relative error allowed between two latent updates that are computed in the same precision."""
CROSS_PRECISION_TOLERANCE = 0.7
"""Rounding alone changes a seeded model's gradient substantially, but an unrelated gradient has an error of 1.4."""
DIT_ROWS = ("apply", "strict")
LOW_VRAM = "low VRAM"
DYNAMIC_VRAM = "dynamic VRAM"


class WeightMode(NamedTuple):
    build_options: dict[str, Any]
    """Keyword arguments of `build_unet` and `build_full_width_dit`."""
    reference_mode: str
    tolerance: float
    """The limit on the latent update's relative error against that of `reference_mode`."""


# Dynamic VRAM is last, because it cannot be disabled again.
WEIGHT_MODES = {
    "fp32": WeightMode({"dtype": torch.float32}, "fp32", TOLERANCE),
    "fp16": WeightMode({"dtype": torch.float16}, "fp32", CROSS_PRECISION_TOLERANCE),
    "bf16": WeightMode({"dtype": torch.bfloat16}, "fp32", CROSS_PRECISION_TOLERANCE),
    "fp8": WeightMode(
        {"dtype": torch.float8_e4m3fn, "manual_cast_dtype": torch.float16, "operations": comfy.ops.fp8_ops},
        "fp16",
        TOLERANCE,
    ),
    LOW_VRAM: WeightMode({"dtype": torch.float16}, "fp16", TOLERANCE),
    DYNAMIC_VRAM: WeightMode({"dtype": torch.float16, "operations": comfy.ops.manual_cast}, "fp16", TOLERANCE),
}


@contextmanager
def _use_loading_mode(mode_name: str, model: ModelPatcher) -> Iterator[ModelPatcher]:
    """Yield a patcher that ComfyUI loads as `mode_name` specifies, and unload it afterwards."""
    if mode_name == DYNAMIC_VRAM:
        model = comfy.model_patcher.ModelPatcherDynamic(model.model, model.load_device, model.offload_device)
    vram_state = model_management.VRAMState.NO_VRAM if mode_name == LOW_VRAM else model_management.vram_state
    with patch.object(model_management, "vram_state", vram_state):
        yield model
    model_management.unload_all_models()


def _enable_dynamic_vram() -> bool:
    """Initialize the device as ComfyUI's main.py does, and return whether that succeeded."""
    is_enabled = bool(comfy_aimdo.control.init_devices([(model_management.get_torch_device().index, 0)]))
    comfy.memory_management.aimdo_enabled = is_enabled
    return is_enabled


@torch.inference_mode()
def _build_quantized_model(family: str, channels: int, build_options: dict[str, Any]) -> ModelPatcher:
    """Return a model whose weights are rounded to fp8, so that every precision represents them exactly."""
    create_weight = unet.create_weight

    def create_quantized_weight(name: str, shape: Sequence[int]) -> Tensor:
        return create_weight(name, shape).to(torch.float8_e4m3fn).float()

    with generate_weights_on_gpu(), patch.object(unet, "create_weight", create_quantized_weight):
        if family in dit.ARCHITECTURES:
            return dit.build_full_width_dit(family, **build_options)
        return unet.build_unet(family, channels, **build_options)


def _compute_latent_update(model: ModelPatcher, family: str, resolution: int, checkpointing: bool) -> Tensor:
    """Return the update of `strict`, or on a transformer its direction: the gradient through every type of block."""
    if family not in dit.ARCHITECTURES:
        return run_gradient_pass(model, resolution, "strict", checkpointing=checkpointing)
    positive, x = create_dit_inputs(model, family, resolution)
    block_count = create_backbone(model).block_count
    return run_dit_gradient_pass(model, positive, x, block_count=block_count, checkpointing=checkpointing)


def _create_workloads(model: ModelPatcher, family: str, resolution: int, steps: int) -> dict[str, Workload]:
    if family in dit.ARCHITECTURES:
        return create_dit_workloads(model, family, resolution, steps, region_count=4)
    return create_unet_workloads(model, resolution, steps)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run bench gpu", description=__doc__)
    parser.add_argument(
        "--families", nargs="+", choices=[*NATIVE_RESOLUTIONS, *dit.ARCHITECTURES], default=["SD15", "SDXL", "Flux.1"]
    )
    parser.add_argument("--timed", nargs="*", choices=list(WEIGHT_MODES), default=["fp16", DYNAMIC_VRAM])
    parser.add_argument("--rows", nargs="+", choices=[*UNET_ROWS, *BASELINES])
    add_baseline_option(parser)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=2, help="time limit per table, after which no round starts")
    parser.add_argument(
        "--rehearse", action="store_true", help="dry run at 64 px and with narrow UNets, with or without a GPU"
    )
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    if not (torch.cuda.is_available() or args.rehearse):
        raise SystemExit("PyTorch found no CUDA device. Run this benchmark on a CUDA GPU, or pass --rehearse.")
    load_node_packs(args.rivals)
    unet_rows = args.rows or [*UNET_ROWS, *get_installed_baselines()]
    failures = []
    latent_updates = {}
    for mode_name, mode in WEIGHT_MODES.items():
        if mode_name == DYNAMIC_VRAM and not (torch.cuda.is_available() and _enable_dynamic_vram()):
            print(f"\n{DYNAMIC_VRAM}: skipped, because it is not available on this machine")
            continue
        for family in args.families:
            channels, resolution = (64, 64) if args.rehearse else (320, NATIVE_RESOLUTIONS.get(family, DIT_RESOLUTION))
            rows = list(DIT_ROWS) if family in dit.ARCHITECTURES else unet_rows
            with _use_loading_mode(mode_name, _build_quantized_model(family, channels, mode.build_options)) as model:
                compute_update = partial(_compute_latent_update, model, family, resolution)
                update, checkpointed_update = compute_update(False), compute_update(True)
                latent_updates[family, mode_name] = update
                reference_error = compute_relative_error(update, latent_updates[family, mode.reference_mode])
                checkpointing_error = compute_relative_error(checkpointed_update, update)
                print(
                    f"\n{family}, {mode_name}: the latent update's relative error is {reference_error:.4f} against "
                    f"{mode.reference_mode}, and {checkpointing_error:.4f} with gradient checkpointing"
                )
                if not (reference_error < mode.tolerance and checkpointing_error < TOLERANCE):
                    failures.append(f"{family} in {mode_name}")
                if mode_name in args.timed:
                    for checkpointing in (False, True):
                        seconds, peak_gb = measure_workload(partial(compute_update, checkpointing))
                        print(f"gradient pass with {checkpointing=}: {seconds:.2f} s, peak {peak_gb:.2f} GB")
                    run_warm_up(_create_workloads(model, family, resolution, steps=1), rows)
                    workloads = _create_workloads(model, family, resolution, args.steps)
                    print(format_ratio_table(compare_workloads(workloads, rows, 60 * args.minutes)), flush=True)
                    del workloads  # It would keep this model in memory while the next one runs.
            del compute_update
            gc.collect()
    if failures:
        raise SystemExit(f"The latent update's relative error exceeds the tolerance for {', '.join(failures)}.")


if __name__ == "__main__":
    main()
