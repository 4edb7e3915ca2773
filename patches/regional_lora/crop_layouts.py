"""Lets a detailer's sampler use the model of the first pass, whose LoRAs hold the full image's layout."""

from collections.abc import Sequence
from dataclasses import replace

from ...layout.regions import CroppedRegion
from ...layout.selection import has_phrase
from ..comfyui.sampling_context import SamplingContext
from ..conditioning.layout_conditioning import get_layout_conditioning
from .spatial_weights import RegionalLoRA


def select_crop_loras(loras: Sequence[RegionalLoRA], sampling: SamplingContext) -> Sequence[RegionalLoRA]:
    """Return the LoRAs of the crop's region, on the crop's layout, or `loras` if `positive` is not for a crop.

    A LoRA that was given the crop's layout replaces those of the first pass.
    """
    for conditioning in filter(None, map(get_layout_conditioning, sampling.iter_conds())):
        layout = conditioning.layout
        if any(isinstance(region, CroppedRegion) for region in (*layout, *conditioning.disabled_regions)):
            selected = [lora for lora in loras if any(has_phrase(region, lora.phrase) for region in layout)]
            crop_loras = [lora for lora in selected if isinstance(lora.layout[0], CroppedRegion)]
            return crop_loras or [replace(lora, layout=layout) for lora in selected]
    return loras
