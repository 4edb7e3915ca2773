"""The masks and weights that the losses compare attention maps with, cached for one prompt and one run."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...layout.geometry.size import Size
from ..comfyui.instance_cache import cache_per_instance
from ..conditioning.clip_token_alignment import CHUNK_LENGTH
from ..regional_attention.regional_prompt import RegionalPromptData
from ..regional_attention.self_attention_mask import CLASSIFICATION_GRID, classify_subjects


class RegionMasks(NamedTuple):
    """A layout at one attention map size. A region's siblings share a token or a regional prompt with it."""

    inside: Tensor
    """(regions, height, width), boolean."""
    outside: Tensor
    """(regions, height, width), boolean: outside the region and all its siblings."""
    sibling_counts: Tensor
    """(regions,): the number of each region's siblings, including itself."""


class LossTargets:
    def __init__(self, prompt: RegionalPromptData, device: torch.device) -> None:
        self.prompt = prompt
        self._device = device

    @cached_property
    def strengths(self) -> Tensor:
        """(regions,)"""
        return self.prompt.strengths.to(self._device)

    @cached_property
    def object_token_mask(self) -> Tensor:
        """(regions, tokens): 1 on the tokens that name each region's object."""
        return self.prompt.object_token_mask.to(self._device)

    @cached_property
    def is_subject(self) -> Tensor:
        """(regions,): true for a foreground subject, false for scenery."""
        return classify_subjects(self.prompt.rasterize_masks(CLASSIFICATION_GRID)).is_subject.to(self._device)

    @cached_property
    def siblings(self) -> Tensor:
        """(regions, regions): 1 for siblings. A transformer has one copy of an equal prompt per region."""
        prompts = [region.regional_prompt for region in self.prompt.conditioning.regions]
        has_same_prompt = [[first is not None and first is second for second in prompts] for first in prompts]
        shares_token = self.object_token_mask @ self.object_token_mask.T > 0
        return (shares_token | torch.tensor(has_same_prompt, device=self._device)).float()

    def build_softmax_mask(self, include_padding: bool) -> Tensor:
        """Return (tokens,), true for the tokens that `sharpen_attention` normalizes over.

        The first and last token of each chunk are always excluded. Without `include_padding`, so are all non-words.
        """
        word_mask = self.prompt.word_mask
        index_in_chunk = torch.arange(self.prompt.token_count) % CHUNK_LENGTH
        mask = (index_in_chunk > 0) & (index_in_chunk < CHUNK_LENGTH - 1)
        # If one phrase has all the words, a softmax over the words alone would give it 1 at every position.
        if not include_padding and word_mask.sum() > self.prompt.object_token_mask.sum(1).max():
            mask &= word_mask
        return mask.to(self._device)

    @cache_per_instance
    def get_region_masks(self, size: Size) -> RegionMasks:
        inside = self.prompt.rasterize_masks(size).to(self._device)
        inside_any_sibling = (self.siblings @ inside.flatten(1).float()).view(inside.shape) > 0
        return RegionMasks(inside, outside=~inside_any_sibling, sibling_counts=self.siblings.sum(1))
