"""A grid of captioned samples, for visual evaluation of a training run."""

import textwrap
from itertools import pairwise

import torch
from comfy.model_base import BaseModel
from PIL import Image, ImageDraw
from torch import Tensor

from ..custom_node.autoencoder import DOWNSCALE_FACTOR, ToyAutoencoder
from .dataset import DEFAULT_IMAGE_SIZE
from .model import create_velocity_function
from .renderer import convert_to_pixels
from .text_encoder import CaptionEncoder

CAPTIONS = (
    "a red circle",
    "a blue square and a yellow triangle, a pink sky and olive ground",
    "a green cross, a purple circle and a cyan square under a navy sky on beige ground",
    "two red triangles and a blue circle and a yellow cross, a grey sky and brown ground",
    "three shapes",
    "two circles on brown ground",
    "a navy sky over olive ground",
    "",
)
CFG_SCALES = (1, 1, 1, 3, 3)
STEP_COUNT = 20
LABEL_HEIGHT = 44
COLUMN_SPACING = 4


def _sample_latents(model: BaseModel, text_embeddings: Tensor, cfg_scale: float) -> Tensor:
    """Return one Euler sample per caption. `text_embeddings` has the conditional batch, then the unconditional one."""
    width, height = DEFAULT_IMAGE_SIZE
    predict_velocity = create_velocity_function(model.diffusion_model)
    sigmas = model.model_sampling.sigma(torch.linspace(1, 0, STEP_COUNT + 1)).to(text_embeddings)
    latents = torch.randn(len(CAPTIONS), 4, height // DOWNSCALE_FACTOR, width // DOWNSCALE_FACTOR).to(text_embeddings)
    for sigma, next_sigma in pairwise(sigmas):
        velocity = predict_velocity(torch.cat([latents, latents]), sigma.expand(len(text_embeddings)), text_embeddings)
        cond, uncond = velocity.chunk(2)
        latents += (next_sigma - sigma) * (uncond + cfg_scale * (cond - uncond))
    return model.process_latent_out(latents)


@torch.no_grad()
def create_sample_grid(model: BaseModel, autoencoder: ToyAutoencoder, caption_encoder: CaptionEncoder) -> Image.Image:
    """Return an image with a column for each of `CAPTIONS` and a row for each of `CFG_SCALES`."""
    width, height = DEFAULT_IMAGE_SIZE
    column_width, row_height = width + COLUMN_SPACING, height + LABEL_HEIGHT
    text_embeddings = caption_encoder.encode_captions(list(CAPTIONS) + [""] * len(CAPTIONS))
    grid = Image.new("RGB", (len(CAPTIONS) * column_width, len(CFG_SCALES) * row_height), "white")
    draw = ImageDraw.Draw(grid)
    for row, cfg_scale in enumerate(CFG_SCALES):
        images = convert_to_pixels(autoencoder.decode(_sample_latents(model, text_embeddings, cfg_scale).cpu()))
        for column, (caption, pixels) in enumerate(zip(CAPTIONS, images, strict=True)):
            left, top = column * column_width, row * row_height
            grid.paste(Image.fromarray(pixels), (left, top))
            draw.text((left + 2, top + height), textwrap.fill(f"CFG {cfg_scale}: {caption}", 46), fill="black")
    return grid
