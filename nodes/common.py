"""Socket types, inputs, outputs and validation that several nodes share."""

import logging
from collections.abc import Sequence
from pathlib import Path

import folder_paths
from comfy_api.latest import io

from ..layout.errors import LayoutError, validate_count
from ..layout.geometry.size import Size
from ..layout.limits import MAX_CANVAS_SIDE
from ..layout.messages import Message
from ..layout.regions import Layout

CATEGORY = "Layout Control"
"""Has only the three nodes of a basic workflow: the editor, Layout Text Encode and Layout Apply."""
LAYOUTS_CATEGORY = f"{CATEGORY}/create and convert layouts"
REGIONS_CATEGORY = f"{CATEGORY}/per-region LoRA and conditioning"
EDITING_CATEGORY = f"{CATEGORY}/edit and detail images"
PLACEMENT_CATEGORY = f"{CATEGORY}/other placement methods"
DATASETS_CATEGORY = f"{CATEGORY}/datasets and training"
MODEL_TOOLTIP = "SD, SDXL, Flux, Z-Image, Qwen-Image, Wan or another model that Layout Apply's help lists."
MAX_MASK_PIXELS = 2**30
LayoutSocket = io.Custom("LAYOUT_CONTROL_LAYOUT")
AdapterSocket = io.Custom("LAYOUTDIFFUSE_ADAPTER")


def create_layout_input(tooltip: str = "The regions and their phrases.") -> io.Input:
    return LayoutSocket.Input("layout", tooltip=tooltip)


def create_layout_output() -> io.Output:
    return LayoutSocket.Output(display_name="layout", tooltip="The regions and their phrases.")


def create_phrase_selector_input() -> io.Input:
    tooltip = "A region's phrase, which is its name in the editor's list. It selects every region with that name."
    return io.String.Input("phrase", default="", tooltip=tooltip)


def create_size_inputs(tooltip: str, default: int = 512, step: int = 1, optional: bool = True) -> list[io.Input]:
    """Return the `width` and `height` inputs. `{}` in `tooltip` is replaced by the input's name."""
    widget_options = {"default": default, "min": min(default, step), "max": MAX_CANVAS_SIDE, "step": step}
    return [
        io.Int.Input(name, **widget_options, optional=optional, tooltip=tooltip.format(name))
        for name in ("width", "height")
    ]


def create_index_input() -> io.Input:
    tooltip = "The index of the image to use, from 0, if there are several."
    return io.Int.Input("index", default=0, min=0, max=2**31, optional=True, tooltip=tooltip)


def create_unique_fingerprint() -> float:
    """Return a fingerprint that matches no cached result. Cache keys compare by identity first, so not `math.nan`."""
    return float("nan")


def create_warning_output(warnings: Sequence[Message]) -> dict[str, list[str]]:
    """Log `warnings` and return them as a `ui` output, for web/extensions/notifications.js and the API's history.

    The key is present without warnings too: for a list input, ComfyUI merges the keys of the first item's `ui`.
    """
    unique_warnings = list(dict.fromkeys(warnings))
    for warning in unique_warnings:
        logging.warning("Layout Control: %s", warning)
    return {"layout_control_notices": list(map(str, unique_warnings))}


def validate_mask_pixel_count(layout: Layout, size: Size) -> None:
    """Raise `LayoutError` if one mask of `size` per region would exceed `MAX_MASK_PIXELS`."""
    pixel_count = len(layout) * size.height * size.width
    validate_count(pixel_count, MAX_MASK_PIXELS, "pixels of masks (regions x width x height)")


def resolve_safe_path(directory: str | Path, name: str) -> Path:
    """Return `directory / name`. Workflows are untrusted input, so a path outside `directory` raises `LayoutError`."""
    path = Path(directory, name)
    if not folder_paths.is_within_directory(str(directory), str(path)):
        raise LayoutError(
            "path_outside_directory",
            "The path {name!r} is outside ComfyUI's {directory} directory. Use a relative path inside it.",
            name=name,
            directory=Path(directory).name,
        )
    return path
