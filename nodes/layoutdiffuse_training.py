"""The node that trains a LayoutDiffuse adapter."""

from pathlib import Path
from typing import Any

import comfy.utils
import folder_paths
import numpy as np
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from comfy_api.latest import io, ui
from PIL import Image

from ..layout.datasets.discovery import find_datasets
from ..layout.datasets.reader import list_files, summarize_dataset_warnings
from ..layout.errors import LayoutError
from ..layout.messages import Message
from ..layout.regions import EMPTY_LAYOUT, Layout
from ..layout.visualization.plots import plot_curve
from ..patches.layoutdiffuse.instance_masks import MODES
from ..patches.layoutdiffuse.training.config import TASK_PROMPTS, TrainingConfig
from ..patches.layoutdiffuse.training.dataset import TEXT_MODES
from ..patches.layoutdiffuse.training.trainer import train_adapter
from .common import (
    DATASETS_CATEGORY,
    AdapterSocket,
    LayoutSocket,
    create_unique_fingerprint,
    create_warning_output,
    resolve_safe_path,
)
from .layoutdiffuse import get_adapter_output_directory
from .tensor_conversion import images_to_tensor

MAX_PLOT_POINTS = 100
PREVIEW_INTERVAL_STEPS = 10
OUTPUT_SUFFIX = " [output]"
"""ComfyUI's notation for a path in its output directory."""


def _plot_losses(losses: list[float]) -> Image.Image:
    """Return a plot of the mean loss in each of at most `MAX_PLOT_POINTS` intervals of steps."""
    intervals = np.array_split(losses, min(len(losses), MAX_PLOT_POINTS))
    return plot_curve([float(interval.mean()) for interval in intervals], "Training loss by step", len(losses))


def _list_dataset_options() -> list[str]:
    output_datasets = find_datasets(Path(folder_paths.get_output_directory()))
    return find_datasets(Path(folder_paths.get_input_directory())) + [name + OUTPUT_SUFFIX for name in output_datasets]


def _resolve_dataset_directory(folder: str) -> Path:
    """Any subdirectory is accepted, not only the menu's: the dataset reader then reports what it lacks."""
    is_output = folder.endswith(OUTPUT_SUFFIX)
    root = Path(folder_paths.get_output_directory() if is_output else folder_paths.get_input_directory())
    directory = resolve_safe_path(root, folder.removesuffix(OUTPUT_SUFFIX))
    if not directory.is_dir() or directory.samefile(root):
        raise LayoutError(
            "training_dataset_not_found",
            "`folder` is {folder!r}, which is not a subdirectory of ComfyUI's {root_name} directory. Select a dataset "
            "from the list. One in the output directory is named `NAME [output]`.",
            folder=folder,
            root_name="output" if is_output else "input",
        )
    return directory


def _resolve_output_path(name: str) -> Path:
    return resolve_safe_path(get_adapter_output_directory(), f"{name.strip()}.safetensors")


class LayoutDiffuseTrain(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutDiffuseTrain",
            display_name="Train LayoutDiffuse Adapter",
            category=DATASETS_CATEGORY,
            description="Trains a LayoutDiffuse adapter on a dataset of annotated images. Run it again to resume.",
            search_aliases=["train layout adapter", "fine-tune"],
            inputs=[
                io.Model.Input("model", tooltip="An SD 1.x, SD 2.x or SDXL model. It is not changed."),
                io.Clip.Input("clip", tooltip="The checkpoint's text encoder."),
                io.Vae.Input("vae", tooltip="The checkpoint's VAE."),
                io.Combo.Input(
                    "folder",
                    _list_dataset_options(),
                    tooltip="A directory of images and their annotations in ComfyUI's input or output directory. "
                    "Press R to list one that was just saved.",
                ),
                io.String.Input(
                    "name",
                    default="my_adapter",
                    tooltip="The adapter's file name. Use the same name to resume, and a new one to start again.",
                ),
                io.Combo.Input(
                    "mode",
                    list(MODES),
                    default=TrainingConfig.mode,
                    tooltip="boxes trains on each object's bounding box. masks trains on its segmentation mask.",
                ),
                io.Combo.Input(
                    "text",
                    list(TEXT_MODES),
                    default=TrainingConfig.text,
                    tooltip="The training prompt of each image: its caption, the class names of its objects, or "
                    "an empty prompt.",
                ),
                io.Combo.Input(
                    "task_prompts",
                    list(TASK_PROMPTS),
                    default=TrainingConfig.task_prompts,
                    advanced=True,
                    tooltip="Adds learned cross-attention tokens, so the adapter also learns the images' style. "
                    "With image tokens it is slower and needs more VRAM.",
                ),
                io.Int.Input(
                    "resolution",
                    default=TrainingConfig.resolution,
                    min=64,
                    max=2048,
                    step=64,
                    tooltip="Images are resized to about this many pixels squared. "
                    "Higher is slower and needs more VRAM.",
                ),
                io.Int.Input(
                    "steps",
                    default=TrainingConfig.steps,
                    min=1,
                    max=10**7,
                    tooltip="The total number of steps, including earlier runs. Increase it to continue training.",
                ),
                io.Int.Input(
                    "batch_size",
                    default=TrainingConfig.batch_size,
                    min=1,
                    max=256,
                    tooltip="Images per step. Reduce it if you run out of VRAM.",
                ),
                io.Float.Input(
                    "learning_rate",
                    default=TrainingConfig.learning_rate,
                    min=1e-7,
                    max=0.1,
                    step=1e-5,
                    round=False,
                    tooltip="Higher learns faster, but may become unstable. "
                    "LayoutDiffuse's authors use 0.0001 on SD 1.5.",
                ),
                io.Int.Input(
                    "save_every",
                    default=TrainingConfig.save_every,
                    min=1,
                    max=10**7,
                    advanced=True,
                    tooltip="The number of steps between saves. Lower loses less work in a crash.",
                ),
                io.Int.Input(
                    "seed",
                    default=TrainingConfig.seed,
                    min=0,
                    max=2**63 - 1,
                    control_after_generate=False,
                    advanced=True,
                    tooltip="The seed of the initial weights, the batches and the noise.",
                ),
                LayoutSocket.Input(
                    "layout",
                    optional=True,
                    tooltip="An optional layout to check against the dataset's classes before training starts.",
                ),
            ],
            outputs=[AdapterSocket.Output(display_name="adapter"), io.Image.Output(display_name="loss")],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, folder: str | None = None) -> bool | str:
        """Replaces ComfyUI's check that `folder` is in the menu. A linked input is None."""
        try:
            return folder is None or bool(_resolve_dataset_directory(folder))
        except LayoutError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, folder: str | None = None, name: str | None = None, **_: object) -> float:
        """Invalidate the cached result when an output file or a dataset file is added, modified or deleted."""
        if folder is None or name is None:
            return create_unique_fingerprint()
        dataset_directory = _resolve_dataset_directory(folder)
        adapter_path = _resolve_output_path(name)
        output_paths = [adapter_path, adapter_path.with_suffix(".resume")]
        if not all(path.exists() for path in output_paths):
            return create_unique_fingerprint()
        return hash(tuple((path, path.stat().st_mtime_ns) for path in [*output_paths, *list_files(dataset_directory)]))

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        clip: CLIP,
        vae: VAE,
        folder: str,
        name: str,
        layout: Layout = EMPTY_LAYOUT,
        **config_fields: Any,
    ) -> io.NodeOutput:
        config = TrainingConfig(**config_fields)
        progress_bar = comfy.utils.ProgressBar(config.steps)

        def report_progress(losses: list[float]) -> None:
            has_preview = len(losses) % PREVIEW_INTERVAL_STEPS == 0
            preview = ("PNG", _plot_losses(losses), None) if has_preview else None
            progress_bar.update_absolute(len(losses), preview=preview)

        dataset_warnings: list[Message] = []
        result = train_adapter(
            model,
            clip,
            vae,
            dataset_directory=_resolve_dataset_directory(folder),
            adapter_path=_resolve_output_path(name),
            config=config,
            report_progress=report_progress,
            layout=layout,
            warn=dataset_warnings.append,
        )
        loss_plot = images_to_tensor([_plot_losses(result.losses)])
        ui_output = {
            "text": [str(result.summary), *summarize_dataset_warnings(dataset_warnings)],
            **ui.PreviewImage(loss_plot, cls=cls).as_dict(),
            **create_warning_output([] if result.new_step_count else [result.summary]),
        }
        return io.NodeOutput(result.adapter, loss_plot, ui=ui_output)


NODES = [LayoutDiffuseTrain]
