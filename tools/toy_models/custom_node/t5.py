"""The toy Flux's text encoder: the pretrained T5-small, substituted for Flux.1's T5-XXL."""

from functools import partial
from typing import Any

import comfy.sd1_clip
import huggingface_hub
import torch
from comfy.text_encoders.sd3_clip import T5XXLModel, T5XXLTokenizer
from safetensors import safe_open
from torch import Tensor

T5_REPOSITORY_ID = "google-t5/t5-small"
T5_HIDDEN_SIZE = 512
T5_CONFIG = {
    "d_model": T5_HIDDEN_SIZE,
    "d_ff": 2048,
    "num_heads": 8,
    "num_layers": 6,
    "dense_act_fn": "relu",
    "is_gated_act": False,
}
PADDED_LENGTH = 40
POOLED_DIM = 64


def load_t5_weights() -> dict[str, Tensor]:
    """Return the float32 weights of T5-small's encoder. The first call downloads them to the Hugging Face cache."""
    with safe_open(huggingface_hub.hf_hub_download(T5_REPOSITORY_ID, "model.safetensors"), "pt") as weights_file:
        keys = weights_file.keys()
        return {key: weights_file.get_tensor(key).float() for key in keys if key.startswith(("encoder.", "shared."))}


class T5SmallTokenizer(comfy.sd1_clip.SD1Tokenizer):
    def __init__(
        self, embedding_directory: list[str] | None = None, tokenizer_data: dict[str, Any] | None = None
    ) -> None:
        tokenizer_factory = partial(T5XXLTokenizer, min_length=PADDED_LENGTH)
        super().__init__(embedding_directory, tokenizer_data or {}, name="t5xxl", tokenizer=tokenizer_factory)


class T5SmallModel(comfy.sd1_clip.SD1ClipModel):
    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        model_options: dict[str, Any] | None = None,
    ) -> None:
        options = {**(model_options or {}), "t5xxl_model_config": T5_CONFIG}
        # `dtype` is ignored, so that embeddings have the same float32 values as in training.
        super().__init__(device, torch.float32, options, name="t5xxl", clip_model=T5XXLModel)

    def encode_token_weights(self, token_weight_pairs: dict[str, list[Any]]) -> tuple[Tensor, Tensor]:
        """Return the (1, tokens, 512) embeddings, and zeros for the pooled output."""
        embeddings, _ = super().encode_token_weights(token_weight_pairs)
        return embeddings, embeddings.new_zeros(1, POOLED_DIM)
