"""The layout data in a conditioning's extras."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from comfy.sd import VAE
from torch import Tensor

from ...layout.errors import LayoutError
from ...layout.geometry.cutouts import Cutout
from ...layout.geometry.size import Size
from ...layout.regions import Layout, Region, Shape
from ..comfyui import keys
from ..comfyui.crop_detection import attach_coordinate_grid
from ..comfyui.sampling_context import Cond

type TokenIndices = tuple[int, ...]
"""Positions in a text encoder's token sequence."""
type ConditioningEntry = list[Any]
"""ComfyUI's `[embeddings, extras]`. The embeddings are (batch, tokens, channels)."""
type Conditioning = list[ConditioningEntry]


@dataclass(frozen=True, eq=False)
class EncodedRegionalPrompt:
    """A prompt that is encoded separately from all other text."""

    conditioning: ConditioningEntry
    object_tokens: TokenIndices = ()
    """The tokens that name the object. Empty if they are unknown."""
    word_tokens: TokenIndices = ()
    """The tokens of its text: no start, end, padding or chat template tokens. Empty if they are unknown."""


@dataclass(frozen=True, eq=False)
class RegionImage:
    """A cutout that the sampler holds in a region."""

    cutout: Cutout
    silhouette: Shape
    """Replaces the region's shape in attention. The model would otherwise draw a second object in the rest of it."""
    vae: VAE
    canvas: Size
    """The image size for which the cutout was fitted."""
    end_percent: float


@dataclass(frozen=True)
class RegionConditioning:
    region: Region
    tokens: TokenIndices = ()
    """The tokens of the region's phrase in the main prompt."""
    modifier_tokens: TokenIndices = ()
    """Other tokens of the main prompt that describe its object: adjectives, and a summary such as "two circles"."""
    regional_prompt: EncodedRegionalPrompt | None = None
    """The regional prompt. On a DiT, a region without one gets its phrase as the prompt."""
    image: RegionImage | None = None


@dataclass(frozen=True)
class LayoutConditioning:
    regions: tuple[RegionConditioning, ...] = ()
    """The enabled regions."""
    word_tokens: TokenIndices = ()
    """Every token of the main prompt except start, end and padding tokens."""
    plural_expansion: "PluralExpansion | None" = None
    disabled_regions: tuple[Region, ...] = ()
    rows_per_token: int = 1
    """The embeddings' rows per token. CLIP NegPip encodes a key row and a value row."""

    @property
    def layout(self) -> Layout:
        return Layout(tuple(entry.region for entry in self.regions))

    @property
    def min_token_count(self) -> int:
        """The shortest length of the main prompt that contains every region's tokens."""
        return max((token + 1 for entry in self.regions for token in entry.tokens + entry.modifier_tokens), default=0)

    def merge_regions(self, other: "LayoutConditioning", token_offset: int = 0) -> "LayoutConditioning":
        """Return the union with `other`, whose prompt starts at `token_offset`. Plural expansions are dropped."""

        def shift_tokens(tokens: TokenIndices) -> TokenIndices:
            return tuple(token + token_offset for token in tokens)

        shifted_regions = (
            replace(entry, tokens=shift_tokens(entry.tokens), modifier_tokens=shift_tokens(entry.modifier_tokens))
            for entry in other.regions
        )
        return LayoutConditioning(
            regions=(*self.regions, *(entry for entry in shifted_regions if entry not in self.regions)),
            word_tokens=tuple(sorted({*self.word_tokens, *shift_tokens(other.word_tokens)})),
            disabled_regions=self.disabled_regions + other.disabled_regions,
            rows_per_token=max(self.rows_per_token, other.rows_per_token),
        )


@dataclass(frozen=True, eq=False)
class PluralExpansion:
    """The main prompt with its shared plurals expanded. Attention masks use it instead of the original."""

    original_embeddings: Tensor
    """The embeddings that it replaces. It does not apply if another node has replaced this tensor."""
    prompt: EncodedRegionalPrompt
    layout_conditioning: LayoutConditioning
    """The layout, with token indices into the expanded prompt."""


def attach_layout_conditioning(extras: Cond, layout_conditioning: LayoutConditioning) -> Cond:
    """Return a copy of `extras` with the layout and the coordinate grid for crop detection."""
    return attach_coordinate_grid({**extras, keys.LAYOUT: layout_conditioning})


def map_conditioning_regions(
    conditioning: Conditioning, transform: Callable[[RegionConditioning], RegionConditioning]
) -> Conditioning:
    """Return a copy of `conditioning` with `transform` applied to every region, including a plural expansion's."""

    def map_regions(layout_conditioning: LayoutConditioning) -> LayoutConditioning:
        if expansion := layout_conditioning.plural_expansion:
            expansion = replace(expansion, layout_conditioning=map_regions(expansion.layout_conditioning))
        regions = tuple(map(transform, layout_conditioning.regions))
        return replace(layout_conditioning, regions=regions, plural_expansion=expansion)

    return [
        [embeddings, {**extras, keys.LAYOUT: map_regions(extras[keys.LAYOUT])} if keys.LAYOUT in extras else extras]
        for embeddings, extras in conditioning
    ]


def get_layout_conditioning(cond: Cond) -> LayoutConditioning | None:
    """Return the layout of a sampler's cond, or None if it has none or its embeddings are all zero.

    Conditioning Zero Out keeps the extras, but its purpose is to remove the prompt.
    """
    layout_conditioning: LayoutConditioning | None = cond.get(keys.LAYOUT)
    if layout_conditioning is None or not cond["cross_attn"].any():
        return None
    token_count = cond["cross_attn"].shape[1] // layout_conditioning.rows_per_token
    if layout_conditioning.min_token_count > token_count:
        raise LayoutError(
            "conditioning_truncated",
            "A node after Layout Text Encode truncated the conditioning to {token_count} tokens, but a region's phrase "
            "ends at token {required_count}. If that node is Conditioning Average, connect the longer prompt to "
            "`conditioning_to`.",
            token_count=token_count,
            required_count=layout_conditioning.min_token_count,
        )
    return layout_conditioning
