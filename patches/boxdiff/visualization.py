"""Collects the attention maps and losses of one run, and renders them as images."""

import math
from dataclasses import dataclass, field

from PIL import Image
from torch import Tensor

from ...layout.geometry.rasterization import rasterize_shape
from ...layout.geometry.size import Size
from ...layout.messages import Message
from ...layout.visualization.overlays import draw_bitmaps, get_palette_color
from ...layout.visualization.plots import plot_curve, render_heat_map, render_text_image
from .loss_targets import LossTargets

MIN_HEAT_MAP_SIDE = 8
MAX_HEAT_MAP_SIDE = 256
MAX_TOTAL_PIXELS = 100 * MAX_HEAT_MAP_SIDE**2
"""With more than 100 regions, the heat maps shrink to stay within this total."""
NO_RECORDED_STEPS = Message(
    "no_recorded_steps",
    "No attention maps or losses were recorded: BoxDiff records only the guided steps of an untiled run. "
    "Increase `guide_until` or `denoise`.",
)


@dataclass
class GuidanceReport:
    losses: dict[int, float] = field(default_factory=dict)
    """The batch's mean loss before each step's latent update, by step index."""
    maps: dict[LossTargets, Tensor] = field(default_factory=dict)
    """Each prompt's latest (regions, height, width) attention maps, for the first sample of the batch."""
    skip_reason: Message = NO_RECORDED_STEPS
    """Rendered in place of an image that has no data."""

    def record_maps(self, targets: LossTargets, maps: Tensor) -> None:
        self.maps[targets] = maps[0].detach().cpu()

    def render_attention_maps(self) -> list[Image.Image]:
        """Return one heat map per region, with the region's shape and phrase drawn on it in its own color."""
        region_count = sum(map(len, self.maps.values()))
        long_side = min(MAX_HEAT_MAP_SIDE, math.isqrt(MAX_TOTAL_PIXELS // max(region_count, 1)))
        images: list[Image.Image] = []
        for targets, maps in self.maps.items():
            prompt = targets.prompt
            height, width = (
                max(MIN_HEAT_MAP_SIDE, round(side * long_side / max(prompt.latent_size))) for side in prompt.latent_size
            )
            for region, shape, attention_map in zip(prompt.layout, prompt.shapes, maps, strict=True):
                heat_map = render_heat_map(attention_map.numpy(), Size(height, width))
                bitmap, color = rasterize_shape(shape, height, width), get_palette_color(len(images))
                images.append(draw_bitmaps(heat_map, [bitmap], [region.phrase], colors=[color]))
        return images or [self._render_skip_reason()]

    def render_loss_plot(self) -> Image.Image:
        if not self.losses:
            return self._render_skip_reason()
        return plot_curve(list(self.losses.values()), "Loss at each guided step")

    def _render_skip_reason(self) -> Image.Image:
        return render_text_image(str(self.skip_reason))
