"""The Layout Import node."""

from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from comfy_api.latest import io

from ..layout.errors import LayoutError
from ..layout.formats import extract_annotations, parse_import_options, read_text_file
from ..layout.formats.annotations import UNITS
from ..layout.formats.batch_import import ALL_IMAGES, import_images, truncate_messages
from ..layout.formats.coordinates import ORDERS
from ..layout.formats.file_listing import list_layout_files
from ..layout.formats.options import AUTO
from ..layout.messages import Message
from .common import (
    LAYOUTS_CATEGORY,
    LayoutSocket,
    create_layout_output,
    create_size_inputs,
    create_warning_output,
    resolve_safe_path,
)

NO_FILE = "(use the text)"
"""A combo value, which workflows store."""


def _resolve_input_file(name: str) -> Path:
    path = resolve_safe_path(folder_paths.get_input_directory(), name)
    if not path.is_file():
        raise LayoutError(
            "layout_file_not_found",
            "`file` is {file!r}, which does not exist in ComfyUI's input directory. Upload it, or select another file.",
            file=name,
        )
    return path


def _validate_nonempty_text(text: str) -> None:
    if not text.strip():
        raise LayoutError(
            "empty_import_text", "The input is empty. Paste a layout into `text`, or select a file that contains one."
        )


def create_coordinates_input() -> io.Combo.Input:
    tooltip = "The order of a box's four values. Selecting an order overrides the one in the data."
    return io.Combo.Input("coordinates", [AUTO, *ORDERS], optional=True, tooltip=tooltip)


def create_units_input() -> io.Combo.Input:
    tooltip = "The units of the coordinates. Selecting units overrides those in the data."
    return io.Combo.Input("units", [AUTO, *UNITS], optional=True, tooltip=tooltip)


class LayoutControlImport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlImport",
            display_name="Layout Import",
            category=LAYOUTS_CATEGORY,
            description="Reads layouts from JSON, a table, an annotation file or a chat model's reply.",
            search_aliases=["load layout", "coco", "yolo", "labelme", "csv", "pascal voc", "cvat", "label studio"],
            inputs=[
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=False,
                    tooltip="Paste a layout here. Its format is detected automatically.",
                ),
                *create_size_inputs(
                    "The {} of the image that pixel coordinates refer to. Leave both at 0 to use the file's own size.",
                    default=0,
                ),
                io.Combo.Input(
                    "file",
                    [NO_FILE, *list_layout_files(folder_paths.get_input_directory())],
                    optional=True,
                    tooltip="A layout file in ComfyUI's input directory. Clear the text to use it.",
                ),
                io.Int.Input(
                    "index",
                    default=0,
                    min=ALL_IMAGES,
                    max=2**31,
                    optional=True,
                    tooltip="Which of the file's images to read, counting from 0. "
                    "-1 reads them all into the list outputs.",
                ),
                io.String.Input(
                    "class_names",
                    multiline=True,
                    dynamic_prompts=False,
                    optional=True,
                    tooltip="Names for numbered classes, one per line from class 0, or a whole data.yaml. "
                    "For boxes without labels, give one phrase per line.",
                ),
                create_coordinates_input(),
                io.Boolean.Input(
                    "polygons_as_boxes",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Imports each polygon as its bounding box instead of as a mask.",
                ),
                io.Float.Input(
                    "megapixels",
                    default=0.0,
                    min=0.0,
                    max=16.0,
                    step=0.01,
                    optional=True,
                    tooltip="Scales the widths and heights outputs to this image size. 0 keeps the sizes in the file.",
                ),
                create_units_input(),
            ],
            outputs=[
                create_layout_output(),
                io.String.Output(display_name="format", tooltip="The format that was detected."),
                LayoutSocket.Output(
                    display_name="layouts",
                    is_output_list=True,
                    tooltip="Every image's layout when index is -1. Downstream nodes run once per image.",
                ),
                io.Int.Output(
                    display_name="widths",
                    is_output_list=True,
                    tooltip="Each image's width. The size defaults to 512 x 512 if the file has none.",
                ),
                io.Int.Output(
                    display_name="heights",
                    is_output_list=True,
                    tooltip="Each image's height. The size defaults to 512 x 512 if the file has none.",
                ),
                io.String.Output(
                    display_name="captions", is_output_list=True, tooltip="Each image's caption, if it has one."
                ),
                io.String.Output(
                    display_name="names",
                    is_output_list=True,
                    tooltip="Each image's file name, or a name such as layout_0 if it has none.",
                ),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, file: str | None = NO_FILE) -> bool | str:
        """Replaces ComfyUI's check that `file` is in the menu, which omits the label files of datasets."""
        try:
            if file not in (None, NO_FILE):
                _resolve_input_file(str(file))
        except LayoutError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, file: str | None = NO_FILE, **_: Any) -> int | None:
        return None if file in (None, NO_FILE) else _resolve_input_file(str(file)).stat().st_mtime_ns

    @classmethod
    def execute(
        cls,
        text: str,
        width: int = 0,
        height: int = 0,
        file: str = NO_FILE,
        index: int = 0,
        class_names: str = "",
        coordinates: str = AUTO,
        polygons_as_boxes: bool = False,
        megapixels: float = 0.0,
        units: str = AUTO,
    ) -> io.NodeOutput:
        if file != NO_FILE:
            if text.strip():
                raise LayoutError(
                    "text_and_file_conflict",
                    "`text` is not empty, and `file` is {file!r}. Clear `text`, or set `file` to {no_file}.",
                    file=file,
                    no_file=NO_FILE,
                )
            text = read_text_file(_resolve_input_file(file))
        _validate_nonempty_text(text)
        annotation_file = extract_annotations(text)
        options = parse_import_options(
            width=width,
            height=height,
            index=index,
            class_names=class_names,
            coordinates=coordinates,
            units=units,
            polygons_as_boxes=polygons_as_boxes,
        )
        result = import_images(
            annotation_file,
            options,
            megapixels=megapixels,
            check_interrupted=comfy.model_management.throw_exception_if_processing_interrupted,
        )
        left_out_warnings = [
            Message("import_image_left_out", "An image was left out. {cause}", cause=error) for error in result.errors
        ]
        warning_output = create_warning_output(truncate_messages([*left_out_warnings, *result.warnings]))
        images = result.images
        return io.NodeOutput(
            images[0].layout,
            annotation_file.format,
            [image.layout for image in images],
            [image.width for image in images],
            [image.height for image in images],
            [image.caption for image in images],
            [image.name for image in images],
            ui={"text": [result.report], "left_out": list(map(str, result.errors))} | warning_output,
        )


NODES = [LayoutControlImport]
