"""ComfyUI's text encoders, shrunk, with weights that make each output row a binary code of its token id.

A test can therefore decode any rows of the embeddings that a model receives, whatever was trimmed or padded.
"""

import base64
import io
import json
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import comfy.sd
import pytest
import sentencepiece
import torch
import torch.nn.functional as F
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import anima, flux, krea2, lumina2, pixart_t5, qwen_image, sd3_clip, wan, z_image

BIT_COUNT = 20
WIDTH = 2 * BIT_COUNT
"""Each bit is followed by its complement, so that a code survives normalization and prompt weights."""
CLIP_FLAG = 1 << (BIT_COUNT - 1)
"""Added to the token ids of CLIP, whose rows share SD3's embeddings with T5's."""

CLIP_CONFIG = {"hidden_size": WIDTH, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 3}
T5_CONFIG = {"d_model": WIDTH, "d_ff": 8, "d_kv": 8, "num_heads": 1, "num_layers": 1}
LLM_CONFIG = {"hidden_size": WIDTH, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
LLM_NAMES = (
    "mistral3_24b",
    "qwen3_4b",
    "qwen3_06b",
    "qwen25_7b",
    "qwen3vl_4b",
    "gemma2_2b",
    "qwen3vl_8b",
    "qwen3vl_32b",
)
# An encoder whose name is missing here is built at full size.
MODEL_OPTIONS = {
    "dtype": torch.float32,
    "clip_l_model_config": CLIP_CONFIG,
    "clip_g_model_config": CLIP_CONFIG,
    **{f"{name}_model_config": LLM_CONFIG for name in LLM_NAMES},
    "t5xxl_model_config": T5_CONFIG,
    "umt5xxl_model_config": T5_CONFIG,
}
TARGETS = {
    "Flux.1": (flux.FluxTokenizer, flux.flux_clip()),
    "Flux.2 dev": (flux.Flux2Tokenizer, flux.flux2_te()),
    "Flux.2 Klein": (flux.KleinTokenizer, flux.klein_te()),
    "Chroma": (pixart_t5.PixArtTokenizer, pixart_t5.pixart_te()),
    "SD3": (sd3_clip.SD3Tokenizer, sd3_clip.sd3_clip()),
    "SD3 CLIP-L": (sd3_clip.SD3Tokenizer, sd3_clip.sd3_clip(clip_g=False, t5=False)),
    "SD3 CLIP-G": (sd3_clip.SD3Tokenizer, sd3_clip.sd3_clip(clip_l=False, t5=False)),
    "SD3 T5": (sd3_clip.SD3Tokenizer, sd3_clip.sd3_clip(clip_l=False, clip_g=False)),
    "Qwen-Image": (qwen_image.QwenImageTokenizer, qwen_image.te()),
    "Z-Image": (z_image.ZImageTokenizer, z_image.te()),
    "Lumina 2": (lumina2.LuminaTokenizer, lumina2.te()),
    "Krea 2": (krea2.Krea2Tokenizer, krea2.te()),
    "Anima": (anima.AnimaTokenizer, anima.te()),
    "Wan": (wan.WanT5Tokenizer, wan.te()),
    # These modules are imported on use, because ComfyUI 0.30 lacks them.
    "Qwen-Image 2.1": ("qwen_image21", "QwenImage21Tokenizer"),
    "MiniMax H3 Image": ("minimax", "MiniMaxH3Tokenizer"),
}


def create_tekken_vocabulary():
    """Return a vocabulary of single bytes for Mistral. The real one is part of the checkpoint."""
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    names += [*(f"<SPECIAL_{rank}>" for rank in range(len(names), 11)), "<pad>"]
    vocabulary = {
        "config": {"default_num_special_tokens": len(names), "default_vocab_size": len(names) + 256},
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(names)],
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(bytes([rank])).decode()} for rank in range(256)],
    }
    return json.dumps(vocabulary).encode()


@cache
def create_sentencepiece_model():
    """Return a small vocabulary with the special tokens of Gemma and UMT5. The real ones are in the checkpoints."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red fox in the snow"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=394,
        control_symbols=[f"<unused{token_id}>" for token_id in range(4, 108)],
        byte_fallback=True,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
    )
    return model.getvalue()


def encode_token_ids(token_ids):
    bits = (token_ids[..., None] >> torch.arange(BIT_COUNT)) % 2 * 2.0 - 1
    return torch.stack([bits, -bits], -1).flatten(-2)


@cache
@torch.inference_mode()
def get_identity_encoder(name, embedding_directory=None):
    """Return the CLIP of one of `TARGETS`. Its blocks have zero weights, so only the residual stream remains."""
    if name == "Flux.2 dev" and not find_spec("comfy.text_encoders.bpe_tokenizer"):
        pytest.skip("This ComfyUI's Mistral tokenizer is incompatible with the current transformers.")
    target = TARGETS[name]
    if isinstance(target[0], str):
        module = import_module(f"comfy.text_encoders.{target[0]}")
        target = getattr(module, target[1]), module.te()
    tokenizer_data = {"tekken_model": create_tekken_vocabulary(), "spiece_model": create_sentencepiece_model()}
    with (
        patch("comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer", torch.nn.Identity),
        patch("comfy.text_encoders.qwen3vl.Qwen3VLVisionModel", torch.nn.Identity),
    ):
        clip = comfy.sd.CLIP(
            ClipTarget(*target), embedding_directory, tokenizer_data=tokenizer_data, model_options=MODEL_OPTIONS
        )
    for key, weight in clip.cond_stage_model.state_dict().items():
        if key.endswith(("token_embedding.weight", "shared.weight", "embed_tokens.weight")):
            weight.copy_(encode_token_ids(torch.arange(len(weight)) + (CLIP_FLAG if "token_embedding" in key else 0)))
        else:
            weight.fill_(1 if "norm" in key and key.endswith(".weight") else 0)
    if name == "SD3":
        # SD3 pads CLIP's channels to the full width of T5, and concatenates the two.
        final_norm = clip.cond_stage_model.t5xxl.transformer.encoder.final_layer_norm
        final_norm.register_forward_hook(lambda module, inputs, output: F.pad(output, (0, 4096 - WIDTH)))
    return clip


def decode_rows(clip, rows):
    """Return the text of (tokens, channels) `rows`, including special tokens, for each vocabulary.

    Whitespace and parentheses are removed, because they can share a token with a word.
    """
    ids_by_vocabulary = {}
    for row in rows:
        code = row[row != 0][:WIDTH]
        token_id = sum(1 << bit for bit in range(BIT_COUNT) if code[2 * bit] > code[2 * bit + 1])
        ids_by_vocabulary.setdefault(token_id >= CLIP_FLAG, []).append(token_id % CLIP_FLAG)

    def decode_ids(is_clip, token_ids):
        names = ["clip_l"] if is_clip else ["t5xxl", "clip_t5xxl", "clip_umt5xxl", *LLM_NAMES]
        tokenizer = next(getattr(clip.tokenizer, name) for name in names if hasattr(clip.tokenizer, name))
        return re.sub(r"[\s()]", "", tokenizer.decode(token_ids, skip_special_tokens=False))

    return [decode_ids(*item) for item in ids_by_vocabulary.items()]
