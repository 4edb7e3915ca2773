"""Draws region outlines and labels over an image."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from ..geometry.rasterization import CroppedMask, rasterize_shape
from ..regions import Bitmap, Layout, Region
from .font_fallback import select_font

type Rectangle = tuple[float, float, float, float]
"""(left, top, right, bottom) in pixels."""

PALETTE = ("#ff6b6b", "#4dabf7", "#ffd43b", "#69db7c", "#da77f2", "#ffa94d", "#3bc9db", "#f783ac")
BACKGROUND_COLOR = "#24262b"
MAX_LABEL_LENGTH = 48
LABEL_PADDING = 3


def get_palette_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def create_blank_image(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), BACKGROUND_COLOR)


def format_overlay_label(region: Region) -> str:
    lettering = " ".join(region.text.split())
    label = f'{region.phrase} "{lettering}"' if lettering else region.phrase
    return label if region.strength else f"(off) {label}"


def draw_layout(image: Image.Image, layout: Layout, fill_opacity: float = 0.0) -> Image.Image:
    bitmaps = (rasterize_shape(region.shape, image.height, image.width) for region in layout)
    return draw_bitmaps(image, bitmaps, [format_overlay_label(region) for region in layout], fill_opacity)


def draw_bitmaps(
    image: Image.Image,
    bitmaps: Iterable[Bitmap],
    labels: Sequence[str],
    fill_opacity: float = 0.0,
    colors: Sequence[str] = (),
) -> Image.Image:
    """Return `draw_cropped_masks` for bitmaps that have the size of `image`."""
    return draw_cropped_masks(
        image, [CroppedMask.from_bitmap(bitmap) for bitmap in bitmaps], labels, fill_opacity, colors
    )


def draw_cropped_masks(
    image: Image.Image,
    masks: Sequence[CroppedMask],
    labels: Sequence[str],
    fill_opacity: float,
    colors: Sequence[str] = (),
) -> Image.Image:
    """Return an RGB copy of `image` with each mask's outline and label. `colors` defaults to the palette."""
    colors = colors or [get_palette_color(index) for index in range(len(masks))]
    image = image.convert("RGB")
    outline_width = max(1, min(image.size) // 200)
    for index, mask in enumerate(masks):
        bitmap, bounds = mask.bitmap, (mask.left, mask.top, mask.right, mask.bottom)
        if fill_opacity:
            image.paste(colors[index], bounds, Image.fromarray(bitmap * np.uint8(255 * fill_opacity)))
        image.paste(colors[index], bounds, Image.fromarray(bitmap & ~_erode_bitmap(bitmap, outline_width)))
    _draw_labels(image, masks, labels, colors)
    return image


def _erode_bitmap(bitmap: Bitmap, radius: int) -> Bitmap:
    """Return `bitmap` eroded by a square of side `2 * radius + 1`.

    The kernel doubles in each iteration, which is many times faster than `scipy.ndimage.minimum_filter`.
    """
    eroded, kernel_side = np.pad(bitmap, radius), 1
    while shift := min(kernel_side, 2 * radius + 1 - kernel_side):
        eroded = eroded[shift:] & eroded[:-shift]
        eroded = eroded[:, shift:] & eroded[:, :-shift]
        kernel_side += shift
    return eroded


def _draw_labels(
    image: Image.Image, masks: Sequence[CroppedMask], labels: Sequence[str], colors: Sequence[str]
) -> None:
    """Draw each label above its mask, moved down where it would overlap an earlier label."""
    draw, font_size = ImageDraw.Draw(image), max(11, min(image.size) // 30)
    occupied: list[Rectangle] = []
    for index, (label, mask) in enumerate(zip(labels, masks, strict=True)):
        if not label:
            continue
        if len(label) > MAX_LABEL_LENGTH:
            label = label[: MAX_LABEL_LENGTH - 3] + "..."
        text, font = select_font(label, font_size)
        # Measured with an ascender and a descender, so that most labels have the same height.
        _, text_top, _, text_bottom = font.getbbox(f"Ag{text}")
        width, height = font.getlength(text) + 2 * LABEL_PADDING, text_bottom - text_top + 2 * LABEL_PADDING
        x, y = max(0, min(mask.left, image.width - width)), max(0, mask.top - height)
        while y + 2 * height < image.height and _has_overlap((x, y, x + width, y + height), occupied):
            y += height
        occupied.append((x, y, x + width, y + height))
        draw.rectangle((x, y, x + width, y + height - 1), fill=colors[index])
        draw.text((x + LABEL_PADDING, y + LABEL_PADDING - text_top), text, fill="black", font=font)


def _has_overlap(rectangle: Rectangle, others: Iterable[Rectangle]) -> bool:
    left, top, right, bottom = rectangle
    return any(
        left < other_right and other_left < right and top < other_bottom and other_top < bottom
        for other_left, other_top, other_right, other_bottom in others
    )
