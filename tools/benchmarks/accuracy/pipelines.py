"""Generates one case's image with each method of the accuracy benchmark, through the pack's nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from layout_control.layout.geometry.rasterization import get_bounding_box
from layout_control.layout.geometry.region_masks import dilate_thin_shapes, rasterize_region_masks
from layout_control.layout.regions import Region
from layout_control.nodes.tensor_conversion import tensor_to_image
from layout_control.patches.boxdiff.apply import apply_boxdiff
from layout_control.patches.boxdiff.config import BoxDiffConfig, Constraints
from layout_control.patches.layoutdiffuse.adapter import Adapter

from ...comfyui.in_process import call_node
from ..comfyui_types import Conditioning
from .baselines import Baseline, MaskedPrompt, SamplerInputs
from .metrics import Pixels
from .model_loading import ModelUnderTest
from .shape_layouts import Case, get_object_name

type PrepareFn = Callable[[Pipeline], SamplerInputs]
"""One of the `prepare_*` methods of `Pipeline`, with its options bound."""


@dataclass(frozen=True)
class Pipeline:
    model_under_test: ModelUnderTest
    case: Case
    adapter: Adapter | None = None

    def generate_image(self, prepare: PrepareFn) -> Pixels:
        model, positive = prepare(self)
        sampling = self.model_under_test.sampling
        latent = call_node(
            "KSampler",
            model=model,
            positive=positive,
            negative=self._encode_text(""),
            latent_image=call_node("EmptyLatentImage", width=self.case.width, height=self.case.height),
            seed=self.case.seed,
            steps=sampling.steps,
            cfg=sampling.cfg,
            sampler_name=sampling.sampler,
            scheduler=sampling.scheduler,
        )
        return np.array(tensor_to_image(call_node("VAEDecode", vae=self.model_under_test.vae, samples=latent)[0]))

    def prepare_unpatched(self) -> SamplerInputs:
        return SamplerInputs(self.model_under_test.model, self._encode_text(self.case.prompt))

    def prepare_layout_apply(self, **node_inputs: Any) -> SamplerInputs:
        model = call_node("LayoutControlApply", model=self.model_under_test.model, **node_inputs)
        return SamplerInputs(model, self._encode_layout())

    def prepare_boxdiff(self, method: str) -> SamplerInputs:
        model = call_node("BoxDiffApply", model=self.model_under_test.model, method=method)
        return SamplerInputs(model, self._encode_layout())

    def prepare_ablation(self, constraints: Constraints) -> SamplerInputs:
        model = apply_boxdiff(self.model_under_test.model, BoxDiffConfig(constraints=constraints))
        return SamplerInputs(model, self._encode_layout())

    def prepare_layoutdiffuse(self, boxdiff_method: str | None = None) -> SamplerInputs:
        model = call_node(
            "LayoutDiffuseApply", model=self.model_under_test.model, adapter=self.adapter, layout=self.case.layout
        )
        if boxdiff_method:
            model = call_node("BoxDiffApply", model=model, method=boxdiff_method)
        return SamplerInputs(model, self._encode_layout())

    def prepare_baseline(self, baseline: Baseline) -> SamplerInputs:
        background, regions = self._encode_masked_prompts(lambda region: f"a {get_object_name(region)}")
        return baseline.apply_nodes(self.model_under_test.model, background, regions)

    def prepare_core_conditioning(self, use_areas: bool = False) -> SamplerInputs:
        """Restrict each region's prompt with ComfyUI's Set Mask node, or with Set Area if `use_areas` is true."""
        background, regional_prompts = self._encode_masked_prompts(self.case.create_region_prompt)
        combined = _set_conditioning_mask(background)
        for region, prompt in zip(self.case.layout, regional_prompts, strict=True):
            if use_areas:
                box = get_bounding_box(region.shape, self.case.height, self.case.width)
                area = {"x": box.x0, "y": box.y0, "width": box.width, "height": box.height}
                restricted = call_node("ConditioningSetAreaPercentage", conditioning=prompt.conditioning, **area)
            else:
                restricted = _set_conditioning_mask(prompt)
            combined = call_node("ConditioningCombine", conditioning_1=combined, conditioning_2=restricted)
        return SamplerInputs(self.model_under_test.model, combined)

    def _encode_text(self, text: str) -> Conditioning:
        return call_node("CLIPTextEncode", clip=self.model_under_test.clip, text=text)

    def _encode_layout(self) -> Conditioning:
        clip = self.model_under_test.clip
        text = self.case.prompt if self.model_under_test.is_unet else self.case.background_prompt
        return call_node("LayoutControlTextEncode", clip=clip, layout=self.case.layout, text=text)[0]

    def _encode_masked_prompts(self, get_text: Callable[[Region], str]) -> tuple[MaskedPrompt, list[MaskedPrompt]]:
        """Return the background's prompt and each region's. Thin shapes are dilated, as they are for Layout Apply."""
        layout, size = self.case.layout, self.case.size
        shapes = dilate_thin_shapes([region.shape for region in layout], size)
        depths = [region.depth for region in layout]
        masks = torch.from_numpy(rasterize_region_masks(shapes, depths, size)).float()[:, None]
        regional_prompts = [
            MaskedPrompt(self._encode_text(get_text(region)), mask) for region, mask in zip(layout, masks, strict=True)
        ]
        return MaskedPrompt(self._encode_text(self.case.background_prompt), 1 - masks.amax(0)), regional_prompts


def _set_conditioning_mask(prompt: MaskedPrompt) -> Conditioning:
    return call_node("ConditioningSetMask", conditioning=prompt.conditioning, mask=prompt.mask, set_cond_area="default")
