"""The Layout Apply node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..patches.regional_attention.apply import apply_layout
from ..patches.regional_attention.config import RegionalAttentionConfig
from .common import CATEGORY, MODEL_TOOLTIP


class LayoutControlApply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        percent_range = {"min": 0.0, "max": 1.0, "step": 0.05}
        return io.Schema(
            node_id="LayoutControlApply",
            display_name="Layout Apply",
            category=CATEGORY,
            description="Makes a model follow the layout from Layout Text Encode, with any sampler node.",
            search_aliases=["regional prompt", "attention couple", "attention mask", "two characters"],
            inputs=[
                io.Model.Input("model", tooltip=MODEL_TOOLTIP),
                io.Float.Input(
                    "strength",
                    default=RegionalAttentionConfig.strength,
                    **percent_range,
                    optional=True,
                    tooltip="Lower lets objects spill out of their regions, and weakens the regions' own prompts. "
                    "0 turns the layout off.",
                ),
                io.Float.Input(
                    "end_percent",
                    default=RegionalAttentionConfig.end_percent,
                    **percent_range,
                    optional=True,
                    tooltip="Lower it to drop the layout earlier in sampling. "
                    "The main prompt alone then finishes the image.",
                ),
                io.Float.Input(
                    "keep_apart",
                    default=RegionalAttentionConfig.isolation_end_percent,
                    **percent_range,
                    optional=True,
                    advanced=True,
                    tooltip="How long the regions are isolated from the rest of the image at the start of sampling. "
                    "0 uses the model's default. Too much can leave seams.",
                ),
                io.Boolean.Input(
                    "background_apart",
                    default=RegionalAttentionConfig.isolate_background,
                    optional=True,
                    advanced=True,
                    tooltip="Enable it to isolate the background too while a keep_apart above 0 lasts. "
                    "It has no effect on SD and SDXL.",
                ),
                io.Float.Input(
                    "placement",
                    default=RegionalAttentionConfig.placement,
                    min=0.0,
                    max=2.0,
                    step=0.05,
                    optional=True,
                    tooltip="How strongly each object is drawn into its region in the first half of sampling. "
                    "Near 0 the regions still control appearance, but objects often miss them.",
                ),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        strength: float = RegionalAttentionConfig.strength,
        end_percent: float = RegionalAttentionConfig.end_percent,
        keep_apart: float = RegionalAttentionConfig.isolation_end_percent,
        background_apart: bool = RegionalAttentionConfig.isolate_background,
        placement: float = RegionalAttentionConfig.placement,
    ) -> io.NodeOutput:
        config = RegionalAttentionConfig(
            strength=strength,
            end_percent=end_percent,
            isolation_end_percent=keep_apart,
            isolate_background=background_apart,
            placement=placement,
        )
        return io.NodeOutput(apply_layout(model, config))


NODES = [LayoutControlApply]
