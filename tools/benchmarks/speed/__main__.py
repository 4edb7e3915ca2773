"""Compares with KSampler on seeded weights: operator counts on a narrow model, then time and memory at full width."""

from ..bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui()

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence

import torch

from ...random_weights import dit, unet
from ..accuracy.baselines import BASELINES, add_baseline_option, get_installed_baselines, load_node_packs
from ..profiling import Workload
from ..seeded_inputs import NATIVE_RESOLUTIONS, generate_weights_on_gpu
from .operator_counts import StepCounts, count_per_step, format_count_table
from .timing import REFERENCE_ROW, TimeRatio, compare_workloads, format_ratio_table, run_warm_up
from .workloads import DIT_ROWS, UNET_ROWS, create_dit_workloads, create_unet_workloads

DIT_RESOLUTION = 1024
CPU_WARM_UP_RESOLUTION = 64
NARROW_UNET_CHANNELS = 32


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run bench speed", description=__doc__)
    parser.add_argument("--family", choices=[*unet.FAMILIES, *dit.ARCHITECTURES], default="SD15")
    parser.add_argument("--steps", type=int, help="default: 6 for a UNet, half of them guided, and 1 for a transformer")
    parser.add_argument("--size", type=int, help="image side in pixels (default: the family's native resolution)")
    parser.add_argument("--frames", type=int, default=1, help="latent frames on Wan; 21 is a video of 81 frames")
    parser.add_argument("--regions", type=int, default=4, help="number of regions, each with a regional prompt")
    parser.add_argument("--channels", type=int, default=320, help="base channel count of a UNet; 320 is full size")
    parser.add_argument("--depth", type=int, default=1, help="multiplier of a transformer's reduced block count")
    parser.add_argument("--minutes", type=float, default=60, help="time limit, after which no round starts")
    parser.add_argument(
        "--count-steps", type=int, default=20, help="steps of the run that counts operators; 0 skips that run"
    )
    parser.add_argument("--counts-only", action="store_true", help="skip the timing")
    add_baseline_option(parser)
    parser.add_argument("--rows", nargs="+", choices=sorted({*UNET_ROWS, *DIT_ROWS, *BASELINES}))
    parser.add_argument("--json", action="store_true", help="print the results as JSON on the last line")
    args = parser.parse_args()
    if args.count_steps == 1:
        parser.error("--count-steps must be 0 or at least 2, because the first step is not counted")
    return args


def _count_operators(args: argparse.Namespace, rows: Sequence[str], resolution: int) -> dict[str, StepCounts]:
    if args.family in unet.FAMILIES:
        model = unet.build_unet(args.family, NARROW_UNET_CHANNELS)
        workloads = create_unet_workloads(model, resolution, args.count_steps, args.regions)
    else:
        model = dit.build_tiny_dit(args.family)
        workloads = create_dit_workloads(
            model, args.family, resolution, args.count_steps, args.regions, is_tiny=True, frame_count=args.frames
        )
    return {row: count_per_step(workloads[row]) for row in (REFERENCE_ROW, *rows)}


def _measure_times(args: argparse.Namespace, rows: Sequence[str], resolution: int) -> dict[str, TimeRatio]:
    is_unet = args.family in unet.FAMILIES
    has_cuda = torch.cuda.is_available()
    cuda_dtype = torch.float16 if is_unet else torch.bfloat16
    dtype = cuda_dtype if has_cuda else torch.float32
    steps = args.steps or (6 if is_unet else 1)
    print(f"Timing {steps} steps in {dtype}", flush=True)
    with generate_weights_on_gpu():
        if is_unet:
            model = unet.build_unet(args.family, args.channels, dtype)
        else:
            model = dit.build_full_width_dit(args.family, dtype, args.depth)

    def create_workloads(resolution: int, steps: int) -> dict[str, Workload]:
        if is_unet:
            return create_unet_workloads(model, resolution, steps, args.regions)
        return create_dit_workloads(model, args.family, resolution, steps, args.regions, frame_count=args.frames)

    run_warm_up(create_workloads(resolution if has_cuda else CPU_WARM_UP_RESOLUTION, steps=1), rows)
    return compare_workloads(create_workloads(resolution, steps), rows, 60 * args.minutes)


def main() -> None:
    args = _parse_arguments()
    load_node_packs(args.rivals)
    resolution = args.size or NATIVE_RESOLUTIONS.get(args.family, DIT_RESOLUTION)
    rows = args.rows or ([*UNET_ROWS, *get_installed_baselines()] if args.family in unet.FAMILIES else list(DIT_ROWS))
    print(f"{args.family}, seeded weights, {resolution} px, {args.regions} regions", flush=True)
    results: defaultdict[str, dict[str, float]] = defaultdict(dict)
    if args.count_steps:
        counts = _count_operators(args, rows, resolution)
        print(format_count_table(counts, REFERENCE_ROW), flush=True)
        for row, row_counts in counts.items():
            results[row] |= {name: counter.total() for name, counter in row_counts._asdict().items()}
    if not args.counts_only:
        ratios = _measure_times(args, rows, resolution)
        print(format_ratio_table(ratios))
        for row, ratio in ratios.items():
            results[row] |= ratio._asdict()
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
