"""The toy Flux's training set, encoded in advance. It contains no boxes, so the model is never trained on a layout."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from ..custom_node.autoencoder import ToyAutoencoder
from ..custom_node.flux import ToyFluxLatentFormat
from ..shapes import WidthHeight
from .captions import sample_caption
from .renderer import pack_scenes, render_packed_scenes
from .scenes import resample_geometry, sample_scene
from .text_encoder import CaptionEncoder

DEFAULT_IMAGE_SIZE = (256, 256)
IMAGE_SIZE_WEIGHTS = {DEFAULT_IMAGE_SIZE: 0.72, (320, 256): 0.07, (256, 320): 0.07, (384, 256): 0.07, (256, 384): 0.07}
PRETRAINING_IMAGE_SIZE = (160, 160)
"""Shapes and words are first learned at this resolution, at a third of the cost per image."""
OBJECT_COUNT_WEIGHTS = {0: 1.5, 1: 3, 2: 4, 3: 3, 4: 2}
IMAGES_PER_CAPTION = {PRETRAINING_IMAGE_SIZE: 8} | {size: 4 * weight for size, weight in IMAGE_SIZE_WEIGHTS.items()}
"""Encoding a caption takes longer than training on an image, so each caption is used for several images."""
ENCODING_BATCH_SIZE = 256 if torch.cuda.is_available() else 8


@dataclass(frozen=True)
class LatentDataset:
    latents: Tensor
    """(image_count, 4, height / 8, width / 8)."""
    text_embeddings: Tensor
    """(caption_count, tokens, 512). Latent `i` has the caption at index `i % caption_count`."""

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return float32 latents and text embeddings. Half of the latents are mirrored, which changes no caption."""
        indices = torch.randint(len(self.latents), (batch_size,), device=self.latents.device)
        first_half, second_half = self.latents[indices].float().tensor_split(2)
        latents = torch.cat([first_half, second_half.flip(-1)])
        return latents, self.text_embeddings[indices % len(self.text_embeddings)].float()


@torch.no_grad()
def create_datasets(caption_count: int, caption_encoder: CaptionEncoder) -> dict[WidthHeight, LatentDataset]:
    """Return one float16 dataset per image size, with a fixed seed. All have the same text embeddings."""
    rng = random.Random(0)
    autoencoder = ToyAutoencoder()
    latent_format = ToyFluxLatentFormat()
    object_counts = rng.choices(list(OBJECT_COUNT_WEIGHTS), list(OBJECT_COUNT_WEIGHTS.values()), k=caption_count)
    scenes = [sample_scene(rng, DEFAULT_IMAGE_SIZE, object_count) for object_count in object_counts]
    captions = [sample_caption(rng, scene) for scene in scenes]
    text_embeddings = torch.cat(
        [
            caption_encoder.encode_captions(captions[offset : offset + ENCODING_BATCH_SIZE]).half()
            for offset in range(0, caption_count, ENCODING_BATCH_SIZE)
        ]
    )
    datasets = {}
    for image_size, images_per_caption in IMAGES_PER_CAPTION.items():
        image_count = round(images_per_caption * caption_count)
        variants = [resample_geometry(rng, scenes[index % caption_count], image_size) for index in range(image_count)]
        latents = [
            latent_format.process_in(autoencoder.encode(render_packed_scenes(chunk, image_size))).half()
            for chunk in pack_scenes(variants).to(text_embeddings.device).split(ENCODING_BATCH_SIZE)
        ]
        datasets[image_size] = LatentDataset(torch.cat(latents), text_embeddings)
    return datasets
