"""The Region LoRA node."""

import comfy.utils
import folder_paths
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..layout.regions import Layout
from ..patches.regional_lora.apply import apply_regional_lora
from .common import REGIONS_CATEGORY, create_layout_input, create_phrase_selector_input, create_warning_output
from .list_selection import record_list_item, should_skip_list_item


class LayoutControlRegionLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlRegionLoRA",
            display_name="Region LoRA",
            category=REGIONS_CATEGORY,
            description="Applies a LoRA only inside the regions that you name. Chain one for each LoRA.",
            search_aliases=["regional lora", "lora mask", "two characters", "hook lora"],
            inputs=[
                io.Model.Input("model", tooltip="Any model that Layout Apply supports."),
                create_layout_input(),
                create_phrase_selector_input(),
                io.Combo.Input(
                    "lora_name",
                    options=folder_paths.get_filename_list("loras"),
                    tooltip="A file in models/loras.",
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=-100.0,
                    max=100.0,
                    step=0.01,
                    tooltip="Higher makes the LoRA stronger inside its regions, and 0 turns it off.",
                ),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def check_lazy_status(cls, layout: Layout, **_: object) -> list[str]:
        record_list_item(layout)
        return []

    @classmethod
    def execute(
        cls, model: ModelPatcher, layout: Layout, phrase: str, lora_name: str, strength: float
    ) -> io.NodeOutput:
        if should_skip_list_item(layout, phrase):
            return io.NodeOutput(model, ui=create_warning_output([]))
        weights = comfy.utils.load_torch_file(folder_paths.get_full_path_or_raise("loras", lora_name), safe_load=True)
        model, warnings = apply_regional_lora(model, layout, phrase, lora_name, weights, strength)
        return io.NodeOutput(model, ui=create_warning_output(warnings))


NODES = [LayoutControlRegionLoRA]
