"""The toy models' substitute for a VAE: a fixed encoder, and a small trained decoder that restores sharp edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DOWNSCALE_FACTOR = 8
# Brightness has a low gain relative to color, so that a background is not recoverable at the highest noise level.
RGB_TO_LATENT = torch.tensor([[0.17, 0.17, 0.17], [0.8, -0.4, -0.4], [0.0, 0.7, -0.7]])
LATENT_TO_RGB = torch.linalg.inv(RGB_TO_LATENT)
SATURATION_GAIN = 0.8


class ToyAutoencoder(nn.Module):
    """Maps (batch, 3, height, width) images in [-1, 1] to (batch, 4, height / 8, width / 8) latents and back.

    The latent channels are brightness, two color axes and saturation.
    """

    def __init__(self) -> None:
        super().__init__()
        # The attribute name is a state-dict key.
        self.sharpen = nn.Sequential(
            nn.Conv2d(4, 48, 3, padding=1, padding_mode="replicate"),
            nn.SiLU(),
            nn.Conv2d(48, 96, 3, padding=1, padding_mode="replicate"),
            nn.SiLU(),
            nn.Conv2d(96, 128, 1),
            nn.SiLU(),
            nn.Conv2d(128, 3 * DOWNSCALE_FACTOR**2, 1),
            nn.PixelShuffle(DOWNSCALE_FACTOR),
        )

    def encode(self, images: Tensor) -> Tensor:
        color = torch.einsum("lc,bchw->blhw", RGB_TO_LATENT.to(images), F.avg_pool2d(images, DOWNSCALE_FACTOR))
        red, green, blue = images.split(1, dim=1)
        saturation = red.maximum(green).maximum(blue) - red.minimum(green).minimum(blue)
        return torch.cat([color, SATURATION_GAIN * F.avg_pool2d(saturation, DOWNSCALE_FACTOR)], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        coarse_rgb = torch.einsum("cl,blhw->bchw", LATENT_TO_RGB.to(latents), latents[:, :3])
        return F.interpolate(coarse_rgb, scale_factor=DOWNSCALE_FACTOR, mode="bilinear") + self.sharpen(latents)
