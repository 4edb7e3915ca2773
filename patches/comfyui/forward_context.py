"""The state that the pack's wrappers and hooks share during one forward pass of the model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ...layout.geometry.size import Size
from ...layout.regions import Box, Layout
from . import keys
from .masked_kv import MaskedKV
from .sampling_context import Cond
from .wrappers import Options


class SegmentPrompt(Protocol):
    """What backbones and LoRA hooks read of a prompt with a layout. `RegionalPromptData` is one."""

    layout: Layout
    strengths: Tensor
    """(regions,)"""
    embeddings: Sequence[Tensor]
    """The global prompt and then the regional prompts, each (1, tokens, channels)."""
    token_inputs: Mapping[str, Tensor]
    """Model inputs with one entry per text token, concatenated like `embeddings`."""

    @property
    def regional_token_mask(self) -> Tensor:
        """(regions, tokens): 1 on every token of a region's regional prompt."""

    @property
    def object_token_mask(self) -> Tensor:
        """(regions, tokens): 1 on the tokens that name a region's object."""


class BatchSegment(NamedTuple):
    """Consecutive samples of a batch that have the same cond and cover the same part of the latent."""

    batch_slice: slice
    cond: Cond | None
    tile_box: Box | None
    """The part of the sampler's latent that the samples cover. None if another node's tile cannot be located."""
    prompt: SegmentPrompt | None = None
    """Set only in a pass that concatenates the regional prompts."""


type MaskedKVFn = Callable[[nn.Module, Sequence[Tensor], Sequence[BatchSegment], Size], MaskedKV | None]
"""Takes a cross-attention module, the keys and optionally the values that it has just projected, their batch segments
and the layer's feature map size. Returns None if no LoRA changes them at any position."""


@dataclass
class TokenLayout:
    """The sizes of a diffusion transformer's token streams in one pass."""

    network: Any
    grid: Size
    frame_count: int
    prompt_lengths: list[int]
    model_inputs: Mapping[str, Any]
    text_offset: int = 0
    """The index of the global prompt's first token in the text stream. `add_text_locator` sets it and the next."""
    added_text_count: int = 0
    """The number of tokens that other nodes add to the text stream."""
    processed_token_counts: Counter[str] = field(default_factory=Counter)
    """By layer name, for a layer that receives its stream in several calls."""

    @property
    def text_token_count(self) -> int:
        return sum(self.prompt_lengths)

    @property
    def text_stream_length(self) -> int:
        return self.text_token_count + self.added_text_count

    @property
    def image_token_count(self) -> int:
        return self.frame_count * self.grid.height * self.grid.width


@dataclass(frozen=True)
class ForwardContext:
    """Each wrapper passes a changed copy inward. docs/architecture.md says which wrapper sets which field."""

    full_latent: Tensor | None = None
    """The sampler's latent before Set Area or a tiling node cuts it."""
    segments: Sequence[BatchSegment] = ()
    is_gradient_pass: bool = False
    """If true, regional prompts are concatenated but not masked, so the loss measures the unguided attention."""
    rows_per_token: int = 1
    """The embeddings' rows per text token. CLIP NegPip encodes a key row and a value row."""
    token_layout: TokenLayout | None = None
    """Diffusion transformers only."""
    get_masked_kv: MaskedKVFn | None = None
    """UNets only."""


EMPTY_CONTEXT = ForwardContext()


def get_forward_context(options: Options) -> ForwardContext:
    return options.get(keys.FORWARD_CONTEXT, EMPTY_CONTEXT)


def set_forward_context(options: Options, context: ForwardContext) -> Options:
    """Return a copy of the transformer options with `context`."""
    return {**options, keys.FORWARD_CONTEXT: context}


def mark_gradient_pass(model_options: Options) -> Options:
    """Return a copy of `model_options` under which every forward context has `is_gradient_pass`."""
    options = model_options["transformer_options"]
    context = replace(get_forward_context(options), is_gradient_pass=True)
    return {**model_options, "transformer_options": set_forward_context(options, context)}
