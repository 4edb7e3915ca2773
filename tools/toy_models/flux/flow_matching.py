"""Trains the toy Flux by flow matching for a given duration, resuming from its last saved state."""

import copy
import random
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from comfy.model_base import BaseModel
from comfy.model_sampling import ModelSamplingFlux
from torch import Tensor, nn

from ..checkpoints import Stateful, load_training_state, save_training_state
from ..muon import Muon
from ..optimization import step_optimizers
from ..shapes import WidthHeight
from .dataset import IMAGE_SIZE_WEIGHTS, PRETRAINING_IMAGE_SIZE, LatentDataset
from .model import VelocityFunction, create_velocity_function

LEARNING_RATE = 3e-3
WARMUP_STEPS = 150
SIGMA_SHIFT = 4
"""Biases training toward high noise levels, which determine the count, kind and position of the objects."""
PRETRAINING_FRACTION = 0.5
"""The initial fraction of the training time that uses `PRETRAINING_IMAGE_SIZE`."""
DECAY_FRACTION = 0.6
"""The final fraction of the training time over which the learning rate decays."""
SAVE_INTERVAL_SECONDS = 60
MUON_LAYER_SUFFIXES = ("qkv", "proj", "mlp.0", "mlp.2", "linear1", "linear2", "txt_in")


def compute_flow_matching_loss(
    predict_velocity: VelocityFunction, model_sampling: ModelSamplingFlux, latents: Tensor, text_embeddings: Tensor
) -> Tensor:
    """Return the mean squared error of the predicted velocity, at sigmas that are stratified over the batch."""
    batch_size = len(latents)
    quantiles = ((torch.randperm(batch_size) + torch.rand(batch_size)) / batch_size).to(latents)
    sigmas = SIGMA_SHIFT * quantiles / (1 + (SIGMA_SHIFT - 1) * quantiles)
    noise = torch.randn_like(latents)
    noisy_latents = model_sampling.noise_scaling(sigmas, noise, latents)
    prediction = predict_velocity(noisy_latents, model_sampling.timestep(sigmas), text_embeddings)
    return F.mse_loss(prediction, noise - latents)


def _create_optimizers(transformer: nn.Module) -> list[torch.optim.Optimizer]:
    """Return Muon for the matrices of `MUON_LAYER_SUFFIXES`, and Adam for the other parameters."""
    muon_parameters: list[Tensor] = []
    adam_parameters: list[Tensor] = []
    for name, parameter in transformer.named_parameters():
        if parameter.ndim == 2 and name.removesuffix(".weight").endswith(MUON_LAYER_SUFFIXES):
            muon_parameters.append(parameter)
        else:
            adam_parameters.append(parameter)
    return [
        Muon(muon_parameters, LEARNING_RATE, weight_decay=0.03, compute_dtype=torch.bfloat16),
        torch.optim.Adam(adam_parameters, betas=(0.9, 0.99), fused=True),
    ]


class FlowMatchingTrainer:
    """Trains `model` in place and keeps an EMA of its weights. It resumes from `state_path` if that file exists."""

    def __init__(self, model: BaseModel, state_path: Path, compile_blocks: bool = False) -> None:
        self._model_sampling = model.model_sampling
        self._transformer = model.diffusion_model
        self._state_path = state_path
        self.ema_model = copy.deepcopy(self._transformer).requires_grad_(False)
        self._optimizers = _create_optimizers(self._transformer)
        self._predict_velocity = create_velocity_function(self._transformer, compile_blocks)
        self._components: list[Stateful] = [self._transformer, self.ema_model, *self._optimizers]
        self.completed_steps = 0
        self.elapsed_seconds = 0.0
        if state_path.exists():
            device = self._model_sampling.sigmas.device
            self.completed_steps, self.elapsed_seconds = load_training_state(state_path, self._components, device)

    def run_step(self, dataset: LatentDataset, batch_size: int, learning_rate: float) -> float:
        """Update the weights and their EMA on one batch, and return its loss. Warmup is applied to `learning_rate`."""
        self._transformer.zero_grad()
        latents, text_embeddings = dataset.sample_batch(batch_size)
        loss = compute_flow_matching_loss(self._predict_velocity, self._model_sampling, latents, text_embeddings)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._transformer.parameters(), 0.5, error_if_nonfinite=True)
        self.completed_steps += 1
        step_optimizers(self._optimizers, learning_rate * min(1, self.completed_steps / WARMUP_STEPS))
        with torch.no_grad():
            ema_weight = min(1, max(0.002, 20 / self.completed_steps))
            torch._foreach_lerp_([*self.ema_model.parameters()], [*self._transformer.parameters()], ema_weight)
        return loss.item()

    def run_training(
        self, datasets: dict[WidthHeight, LatentDataset], *, total_seconds: float, batch_size: int, pretrain: bool
    ) -> None:
        """Train until `total_seconds`, which includes earlier runs. Pretraining uses twice the `batch_size`."""
        torch.manual_seed(self.completed_steps)
        rng = random.Random(self.completed_steps)
        start_time = time.monotonic() - self.elapsed_seconds
        while self.elapsed_seconds < total_seconds:
            losses = []
            next_save_seconds = min(total_seconds, self.elapsed_seconds + SAVE_INTERVAL_SECONDS)
            while self.elapsed_seconds < next_save_seconds:
                progress = self.elapsed_seconds / total_seconds
                learning_rate = LEARNING_RATE * min(1, 0.01 + (1 - progress) / DECAY_FRACTION)
                (image_size,) = rng.choices(list(IMAGE_SIZE_WEIGHTS), list(IMAGE_SIZE_WEIGHTS.values()))
                if pretrain and progress < PRETRAINING_FRACTION:
                    losses.append(self.run_step(datasets[PRETRAINING_IMAGE_SIZE], 2 * batch_size, learning_rate))
                else:
                    losses.append(self.run_step(datasets[image_size], batch_size, learning_rate))
                self.elapsed_seconds = time.monotonic() - start_time
            save_training_state(self._state_path, [self.completed_steps, self.elapsed_seconds], self._components)
            mean_loss = statistics.mean(losses)
            print(f"{self.elapsed_seconds:.0f} s: step {self.completed_steps}, loss {mean_loss:.4f}", flush=True)
