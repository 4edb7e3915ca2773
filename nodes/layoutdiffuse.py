"""Nodes that load, apply and save LayoutDiffuse adapters."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import folder_paths
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io, ui

from ..layout.atomic_write import translate_os_errors
from ..layout.evaluation.skipped_regions import generate_skip_warnings
from ..layout.formats import split_nonempty_lines
from ..layout.regions import Layout
from ..patches.layoutdiffuse.adapter import Adapter
from ..patches.layoutdiffuse.apply import apply_adapter, layout_to_instances
from ..patches.layoutdiffuse.serialization import load_adapter, save_adapter
from .common import (
    DATASETS_CATEGORY,
    PLACEMENT_CATEGORY,
    AdapterSocket,
    create_layout_input,
    create_warning_output,
    resolve_safe_path,
)

MODEL_TYPE = "layoutdiffuse"
"""The key in ComfyUI's `folder_paths`, and the name of the subdirectory of `models` and `output`."""
DEFAULT_FILENAME_PREFIX = "adapter"


def get_adapter_output_directory() -> Path:
    return Path(folder_paths.get_output_directory(), MODEL_TYPE)


def register_model_directories() -> None:
    """Register the output directory too, so that a saved adapter can be loaded, as ComfyUI does for checkpoints."""
    models_directory = Path(folder_paths.models_dir, MODEL_TYPE)
    for directory in (models_directory, get_adapter_output_directory()):
        folder_paths.add_model_folder_path(MODEL_TYPE, str(directory))
    with suppress(OSError):  # A shared models directory may be read-only.
        models_directory.mkdir(exist_ok=True)
    _, extensions = folder_paths.folder_names_and_paths[MODEL_TYPE]
    extensions.update(folder_paths.supported_pt_extensions)


def _resolve_adapter_path(adapter_name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(MODEL_TYPE, adapter_name))


def _find_unused_output_path(filename_prefix: str) -> Path:
    """Return a numbered path in the output directory that belongs to no adapter and no training run."""
    prefix = filename_prefix.strip()
    if not os.path.basename(prefix).strip("."):
        prefix += DEFAULT_FILENAME_PREFIX
    output_directory = get_adapter_output_directory()
    resolve_safe_path(output_directory, prefix)
    with translate_os_errors(output_directory):
        directory, stem, counter, *_ = folder_paths.get_save_image_path(prefix, str(output_directory))
    # ComfyUI's counter ignores the existing files of some prefixes.
    paths = (Path(directory, f"{stem}_{number:05}_.safetensors") for number in itertools.count(counter))
    return next(path for path in paths if not path.exists() and not path.with_suffix(".resume").exists())


class LayoutDiffuseLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "An adapter in models/layoutdiffuse or output/layoutdiffuse."
        return io.Schema(
            node_id="LayoutDiffuseLoader",
            display_name="Load LayoutDiffuse Adapter",
            category=PLACEMENT_CATEGORY,
            description="Loads a LayoutDiffuse adapter, and lists the object classes that it was trained on.",
            search_aliases=["layout adapter"],
            inputs=[io.Combo.Input("adapter_name", folder_paths.get_filename_list(MODEL_TYPE), tooltip=tooltip)],
            outputs=[
                AdapterSocket.Output(display_name="adapter"),
                io.String.Output(display_name="classes", tooltip="The adapter's class names, one per line."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, adapter_name: str | None) -> int | str | None:
        return adapter_name and _resolve_adapter_path(adapter_name).stat().st_mtime_ns

    @classmethod
    def execute(cls, adapter_name: str) -> io.NodeOutput:
        adapter = load_adapter(_resolve_adapter_path(adapter_name))
        return io.NodeOutput(adapter, "\n".join(sorted(filter(None, adapter.class_names))))


class LayoutDiffuseApply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutDiffuseApply",
            display_name="LayoutDiffuse Apply (trained adapter)",
            category=PLACEMENT_CATEGORY,
            description="Makes an SD or SDXL model follow a layout with a trained adapter, for use with any "
            "sampler node.",
            search_aliases=["layout adapter"],
            inputs=[
                io.Model.Input("model", tooltip="A model of the type that the adapter was trained on, such as SD 1.5."),
                AdapterSocket.Input(
                    "adapter", tooltip="From Load LayoutDiffuse Adapter or Train LayoutDiffuse Adapter."
                ),
                create_layout_input("Each region's phrase must name one of the adapter's classes."),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=0.0,
                    max=4.0,
                    step=0.05,
                    tooltip="Scales the adapter's effect. 0 disables it.",
                ),
                io.Float.Input(
                    "start_percent",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="The fraction of the sampling schedule at which the adapter starts.",
                ),
                io.Float.Input(
                    "end_percent",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="The fraction of the sampling schedule at which the adapter stops.",
                ),
                io.String.Input(
                    "skip",
                    multiline=True,
                    dynamic_prompts=False,
                    optional=True,
                    tooltip="Phrases of regions that the adapter should ignore, one per line.",
                ),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        adapter: Adapter,
        layout: Layout,
        strength: float,
        start_percent: float,
        end_percent: float,
        skip: str = "",
    ) -> io.NodeOutput:
        skipped_phrases = split_nonempty_lines(skip)
        instances = layout_to_instances(layout, adapter.class_names, skipped_phrases)
        return io.NodeOutput(
            apply_adapter(model, adapter, instances, strength, start_percent, end_percent),
            ui=create_warning_output(list(generate_skip_warnings([layout], skipped_phrases))),
        )


class LayoutDiffuseSave(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "The prefix of the file name, in output/layoutdiffuse."
        return io.Schema(
            node_id="LayoutDiffuseSave",
            display_name="Save LayoutDiffuse Adapter",
            category=DATASETS_CATEGORY,
            description="Saves a LayoutDiffuse adapter without its base model, as a small .safetensors file.",
            search_aliases=["export adapter"],
            inputs=[
                AdapterSocket.Input(
                    "adapter", tooltip="From Load LayoutDiffuse Adapter or Train LayoutDiffuse Adapter."
                ),
                io.String.Input("filename_prefix", default=DEFAULT_FILENAME_PREFIX, tooltip=tooltip),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, adapter: Adapter, filename_prefix: str) -> io.NodeOutput:
        path = _find_unused_output_path(filename_prefix)
        save_adapter(adapter, path)
        return io.NodeOutput(ui=ui.PreviewText(path.name))


NODES = [LayoutDiffuseLoader, LayoutDiffuseApply, LayoutDiffuseSave]
