"""The Layout Editor node."""

from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ..layout.editor.state import EditorState, validate_region_phrases
from ..layout.editor.three_way_merge import create_source_changed_warning
from ..layout.formats import ImportOptions
from ..layout.formats.batch_import import truncate_messages
from ..layout.formats.named.layout_json import serialize_layout
from ..layout.regions import Layout
from .common import (
    CATEGORY,
    LayoutSocket,
    create_layout_input,
    create_layout_output,
    create_size_inputs,
    create_warning_output,
)


class LayoutControlEditor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlEditor",
            display_name="Layout Editor",
            category=CATEGORY,
            description="Draw boxes and scribbles and name them, or correct a layout from a file or another node.",
            search_aliases=["draw boxes", "regional prompt", "bounding box", "scribble"],
            inputs=[
                *create_size_inputs("The image's {} in pixels.", step=8, optional=False),
                io.String.Input(
                    "layout",
                    default='{"version": 3, "regions": []}',
                    extra_dict={"widgetType": "LAYOUT_CONTROL_EDITOR"},
                    socketless=True,
                    tooltip="The editor's regions and caption, as layout JSON.",
                ),
                io.Image.Input("image", optional=True, tooltip="An image to show behind the regions."),
                LayoutSocket.Input(
                    "start_from", optional=True, tooltip="A layout to start from. Your edits are applied on top of it."
                ),
            ],
            outputs=[create_layout_output(), io.Int.Output(display_name="width"), io.Int.Output(display_name="height")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls, width: int, height: int, layout: str, image: Tensor | None = None, start_from: Layout | None = None
    ) -> io.NodeOutput:
        state = EditorState.parse_text(layout, ImportOptions(width=width, height=height))
        merged = state.apply_edits(start_from)
        validate_region_phrases(merged.layout)
        warnings = list(state.warnings)
        if start_from is not None and state.is_source_changed(start_from):
            warnings.append(create_source_changed_warning(start_from, merged.layout))
        warnings += truncate_messages(merged.warnings)
        # The browser learns the values of linked inputs only from this output.
        resolved_inputs: dict[str, Any] = {"canvas": [width, height]}
        if image is not None:
            resolved_inputs["backdrop"] = ui.PreviewImage(image[:1], cls=cls).as_dict()["images"]
        if start_from is not None:
            resolved_inputs["start_from"] = [serialize_layout(start_from)]
        return io.NodeOutput(merged.layout, width, height, ui=resolved_inputs | create_warning_output(warnings))


class LayoutControlFetch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlFetch",
            display_name="Layout Fetch (internal)",
            category=CATEGORY,
            description="The output node that Layout Editor's Fetch button adds to its run. Workflows do not need it.",
            inputs=[create_layout_input()],
            is_output_node=True,
            is_dev_only=True,
        )

    @classmethod
    def execute(cls, layout: Layout) -> io.NodeOutput:
        # Without an image, a job's preview is an upstream node's report, which Media Assets shows as a blank tile.
        # An image entry with no filename takes precedence, and gets no tile.
        return io.NodeOutput(ui={"images": [{}]})


NODES = [LayoutControlEditor, LayoutControlFetch]
