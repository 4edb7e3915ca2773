"""The BoxDiff nodes."""

from typing import Any

import comfy.samplers
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from nodes import common_ksampler

from ..patches.boxdiff.apply import METHODS, apply_boxdiff
from ..patches.boxdiff.config import BoxDiffConfig
from ..patches.boxdiff.visualization import GuidanceReport
from ..patches.comfyui.notifications import is_output_connected
from .common import MODEL_TOOLTIP, PLACEMENT_CATEGORY
from .tensor_conversion import images_to_tensor

ATTENTION_OUTPUT_INDEX = 1
LOSS_OUTPUT_INDEX = 2


def _create_model_input() -> io.Input:
    return io.Model.Input("model", tooltip=MODEL_TOOLTIP)


def _create_guidance_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "method",
            list(METHODS),
            default=BoxDiffConfig.method,
            tooltip="Choose strict, which fits the regions most closely. "
            "fast is quicker and works like Layout Apply. paper is BoxDiff as published.",
        ),
        io.Float.Input(
            "step_size",
            default=BoxDiffConfig.step_size,
            min=0.0,
            max=1000.0,
            step=1.0,
            tooltip="The strength of the guidance that moves objects into their regions. 0 disables the layout. "
            "With fast and strict, the attention masks apply in full at any value above 0.",
        ),
        io.Float.Input(
            "guide_until",
            default=BoxDiffConfig.guide_until,
            min=0.0,
            max=1.0,
            step=0.05,
            tooltip="The fraction of the noise schedule that is guided. "
            "0.5 stops about halfway through a full denoise.",
        ),
        io.Boolean.Input(
            "refine",
            default=BoxDiffConfig.refine,
            advanced=True,
            tooltip="Adds refinement steps. Enable it if an object is missing. It is slow, and only affects paper.",
        ),
    ]


def _is_report_connected() -> bool:
    return is_output_connected(ATTENTION_OUTPUT_INDEX) or is_output_connected(LOSS_OUTPUT_INDEX)


class BoxDiffSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BoxDiffSampler",
            display_name="BoxDiff Sampler (tighter fit)",
            category=PLACEMENT_CATEGORY,
            description="A KSampler that guides each object into its region. It needs no extra model files.",
            search_aliases=["ksampler", "layout sampler", "regional sampler"],
            inputs=[
                _create_model_input(),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=True,
                    tooltip="The seed of the initial noise.",
                ),
                io.Int.Input(
                    "steps",
                    default=20,
                    min=1,
                    max=10000,
                    tooltip="More steps take longer, and usually give a cleaner image.",
                ),
                io.Float.Input(
                    "cfg",
                    default=8.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    round=0.01,
                    tooltip="Higher follows the prompt more closely. Very high values degrade the image.",
                ),
                io.Combo.Input(
                    "sampler_name", comfy.samplers.KSampler.SAMPLERS, tooltip="The sampler, as in KSampler."
                ),
                io.Combo.Input(
                    "scheduler", comfy.samplers.KSampler.SCHEDULERS, tooltip="The scheduler, as in KSampler."
                ),
                io.Conditioning.Input(
                    "positive", tooltip="The conditioning from Layout Text Encode, which carries the layout."
                ),
                io.Conditioning.Input("negative", tooltip="The conditioning for what to exclude from the image."),
                io.Latent.Input("latent_image", tooltip="The latent to denoise."),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="Lower keeps more of the input latent, as in img2img.",
                ),
                *_create_guidance_inputs(),
            ],
            outputs=[
                io.Latent.Output(display_name="latent"),
                io.Image.Output(
                    display_name="attention", tooltip="A heat map of the image's attention to each region's words."
                ),
                io.Image.Output(
                    display_name="loss",
                    tooltip="A plot of the layout loss at each guided step. It should decrease.",
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> bool:
        """The report is recorded only if one of its outputs is connected, so connecting one invalidates the cache."""
        return _is_report_connected()

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        latent_image: io.Latent.Type,
        method: str,
        step_size: float,
        guide_until: float,
        refine: bool,
        **ksampler_inputs: Any,
    ) -> io.NodeOutput:
        config = BoxDiffConfig(method=method, step_size=step_size, guide_until=guide_until, refine=refine)
        report = GuidanceReport()
        guided_model = apply_boxdiff(model, config, report if _is_report_connected() else None, "BoxDiff Sampler")
        (latent,) = common_ksampler(guided_model, latent=latent_image, **ksampler_inputs)
        attention_images = images_to_tensor(report.render_attention_maps())
        return io.NodeOutput(latent, attention_images, images_to_tensor([report.render_loss_plot()]))


class BoxDiffApply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BoxDiffApply",
            display_name="BoxDiff Apply (tighter fit)",
            category=PLACEMENT_CATEGORY,
            description="Adds BoxDiff to a model, for use with any sampler node. "
            "The layout comes from Layout Text Encode.",
            search_aliases=["layout guidance"],
            inputs=[_create_model_input(), *_create_guidance_inputs()],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(
        cls, model: ModelPatcher, method: str, step_size: float, guide_until: float, refine: bool
    ) -> io.NodeOutput:
        config = BoxDiffConfig(method=method, step_size=step_size, guide_until=guide_until, refine=refine)
        return io.NodeOutput(apply_boxdiff(model, config))


NODES = [BoxDiffSampler, BoxDiffApply]
