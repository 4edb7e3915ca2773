"""Formats the accuracy benchmark's report.md. It has file names but no directories, so that it can be posted as is."""

import platform
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import comfyui_version
import psutil
import torch
from comfy import model_management

from ...paths import ROOT
from ..profiling import BYTES_PER_GB
from .metrics import MIN_IOU, Metrics, Proportion

LEGEND = f"""\
Every method has the same layouts and noise. `easy` layouts have one or two objects, and `hard` ones three or four.

- **in place**: objects that are detected with an IoU of {MIN_IOU} or more with their region.
- **clean**: images that are not blank and have no extra or malformed object. **exact**: clean, with all in place.
- **IoU** is the mean over regions, **AP** is COCO's average precision, and **seconds** is the median time per image.
- Parentheses are 95% bootstrap confidence intervals over layouts. With under 20 layouts they may be too narrow.
- In an image grid, a region is green if its object is in place, orange if it is misplaced and red if it is missing.
  An object that the detector does not recognize, such as a malformed one, is missing. Extra objects are not marked.
"""
UNFINISHED_NOTICE = "**This run has not finished.** To continue, run the same command with `--resume`.\n"


def format_header(run_info: Mapping[str, str], method_descriptions: Mapping[str, str]) -> str:
    run_table = _format_table(["run", ""], {**run_info, **_get_system_info()}.items())
    method_table = _format_table(["method", "description"], method_descriptions.items())
    return "\n".join(["# Layout Control: placement accuracy\n", run_table, method_table, LEGEND])


def format_section(
    title: str, metrics_by_row: Mapping[str, Metrics], errors_by_row: Mapping[str, str], grid_path: Path
) -> str:
    """Return the section of one layout set: its table, a link to its image grid, and the errors of failed rows."""
    paragraphs = [f"## {title}\n"]
    if metrics_by_row:
        metric_names = list(next(iter(metrics_by_row.values())))
        table_rows = [[row, *map(_format_metric, metrics.values())] for row, metrics in metrics_by_row.items()]
        paragraphs.append(_format_table(["method", *metric_names], table_rows))
        paragraphs.append(f"![Attach {grid_path.name} here]({grid_path.name})\n")
    paragraphs += [f"`{row}` failed:\n\n    {' '.join(error.split())}\n" for row, error in errors_by_row.items()]
    return "\n".join(paragraphs)


def _get_system_info() -> dict[str, str]:
    device = model_management.get_torch_device()
    device_description = model_management.get_torch_device_name(device)
    if device.type != "cpu":
        device_description += f", {model_management.get_total_memory(device) / BYTES_PER_GB:.0f} GB"
    ram_gb = psutil.virtual_memory().total / BYTES_PER_GB
    pack_version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    return {
        "device": device_description,
        "machine": f"{platform.system()} {platform.machine()}, {ram_gb:.0f} GB of RAM",
        "versions": f"Layout Control {pack_version}, ComfyUI {comfyui_version.__version__}, "
        f"PyTorch {torch.__version__}, Python {platform.python_version()}",
    }


def _format_metric(metric: Proportion | float) -> str:
    if isinstance(metric, Proportion):
        return f"{metric.value:.0%} ({100 * metric.low:.0f} to {100 * metric.high:.0f})"
    return f"{metric:.3f}" if 0 < metric < 0.01 else f"{metric:.2f}"


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])
