"""Measures how often each method places the correct object in its region, on a toy model or a real checkpoint.

It writes report.md, with the metrics, the image grids and the system information.
"""

from ..bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui()

import argparse
import json
from functools import partial
from pathlib import Path

from comfy.samplers import KSampler
from layout_control.layout.errors import LayoutError
from layout_control.patches.layoutdiffuse.serialization import load_adapter

from ...paths import OUTPUT, TOY_MODELS
from ..errors import UsageError
from .baselines import add_baseline_option, load_node_packs
from .image_cache import ImageCache, create_fingerprint
from .image_grid import create_image_grid, draw_outcomes
from .methods import ROWS, select_rows
from .metrics import Pixels
from .model_loading import ModelUnderTest, SamplingConfig, load_model_under_test
from .pipelines import Pipeline
from .report import UNFINISHED_NOTICE, format_header, format_section
from .shape_layouts import COMMON_SETS, SETS, Case
from .suites import EvaluationSuite, create_suite


def _parse_file_path(text: str) -> Path:
    if not Path(text).is_file():
        raise SystemExit(f"The file {text} does not exist. Pass the path of an existing file.")
    return Path(text)


def _parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, but got {text}")
    return int(text)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run bench accuracy", description=__doc__)

    group = parser.add_argument_group("model")
    group.add_argument(
        "--checkpoint", type=_parse_file_path, help="a checkpoint or diffusion model that Layout Apply supports"
    )
    group.add_argument(
        "--text-encoders",
        type=_parse_file_path,
        nargs="+",
        default=(),
        metavar="FILE",
        help="required if the checkpoint has none",
    )
    group.add_argument("--vae", type=_parse_file_path, help="required if the checkpoint has none")
    group.add_argument("--adapter", type=_parse_file_path, help="a LayoutDiffuse adapter, for the `adapter` row")
    group.add_argument("--model", choices=list(TOY_MODELS), default="unet", help="the toy model, if no --checkpoint")

    group = parser.add_argument_group("sampling (the defaults depend on the model family)")
    group.add_argument("--steps", type=_parse_positive_int)
    group.add_argument("--cfg", type=float)
    group.add_argument("--size", type=_parse_positive_int, help="image side in pixels, for COCO layouts and --layouts")
    group.add_argument("--sampler", choices=KSampler.SAMPLERS, metavar="NAME")
    group.add_argument("--scheduler", choices=KSampler.SCHEDULERS, metavar="NAME")

    group = parser.add_argument_group("evaluation")
    group.add_argument("--count", type=_parse_positive_int, default=20, help="layouts per set (default: %(default)s)")
    group.add_argument("--seed", type=int, default=0, help="seed of the layouts and the noise")
    group.add_argument(
        "--sets", nargs="+", choices=SETS, default=COMMON_SETS, help="default: easy hard. The others need the toy UNet"
    )
    group.add_argument(
        "--layouts", type=_parse_file_path, help="a COCO file, a JSON list of layouts, or the BoxDiff paper's list"
    )
    group.add_argument("--everyday", action="store_true", help="dry run of the COCO layouts and DETR on a toy model")
    group.add_argument(
        "--rows", nargs="+", choices=list(ROWS), default=(), metavar="METHOD", help=", ".join(map(repr, ROWS))
    )
    add_baseline_option(group)

    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, help="output directory (default: output/accuracy/MODEL_NAME)")
    group.add_argument("--resume", action="store_true", help="reuse existing images that have the same settings")
    group.add_argument("--json", action="store_true", help="print the results as JSON on the last line")
    return parser.parse_args()


def _describe_run(
    model_paths: list[Path], model_under_test: ModelUnderTest, suite: EvaluationSuite, seed: int
) -> dict[str, str]:
    """Return the rows of the report's first table."""
    sampling = model_under_test.sampling
    family = model_under_test.family_name
    if model_under_test.toy_model_name:
        family = "one of the project's toy models, not a real one"
    sizes = sorted({(case.width, case.height) for cases in suite.cases_by_set.values() for case in cases})
    return {
        "files": ", ".join(f"`{path.name}`" for path in model_paths),
        "model": f"{family}, {model_under_test.model.model_dtype()}",
        "sampling": f"{sampling.steps} steps, CFG {sampling.cfg:g}, {sampling.sampler}, {sampling.scheduler}, "
        f"seed {seed}",
        "sizes": ", ".join(f"{width} x {height}" for width, height in sizes),
        "detector": suite.detector_description,
    }


def main() -> None:
    """Exit with status 1 if any row failed."""
    args = _parse_arguments()
    checkpoint_path = args.checkpoint or TOY_MODELS[args.model]
    overrides = {name: getattr(args, name) for name in SamplingConfig._fields}
    model_under_test = load_model_under_test(checkpoint_path, args.text_encoders, args.vae, **overrides)
    load_node_packs(args.rivals)
    suite = create_suite(
        model_under_test,
        set_names=args.sets,
        seed=args.seed,
        count=args.count,
        layouts_path=args.layouts,
        use_coco_classes=args.everyday,
    )
    adapter_path = args.adapter or suite.adapter_path
    adapter = load_adapter(adapter_path) if adapter_path else None
    rows = select_rows(args.rows, model_under_test, has_adapter=bool(adapter_path))
    model_paths = [path for path in (checkpoint_path, *args.text_encoders, args.vae, adapter_path) if path]
    output_directory = args.out or OUTPUT / "accuracy" / checkpoint_path.stem
    output_directory.mkdir(parents=True, exist_ok=True)
    image_cache = ImageCache(output_directory, args.resume)

    def get_image(name: str, row: str, case: Case) -> tuple[Pixels, float]:
        fingerprint = create_fingerprint(model_paths, model_under_test.sampling, case)
        generate = partial(Pipeline(model_under_test, case, adapter).generate_image, ROWS[row].prepare)
        return image_cache.load_or_generate(name, fingerprint, generate)

    uses_adapter = any(ROWS[row].needs_adapter for row in rows)
    used_paths = [path for path in model_paths if uses_adapter or path != adapter_path]
    run_info = _describe_run(used_paths, model_under_test, suite, args.seed)
    header = format_header(run_info, {row: ROWS[row].description for row in rows})
    image_count = len(rows) * sum(len(cases) for cases in suite.cases_by_set.values())
    print(f"{header}\nThis run has {image_count} images. Use `--count` and `--rows` to reduce that.", flush=True)

    report_path = output_directory / "report.md"
    sections = [header]
    results = {}
    grid_names = []
    has_failures = False
    for set_name, cases in suite.cases_by_set.items():
        report_path.write_text("\n".join([*sections, UNFINISHED_NOTICE]), encoding="utf-8")
        trials_by_row, errors_by_row = suite.run_trials(set_name, rows, get_image)
        results[set_name] = {row: suite.score_trials(trials) for row, trials in trials_by_row.items()}
        grid_path = output_directory / f"{set_name}.jpg"
        if trials_by_row:
            images_by_row = {row: map(draw_outcomes, trials) for row, trials in trials_by_row.items()}
            create_image_grid(images_by_row).save(grid_path)
            grid_names.append(grid_path.name)
        title = f"{set_name} (layouts: {len(cases)}, objects: {sum(len(case.layout) for case in cases)})"
        sections.append(format_section(title, results[set_name], errors_by_row, grid_path))
        print(f"\n\n{sections[-1]}", flush=True)
        has_failures |= bool(errors_by_row)
    report_path.write_text("\n".join(sections), encoding="utf-8")

    attachments = f" and attach {' and '.join(grid_names)}" if grid_names else ""
    print(f"Saved {report_path}. To post it, paste its text{attachments}.")
    if args.json:
        print(json.dumps(results))
    raise SystemExit(1 if has_failures else 0)


if __name__ == "__main__":
    try:
        main()
    except (LayoutError, UsageError) as error:
        raise SystemExit(str(error)) from None
