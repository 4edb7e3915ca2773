"""The Layout Fit node."""

from comfy_api.latest import io

from ..layout.geometry.fitting import fit_layout
from ..layout.geometry.size import Size
from ..layout.limits import MAX_CANVAS_SIDE
from ..layout.regions import Layout
from .common import LAYOUTS_CATEGORY, create_layout_input, create_layout_output, create_size_inputs


class LayoutControlFit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlFit",
            display_name="Layout Fit",
            category=LAYOUTS_CATEGORY,
            description="Adapts a layout to another aspect ratio. Objects keep their shape, and scenery stretches.",
            search_aliases=["resize layout", "aspect ratio", "reframe"],
            inputs=[
                create_layout_input(),
                *(
                    io.Int.Input(
                        f"source_{name}",
                        default=1024,
                        min=1,
                        max=MAX_CANVAS_SIDE,
                        tooltip=f"The {name} of the canvas that the layout was drawn on.",
                    )
                    for name in ("width", "height")
                ),
                *create_size_inputs("The new canvas's {}.", default=1024, optional=False),
            ],
            outputs=[create_layout_output()],
        )

    @classmethod
    def execute(cls, layout: Layout, source_width: int, source_height: int, width: int, height: int) -> io.NodeOutput:
        return io.NodeOutput(fit_layout(layout, Size(source_height, source_width), Size(height, width)))


NODES = [LayoutControlFit]
