"""Draws the first images of each benchmark row as a labeled grid."""

from collections.abc import Iterable, Mapping
from itertools import islice

from layout_control.layout.evaluation.matching import IN_PLACE
from layout_control.layout.evaluation.report import COLORS
from layout_control.layout.geometry.rasterization import CroppedMask, rasterize_shape
from layout_control.layout.visualization.overlays import create_blank_image, draw_cropped_masks
from PIL import Image, ImageDraw, ImageFont

from .metrics import Trial

MAX_COLUMNS = 8
# In pixels.
TILE_SIDE = 260
TILE_GAP = 4
LABEL_WIDTH = 150


def draw_outcomes(trial: Trial) -> Image.Image:
    """Return the trial's image, with each region outlined in Layout Check's color for its outcome."""
    layout = trial.case.layout
    height, width = trial.pixels.shape[:2]
    outcomes = [match.outcome for match in trial.evaluation.matches]
    masks = [CroppedMask.from_bitmap(rasterize_shape(region.shape, height, width)) for region in layout]
    labels = [
        region.phrase if outcome == IN_PLACE else f"{outcome}: {region.phrase}"
        for region, outcome in zip(layout, outcomes, strict=True)
    ]
    colors = [COLORS[outcome] for outcome in outcomes]
    return draw_cropped_masks(Image.fromarray(trial.pixels), masks, labels, 0.0, colors)


def create_image_grid(images_by_row: Mapping[str, Iterable[Image.Image]]) -> Image.Image:
    """Consume at most `MAX_COLUMNS` images of each row, and downscale them in place."""
    tiles_by_row = {row: list(islice(images, MAX_COLUMNS)) for row, images in images_by_row.items()}
    column_count = max(len(tiles) for tiles in tiles_by_row.values())
    grid = create_blank_image(LABEL_WIDTH + column_count * TILE_SIDE, len(tiles_by_row) * TILE_SIDE)
    font = ImageFont.load_default(15)
    for row_index, (row, tiles) in enumerate(tiles_by_row.items()):
        top = row_index * TILE_SIDE
        ImageDraw.Draw(grid).text((8, top + TILE_SIDE / 2), row, fill="white", font=font, anchor="lm")
        for column_index, tile in enumerate(tiles):
            tile.thumbnail((TILE_SIDE - TILE_GAP, TILE_SIDE - TILE_GAP))
            grid.paste(tile, (LABEL_WIDTH + column_index * TILE_SIDE, top))
    return grid
