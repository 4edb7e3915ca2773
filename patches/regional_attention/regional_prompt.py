"""A cond with a layout, prepared for one run: its embeddings, its token masks and its region masks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import comfy.sampler_helpers
import comfy.samplers
import torch
from torch import Tensor

from ...layout.errors import LayoutError
from ...layout.geometry.region_masks import FULL_IMAGE, compose_crop_boxes, dilate_thin_shapes, rasterize_region_masks
from ...layout.geometry.size import Size
from ...layout.regions import Box
from ..comfyui.sampling_context import Cond, SamplingContext
from ..conditioning.layout_conditioning import EncodedRegionalPrompt, LayoutConditioning, TokenIndices


class RegionalPromptData:
    """Token indices and masks refer to the concatenation of `embeddings`."""

    def __init__(
        self,
        cond: Cond,
        conditioning: LayoutConditioning,
        embeddings: Sequence[Tensor],
        prompt_indices: Sequence[int],
        latent_size: Size,
        *,
        crop_box: Box = FULL_IMAGE,
        is_negative: bool = False,
        token_inputs: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`embeddings` has the global prompt and then the regional prompts. `prompt_indices` has each region's index
        in it, or 0 for a region without a regional prompt."""
        self.cond, self.conditioning = cond, conditioning
        self.embeddings, self.prompt_indices = embeddings, prompt_indices
        self.layout, self.latent_size, self.crop_box = conditioning.layout, latent_size, crop_box
        self.is_negative = is_negative
        self.token_inputs = token_inputs or {}
        self.strengths = torch.tensor([region.strength for region in self.layout])
        shapes = dilate_thin_shapes([region.shape for region in self.layout], latent_size, crop_box)
        self.shapes = [
            entry.image.silhouette if entry.image else shape
            for entry, shape in zip(conditioning.regions, shapes, strict=True)
        ]
        self._prompt_offsets = [
            0,
            *accumulate(embedding.shape[1] // conditioning.rows_per_token for embedding in embeddings),
        ]

    @property
    def token_count(self) -> int:
        return self._prompt_offsets[-1]

    @property
    def global_token_count(self) -> int:
        return self._prompt_offsets[1]

    def rasterize_masks(self, grid: Size, tile_box: Box = FULL_IMAGE) -> Tensor:
        """Return boolean (regions, height, width) masks on a grid that covers `tile_box` of the latent."""
        return self.rasterize_full_image_masks(grid, compose_crop_boxes(self.crop_box, tile_box))

    def rasterize_full_image_masks(self, grid: Size, box: Box = FULL_IMAGE) -> Tensor:
        """The same for a `box` of the full image, of which the latent may be a crop."""
        return torch.from_numpy(
            rasterize_region_masks(self.shapes, [region.depth for region in self.layout], grid, box)
        )

    @cached_property
    def object_token_mask(self) -> Tensor:
        """(regions, tokens): the tokens that name each object. If they are unknown, its whole regional prompt."""
        mask = self._mask_regional_or_phrase_tokens(lambda prompt: prompt.object_tokens)
        return torch.where(mask.any(1, keepdim=True), mask, self.regional_token_mask)

    @cached_property
    def boosted_token_mask(self) -> Tensor:
        """(regions, tokens): the words of each region's regional prompt, or else its phrase."""
        return self._mask_regional_or_phrase_tokens(lambda prompt: prompt.word_tokens)

    @cached_property
    def word_mask(self) -> Tensor:
        """(tokens,): false for start, end and padding tokens."""
        mask = self.boosted_token_mask.any(0)
        mask[[index for index in self.conditioning.word_tokens if index < self.global_token_count]] = True
        return mask

    @cached_property
    def mention_mask(self) -> Tensor:
        """(regions, tokens): each region's phrase and modifiers in the global prompt."""
        return self._build_token_mask([*region.tokens, *region.modifier_tokens] for region in self.conditioning.regions)

    @cached_property
    def regional_token_mask(self) -> Tensor:
        """(regions, tokens): every token of each region's regional prompt."""
        offsets = self._prompt_offsets
        return self._build_token_mask(
            range(offsets[index], offsets[index + 1]) if index else () for index in self.prompt_indices
        )

    def _mask_regional_or_phrase_tokens(self, select_tokens: Callable[[EncodedRegionalPrompt], TokenIndices]) -> Tensor:
        indices_by_region = []
        for region, prompt_index in zip(self.conditioning.regions, self.prompt_indices, strict=True):
            indices: Sequence[int] = region.tokens
            if (prompt := region.regional_prompt) and (regional_indices := select_tokens(prompt)):
                offset = self._prompt_offsets[prompt_index] + _count_left_padding(prompt, self.embeddings[prompt_index])
                indices = [offset + index for index in regional_indices]
            indices_by_region.append(indices)
        return self._build_token_mask(indices_by_region)

    def _build_token_mask(self, indices_by_region: Iterable[Iterable[int]]) -> Tensor:
        mask = torch.zeros(len(self.layout), self.token_count)
        for region_mask, indices in zip(mask, indices_by_region, strict=True):
            region_mask[list(indices)] = 1
        return mask


def _count_left_padding(prompt: EncodedRegionalPrompt, prepared_embeddings: Tensor) -> int:
    """Return the number of rows that the model's `extra_conds` inserted before `prompt`, as Flux.2's does."""
    embeddings, _ = prompt.conditioning
    row_count: int = prepared_embeddings.shape[1] - embeddings.shape[1]
    is_left_padded = row_count > 0 and prepared_embeddings[:, row_count:].equal(embeddings.to(prepared_embeddings))
    return row_count if is_left_padded else 0


def create_regional_prompt(
    cond: Cond,
    conditioning: LayoutConditioning,
    crop_box: Box,
    sampling: SamplingContext,
    *,
    is_negative: bool,
    has_prompt_per_region: bool,
) -> RegionalPromptData:
    """With `has_prompt_per_region`, every region needs a regional prompt, and equal prompts are not shared."""
    if "area" in cond:
        raise LayoutError(
            "area_unsupported",
            "The layout's conditioning has an `area`, which crops the image that its regions refer to. "
            "Remove Set Area from it, or use Set Mask with `set_cond_area` set to `default`.",
        )
    prompts = [region.regional_prompt for region in conditioning.regions if region.regional_prompt]
    if has_prompt_per_region:
        if len(prompts) < len(conditioning.regions):
            raise LayoutError(
                "text_encoder_mismatch",
                "Layout Text Encode's `clip` is for SD or SDXL, but `model` is of another family, such as Flux. "
                "Connect this model's text encoder.",
            )
        prompt_indices = list(range(1, len(prompts) + 1))
    else:
        prompts = list(dict.fromkeys(prompts))
        prompt_indices = [
            prompts.index(region.regional_prompt) + 1 if region.regional_prompt else 0
            for region in conditioning.regions
        ]
    model_conds = [entry["model_conds"] for entry in (cond, *_encode_model_conds(prompts, sampling))]
    return RegionalPromptData(
        cond,
        conditioning,
        embeddings=[inputs["c_crossattn"].cond.to(sampling.noise.device) for inputs in model_conds],
        prompt_indices=prompt_indices,
        latent_size=Size(*sampling.noise.shape[-2:]),
        crop_box=crop_box,
        is_negative=is_negative,
        token_inputs=_concatenate_token_inputs(model_conds) if has_prompt_per_region else None,
    )


def _concatenate_token_inputs(model_conds: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Concatenate the model inputs that have one entry per text token in every prompt, such as CLIP NegPip's signs."""

    def is_per_token(inputs: dict[str, Any], key: str) -> bool:
        value = getattr(inputs.get(key), "cond", None)
        return isinstance(value, Tensor) and value.shape[:-1] == inputs["c_crossattn"].cond.shape[:-1]

    keys = [
        key
        for key in model_conds[0]
        if key != "c_crossattn" and all(is_per_token(inputs, key) for inputs in model_conds)
    ]
    return {key: torch.cat([inputs[key].cond for inputs in model_conds], 1) for key in keys}


def apply_plural_expansion(
    cond: Cond, conditioning: LayoutConditioning, sampling: SamplingContext
) -> LayoutConditioning:
    """Replace the embeddings of `cond`, this run's copy, with the expanded prompt's, and return that prompt's layout.

    Without an expansion this returns `conditioning`. SDXL's pooled embedding stays that of the user's prompt.
    """
    expansion = conditioning.plural_expansion
    if expansion is None or expansion.original_embeddings is not cond["cross_attn"]:
        return conditioning
    (expanded_cond,) = _encode_model_conds([expansion.prompt], sampling)
    cond["model_conds"] = {**cond["model_conds"], "c_crossattn": expanded_cond["model_conds"]["c_crossattn"]}
    return expansion.layout_conditioning


def _encode_model_conds(prompts: Sequence[EncodedRegionalPrompt], sampling: SamplingContext) -> list[Cond]:
    """Prepare `prompts` as ComfyUI prepares any conditioning for this model, which may pad or embed them again."""
    conds = comfy.sampler_helpers.convert_cond([prompt.conditioning for prompt in prompts])
    return list(
        comfy.samplers.encode_model_conds(
            sampling.guider.inner_model.extra_conds,
            conds,
            sampling.noise,
            sampling.noise.device,
            "positive",
            latent_image=sampling.latent,
            denoise_mask=sampling.noise_mask,
            seed=0,
        )
    )
