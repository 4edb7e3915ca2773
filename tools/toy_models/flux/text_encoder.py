"""Encodes captions in batches, to the same values as ComfyUI's CLIP Text Encode node."""

from functools import cache

import numpy as np
import torch
from comfy.sd1_clip import SDTokenizer
from torch import Tensor

from ..custom_node.t5 import PADDED_LENGTH, T5SmallModel, T5SmallTokenizer, load_t5_weights

END_TOKEN_ID = 1


@cache
def _get_tokenizer() -> SDTokenizer:
    return T5SmallTokenizer().t5xxl


@cache
def _tokenize_word(word: str) -> list[int]:
    """T5 splits at spaces first and the vocabulary is small, so caching by word is much faster than ComfyUI's path."""
    return _get_tokenizer().tokenizer(word)["input_ids"][:-1]


def tokenize_captions(captions: list[str]) -> Tensor:
    """Return zero-padded T5 token ids of shape (len(captions), PADDED_LENGTH)."""
    padded_ids = np.zeros((len(captions), PADDED_LENGTH), np.int64)
    for row, caption in zip(padded_ids, captions, strict=True):
        token_ids = [token_id for word in caption.split() for token_id in _tokenize_word(word)] + [END_TOKEN_ID]
        row[: len(token_ids)] = token_ids
    return torch.from_numpy(padded_ids)


class CaptionEncoder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._t5 = T5SmallModel(device).t5xxl.transformer
        self._t5.load_state_dict(load_t5_weights())

    @torch.no_grad()
    def encode_captions(self, captions: list[str]) -> Tensor:
        """Return embeddings of shape (len(captions), PADDED_LENGTH, 512)."""
        return self._t5(tokenize_captions(captions).to(self._device), None)[0]
