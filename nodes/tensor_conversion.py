"""Conversions between ComfyUI's tensors and Pillow images or bitmaps."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..layout.regions import Bitmap


def images_to_tensor(images: Sequence[Image.Image]) -> Tensor:
    """Return an IMAGE batch: (batch, height, width, channels), from 0 to 1."""
    return torch.from_numpy(np.array(images)).float().div_(255)


def tensor_to_image(image: Tensor) -> Image.Image:
    """Return one (height, width, channels) sample of an IMAGE batch as RGB, without its alpha channel."""
    return Image.fromarray((image[..., :3].cpu() * 255).round_().clamp_(0, 255).byte().numpy())


def masks_to_bitmaps(masks: Tensor) -> list[Bitmap]:
    """Return each (height, width) mask thresholded at half of its maximum, so that a low-opacity brush also works."""
    return [(mask > max(float(mask.max()) / 2, 0.01)).cpu().numpy() for mask in masks.reshape(-1, *masks.shape[-2:])]
