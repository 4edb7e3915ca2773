"""Applies and measures two latent-space textures that are absent from the toy models' training data."""

import torch
from torch import Tensor

from ..custom_node.autoencoder import ToyAutoencoder

TEXTURES = ("stripes", "dots")
DARKENING_FACTOR = 0.45
"""Multiplies an object's RGB values at the positions of a texture."""
MIN_OBJECT_SATURATION = 0.9
"""A value of the last latent channel that only objects exceed."""


def encode_textured_latents(images: Tensor, texture: str) -> Tensor:
    """Return latents in which objects are darkened in odd rows ("stripes"), or at odd rows and columns ("dots")."""
    latents = ToyAutoencoder().encode(images)
    darkened_latents = ToyAutoencoder().encode((images + 1) * DARKENING_FACTOR - 1)
    height, width = latents.shape[2:]
    pattern = (torch.arange(height) % 2 == 1)[:, None]
    if texture != "stripes":
        pattern = pattern & (torch.arange(width) % 2 == 1)
    return torch.where(pattern & (latents[:, 3:] > MIN_OBJECT_SATURATION), darkened_latents, latents)


def measure_textures(latent: Tensor, mask: Tensor) -> dict[str, float]:
    """Return each texture's strength on the objects of a (4, height, width) `latent` within a (height, width) `mask`.

    It is 1 for the result of `encode_textured_latents`, and 0 if the texture is absent or `mask` contains no object.
    """
    saturation = latent[3]
    # No texture darkens the top-left position of a 2 x 2 block.
    top_left = saturation[::2, ::2]
    is_object = (top_left > MIN_OBJECT_SATURATION) & mask[::2, ::2]
    # An object's bottom and right edges are excluded, because they would be measured as a texture.
    is_interior = is_object & is_object.roll(-1, 0) & is_object.roll(-1, 1) & is_object.roll((-1, -1), (0, 1))
    if not is_interior.any():
        return dict.fromkeys(TEXTURES, 0.0)

    def measure_darkening(row_offset: int, column_offset: int) -> float:
        ratios = saturation[row_offset::2, column_offset::2] / top_left
        return (1 - ratios)[is_interior].mean().item() / (1 - DARKENING_FACTOR)

    top_right = measure_darkening(0, 1)
    bottom_left = measure_darkening(1, 0)
    bottom_right = measure_darkening(1, 1)
    return {"stripes": bottom_left - top_right, "dots": bottom_right - bottom_left}
