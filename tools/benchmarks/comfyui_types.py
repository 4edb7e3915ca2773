"""Aliases for the socket values that ComfyUI has no class for."""

from typing import Any

from torch import Tensor

type Conditioning = list[list[Any]]
"""A list of `[embedding, options]` entries."""
type Latent = dict[str, Tensor]
"""The key "samples" has shape (batch, channels, height, width)."""
