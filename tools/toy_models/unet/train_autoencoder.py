"""Trains the autoencoder's decoder to invert its fixed encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpoints import StateDict
from ..custom_node.autoencoder import ToyAutoencoder
from ..optimization import train_one_cycle
from .dataloader import sample_batch

STEP_COUNT = 1500
BATCH_SIZE = 4
LATENT_NOISE_STD = 0.015
"""Added in training, because latents from a sampler deviate from encoded ones."""


def train_autoencoder() -> StateDict:
    torch.manual_seed(0)
    autoencoder = ToyAutoencoder()

    def compute_loss(step: int) -> Tensor:
        images, _ = sample_batch(step, BATCH_SIZE)
        latents = autoencoder.encode(images)
        reconstructions = autoencoder.decode(latents + LATENT_NOISE_STD * torch.randn_like(latents))
        return F.smooth_l1_loss(reconstructions, images, beta=0.2)

    train_one_cycle(autoencoder, compute_loss, step_count=STEP_COUNT, log_label="autoencoder")
    return dict(autoencoder.state_dict())
