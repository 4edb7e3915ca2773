"""Conversions between sigmas and timesteps from 0 to 999. Not every model's native timesteps have that range."""

import math
from bisect import bisect_left
from typing import Protocol

from torch import Tensor

MAX_TIMESTEP = 999


class ModelSampling(Protocol):
    """The methods of ComfyUI's `model_sampling` objects that the pack calls. They have no common base class."""

    def percent_to_sigma(self, percent: float) -> float: ...

    def calculate_input(self, sigma: Tensor, noise: Tensor) -> Tensor: ...


def sigma_to_timestep(model_sampling: ModelSampling, sigma: float) -> int:
    """Return the nearest timestep, on the scale that ComfyUI's `start_percent` and `end_percent` use."""
    return bisect_left(
        range(MAX_TIMESTEP), sigma, key=lambda timestep: timestep_to_sigma_threshold(model_sampling, timestep)
    )


def timestep_to_sigma_threshold(model_sampling: ModelSampling, timestep: float) -> float:
    """Return the sigma above which `sigma_to_timestep` exceeds `timestep`."""
    return float(model_sampling.percent_to_sigma(1 - (math.floor(timestep) + 0.5) / MAX_TIMESTEP))


def percent_to_sigma_threshold(model_sampling: ModelSampling, percent: float) -> float:
    """Return the sigma above which a step is in the first `percent` (0 to 1) of the noise range.

    A step that starts exactly at `percent` is excluded.
    """
    if not percent:
        return math.inf
    return float(model_sampling.percent_to_sigma(max(0, percent - 1e-3) if percent < 1 else 1))
