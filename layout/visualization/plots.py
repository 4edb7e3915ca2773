"""Images for reports: heat maps, line plots and text."""

import textwrap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..geometry.size import Size
from .font_fallback import select_font
from .overlays import create_blank_image, get_palette_color

PLOT_WIDTH = 512
PLOT_HEIGHT = 320
TEXT_COLOR = "#dee2e6"
GRID_COLOR = "#495057"
CURVE_COLOR = get_palette_color(1)


def render_heat_map(values: NDArray[np.float32], size: Size) -> Image.Image:
    """Return a heat map of non-negative 2-D `values`, scaled to their maximum."""
    grayscale = Image.fromarray((values / max(float(values.max()), 1e-30) * 255).astype(np.uint8))
    grayscale = grayscale.resize((size.width, size.height), Image.Resampling.NEAREST)
    return ImageOps.colorize(grayscale, black="#0b0b2b", white="#fff3b0", mid="#b5367a")


def render_text_image(text: str) -> Image.Image:
    """Return an image of the size of a plot, with `text` wrapped and centered."""
    image = create_blank_image(PLOT_WIDTH, PLOT_HEIGHT)
    text, font = select_font(text, 18)
    center = PLOT_WIDTH / 2, PLOT_HEIGHT / 2
    ImageDraw.Draw(image).multiline_text(
        center, textwrap.fill(text, 48), fill=TEXT_COLOR, font=font, anchor="mm", align="center"
    )
    return image


def plot_curve(values: Sequence[float], title: str, last_x: int | None = None) -> Image.Image:
    """Return a line plot of `values`. The y axis starts at 0, and the x axis runs from 1 to `last_x` or their count."""
    image = create_blank_image(PLOT_WIDTH, PLOT_HEIGHT)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    left, top, right, bottom = 64, 40, PLOT_WIDTH - 24, PLOT_HEIGHT - 32
    max_value = max(values) or 1.0

    def draw_text(x: float, y: float, text: str, anchor: str = "mm") -> None:
        draw.text((x, y), text, fill=TEXT_COLOR, font=font, anchor=anchor)

    draw_text(PLOT_WIDTH / 2, 18, title)
    for fraction in (0, 0.5, 1):
        y = bottom - fraction * (bottom - top)
        draw.line((left, y, right, y), fill=GRID_COLOR)
        draw_text(left - 8, y, f"{fraction * max_value:.3g}", anchor="rm")
    draw_text(left, bottom + 16, "1")
    draw_text(right, bottom + 16, str(last_x or len(values)))
    x_positions = np.linspace(left, right, len(values))
    points = [(x, bottom - value / max_value * (bottom - top)) for x, value in zip(x_positions, values, strict=True)]
    draw.line(points, fill=CURVE_COLOR, width=2)
    for x, y in points:
        draw.ellipse((x - 2, y - 2, x + 2, y + 2), fill=CURVE_COLOR)
    return image
