"""A transformer's prompt for a gradient pass, in which each regional prompt has only its words.

Padding is most of a regional prompt: four of them are a fifth of Flux.1's tokens at 1024 px. The pass is unmasked, so
every token still attends to the global prompt's padding.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from .regional_prompt import RegionalPromptData


class UnpaddedPrompt:
    """A `SegmentPrompt`. A regional prompt whose words are unknown keeps all of its tokens."""

    def __init__(self, prompt: RegionalPromptData) -> None:
        words, regional_tokens = prompt.boosted_token_mask.bool(), prompt.regional_token_mask.bool()
        is_kept = ~(regional_tokens & ~words & words.any(1, keepdim=True)).any(0)
        kept_by_prompt = is_kept.split([embedding.shape[1] for embedding in prompt.embeddings])
        self.layout, self.strengths = prompt.layout, prompt.strengths
        self.embeddings: Sequence[Tensor] = [
            embedding[:, kept] for embedding, kept in zip(prompt.embeddings, kept_by_prompt, strict=True)
        ]
        self.token_inputs: Mapping[str, Tensor] = {key: value[:, is_kept] for key, value in prompt.token_inputs.items()}
        self.regional_token_mask = prompt.regional_token_mask[:, is_kept]
        self.object_token_mask = prompt.object_token_mask[:, is_kept]
