"""The node that compares a layout with detections."""

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io, ui
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from ..layout.evaluation.detections import parse_detections
from ..layout.evaluation.matching import (
    EXTRA_POLICIES,
    KEEP_ALL_PASSING,
    KEEP_POLICIES,
    EvaluationConfig,
    RasterCache,
    match_detections,
    select_images,
)
from ..layout.evaluation.report import draw_result, format_heading, format_report, list_findings
from ..layout.formats import split_nonempty_lines
from ..layout.geometry.size import Size
from ..layout.regions import Layout
from .common import DATASETS_CATEGORY, LayoutSocket, create_layout_input
from .list_inputs import assign_layout_indices, get_list_item
from .tensor_conversion import images_to_tensor, tensor_to_image


def _block_if_empty[Item](values: list[Item]) -> list[Item] | list[ExecutionBlocker]:
    """Replace an empty list output, on which ComfyUI fails, with a blocker that skips the downstream nodes."""
    return values or [ExecutionBlocker(None)]


class LayoutControlCheck(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        detection_types = [io.Custom(name) for name in ("BOUNDING_BOX", "JSON", "SEGS")]
        return io.Schema(
            node_id="LayoutControlCheck",
            display_name="Layout Check",
            category=DATASETS_CATEGORY,
            description="Uses an object detector's results to keep the images that follow their layout.",
            search_aliases=["best of batch", "verify layout", "filter images", "score", "iou"],
            inputs=[
                create_layout_input("The layout that the images were generated from."),
                io.Image.Input("images", tooltip="The same images that the detector was given."),
                io.MultiType.Input(
                    "boxes",
                    detection_types,
                    tooltip="The detector's result: bboxes from RT-DETR or SAM 3, data from Florence-2, or Impact "
                    "Pack's SEGS.",
                ),
                io.Combo.Input(
                    "keep",
                    list(KEEP_POLICIES),
                    default=KEEP_ALL_PASSING,
                    tooltip="For each layout, output every image that passes, the best one if it passes, or the "
                    "best one even if it fails.",
                ),
                io.Float.Input(
                    "min_iou",
                    default=EvaluationConfig().min_iou,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    tooltip="The minimum overlap (IoU) of an object with its region, where 1 is an exact fit. "
                    "Lower it to let more images pass.",
                ),
                io.Combo.Input(
                    "extra_things",
                    list(EXTRA_POLICIES),
                    default=EvaluationConfig().extra_policy,
                    tooltip="Whether an image fails when the detector finds an object that has no region. "
                    "With one dog in the layout, the default fails an image for a second dog, but not for a cat.",
                ),
                io.String.Input(
                    "skip",
                    multiline=True,
                    dynamic_prompts=False,
                    optional=True,
                    tooltip="Phrases of regions that should not be checked, one per line. They remain labels.",
                ),
                *(
                    io.String.Input(
                        name,
                        optional=True,
                        force_input=True,
                        tooltip=f"Each layout's {name}, which is output with each of its kept images.",
                    )
                    for name in ("caption", "name")
                ),
            ],
            outputs=[
                io.Image.Output(display_name="images", is_output_list=True, tooltip="The images that were kept."),
                LayoutSocket.Output(
                    display_name="layouts",
                    is_output_list=True,
                    tooltip="Each kept image's layout, with the regions moved to where the objects were found.",
                ),
                io.Float.Output(
                    display_name="scores",
                    is_output_list=True,
                    tooltip="A score from 0 to 1 for every image, kept or not.",
                ),
                io.String.Output(display_name="report", tooltip="What is missing, misplaced or extra in each image."),
                io.Image.Output(
                    display_name="verdicts", is_output_list=True, tooltip="Every image, with its result drawn on it."
                ),
                io.String.Output(
                    display_name="captions", is_output_list=True, tooltip="The caption of each kept image."
                ),
                io.String.Output(
                    display_name="names", is_output_list=True, tooltip="The name of each kept image's layout."
                ),
            ],
            is_input_list=True,
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        layout: list[Layout],
        images: list[Tensor],
        boxes: list[Any],
        keep: list[str],
        min_iou: list[float],
        extra_things: list[str],
        skip: Sequence[str] = (),
        caption: Sequence[str] = ("",),
        name: Sequence[str] = ("",),
    ) -> io.NodeOutput:
        samples = [sample for batch in images for sample in batch]
        layout_indices = assign_layout_indices(len(layout), images, "images")
        sizes = [Size(height=sample.shape[0], width=sample.shape[1]) for sample in samples]
        raster_caches = {size: RasterCache(size) for size in set(sizes)}
        config = EvaluationConfig(
            min_iou=min_iou[0], extra_policy=extra_things[0], skipped_phrases=split_nonempty_lines("\n".join(skip))
        )
        results = [
            match_detections(layout[layout_index], detections, raster_caches[size], config)
            for layout_index, detections, size in zip(
                layout_indices, parse_detections(boxes, sizes), sizes, strict=True
            )
        ]
        kept_indices = select_images(results, layout_indices, keep[0])

        annotated_images = []
        for index, result in enumerate(results):
            heading = format_heading(index, result, is_kept=index in kept_indices)
            annotated_image = draw_result(tensor_to_image(samples[index]), result, heading, raster_caches[sizes[index]])
            annotated_images.append(images_to_tensor([annotated_image]))
        report = format_report(results, kept_indices, config)
        previews = [ui.PreviewImage(image, cls=cls).values[0] for image in annotated_images]
        return io.NodeOutput(
            _block_if_empty([samples[index][None] for index in kept_indices]),
            _block_if_empty([results[index].fitted_layout for index in kept_indices]),
            [result.score for result in results],
            report,
            annotated_images,
            _block_if_empty([get_list_item(caption, layout_indices[index]) for index in kept_indices]),
            _block_if_empty([get_list_item(name, layout_indices[index]) for index in kept_indices]),
            ui={"text": [report], "images": previews, "findings": list_findings(results, config)},
        )


NODES = [LayoutControlCheck]
