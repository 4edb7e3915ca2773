"""Seeded batches of images and captions. They contain no boxes, so the toy UNet is never trained on a layout."""

import random

import numpy as np
import torch
from torch import Tensor

from .scenes import render_scene, sample_caption, sample_scene

IMAGE_SIZE_WEIGHTS = {(256, 256): 16, (320, 256): 1, (256, 320): 1, (384, 256): 1, (256, 384): 1}
OBJECT_COUNT_WEIGHTS = {1: 3, 2: 5, 3: 2, 4: 2}


def sample_batch(seed: int, batch_size: int) -> tuple[Tensor, list[str]]:
    """Return (batch_size, 3, height, width) images in [-1, 1], and their captions."""
    rng = random.Random(seed)
    (image_size,) = rng.choices(list(IMAGE_SIZE_WEIGHTS), list(IMAGE_SIZE_WEIGHTS.values()))
    object_counts = rng.choices(list(OBJECT_COUNT_WEIGHTS), list(OBJECT_COUNT_WEIGHTS.values()), k=batch_size)
    scenes = [sample_scene(rng, image_size, object_count) for object_count in object_counts]
    pixels = torch.from_numpy(np.stack([np.asarray(render_scene(scene)) for scene in scenes]))
    return pixels.movedim(-1, 1).float().div_(127.5).sub_(1), [sample_caption(rng, scene) for scene in scenes]
