"""The Layout Instruction node."""

from comfy_api.latest import io

from ..layout.geometry.size import Size
from ..layout.instruction import build_instruction
from .common import LAYOUTS_CATEGORY, create_size_inputs


class LayoutControlInstruction(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size_tooltip = "The input of the same name, for the Layout Editor or the empty latent."
        return io.Schema(
            node_id="LayoutControlInstruction",
            display_name="Layout Instruction",
            category=LAYOUTS_CATEGORY,
            description="Writes the prompt that makes a language model turn a sentence into a layout.",
            search_aliases=["llm", "text to layout", "generate text", "sentence"],
            inputs=[
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=True,
                    tooltip="Describe the image: its objects, where they are, and the style.",
                ),
                *create_size_inputs("The image's {} in pixels.", default=1024, step=8, optional=False),
            ],
            outputs=[
                io.String.Output(
                    display_name="prompt", tooltip="For a language model. Connect its reply to Layout Import's text."
                ),
                io.Int.Output(display_name="width", tooltip=size_tooltip),
                io.Int.Output(display_name="height", tooltip=size_tooltip),
            ],
        )

    @classmethod
    def execute(cls, text: str, width: int, height: int) -> io.NodeOutput:
        return io.NodeOutput(build_instruction(text, Size(height, width)), width, height)


NODES = [LayoutControlInstruction]
