"""The node that appends images and their labels to a dataset."""

from pathlib import Path

import folder_paths
from comfy_api.latest import io, ui
from torch import Tensor

from ..layout.datasets.writer import append_images
from ..layout.errors import LayoutError
from ..layout.formats import parse_class_names
from ..layout.messages import Message
from ..layout.regions import Layout
from .common import DATASETS_CATEGORY, create_layout_input, create_unique_fingerprint, resolve_safe_path
from .tensor_conversion import tensor_to_image


class LayoutControlSaveDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlSaveDataset",
            display_name="Layout Save Dataset",
            category=DATASETS_CATEGORY,
            description="Adds images and their labels to a dataset directory, in both COCO and YOLO format.",
            search_aliases=["save coco", "save yolo", "export annotations", "synthetic data"],
            inputs=[
                create_layout_input("The regions to save as labels, best taken from Layout Check."),
                io.Image.Input("images", tooltip="The images to save. Every image in a batch gets the same labels."),
                io.String.Input(
                    "folder", default="dataset", tooltip="The dataset's directory, inside ComfyUI's output directory."
                ),
                io.String.Input(
                    "source",
                    default="",
                    optional=True,
                    tooltip="A name for the layout. It is stored in each image's file name and COCO entry.",
                ),
                io.Int.Input(
                    "limit",
                    default=0,
                    min=0,
                    max=2**31,
                    optional=True,
                    tooltip="Stop saving once the dataset has this many images from this source. 0 means no limit.",
                ),
                io.String.Input(
                    "caption",
                    optional=True,
                    force_input=True,
                    tooltip="A caption to save with each image, in place of the layout's.",
                ),
                io.String.Input(
                    "class_names",
                    multiline=True,
                    dynamic_prompts=False,
                    optional=True,
                    tooltip="Sets the class ids. "
                    "Give one name per line, starting with class 0, or paste a whole data.yaml.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_inputs: object) -> float:
        """Disable caching: the result depends on the directory, which the user can change between runs."""
        return create_unique_fingerprint()

    @classmethod
    def execute(
        cls,
        layout: Layout,
        images: Tensor,
        folder: str,
        source: str = "",
        limit: int = 0,
        caption: str = "",
        class_names: str = "",
    ) -> io.NodeOutput:
        output_directory = Path(folder_paths.get_output_directory()).resolve()
        dataset_directory = resolve_safe_path(output_directory, folder.strip()).resolve()
        if dataset_directory == output_directory:
            raise LayoutError(
                "dataset_directory_empty",
                "`folder` is {folder!r}, which is ComfyUI's output directory itself. Set it to a subdirectory name.",
                folder=folder,
            )
        result = append_images(
            dataset_directory,
            list(map(tensor_to_image, images)),
            layout,
            caption=caption,
            source=source,
            limit=limit,
            class_names=parse_class_names(class_names).names,
        )
        files = result.existing_files + result.files
        lines = list(map(str, result.warnings))
        lines += [f"Already saved, so its labels were not changed: {file}" for file in result.existing_files]
        lines += [f"Saved {file}" for file in result.files]
        if len(files) < len(images):
            notice = Message(
                "dataset_source_limit_reached",
                "Not saved: `limit` is {limit}, and the dataset already has that many images from this `source`.",
                limit=limit,
            )
            lines.append(str(notice))
        paths = [(dataset_directory / file).relative_to(output_directory) for file in files]
        previews = [ui.SavedResult(path.name, path.parent.as_posix(), io.FolderType.output) for path in paths]
        return io.NodeOutput(ui={"text": lines, "images": previews, "of_source": [result.source_image_count]})


NODES = [LayoutControlSaveDataset]
