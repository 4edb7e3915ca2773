"""Trains the toy text encoder on captions alone. As in CLIP, a noun's embedding encodes its color and count."""

import random
from functools import cache

import torch
import torch.nn.functional as F
from comfy.clip_model import CLIPTextModel
from comfy.sd1_clip import SDTokenizer
from torch import Tensor

from ..checkpoints import StateDict
from ..custom_node.unet import CONTEXT_DIM, ToyClipModel
from ..optimization import train_one_cycle
from ..shapes import COLORS, COUNT_WORDS, KINDS, PLURALS
from .scenes import BACKGROUNDS, sample_caption, sample_scene

START_TOKEN = "<|startoftext|>"
END_TOKEN = "<|endoftext|>"
KIND_BY_NOUN = {kind: kind for kind in KINDS} | {plural: kind for kind, plural in PLURALS.items()}
VOCABULARY = (
    START_TOKEN,
    END_TOKEN,
    *KIND_BY_NOUN,
    *COLORS,
    *BACKGROUNDS,
    *COUNT_WORDS,
    "and",
    "on",
    ",",
    "background",
)
PLURAL_COUNT_WORDS = COUNT_WORDS[1:]
FEATURES = (START_TOKEN, END_TOKEN, "other", "adjective", *KINDS, *COLORS, *BACKGROUNDS, *PLURAL_COUNT_WORDS)
STEP_COUNT = 900
BATCH_SIZE = 24


@cache
def _get_tokenizer() -> SDTokenizer:
    return SDTokenizer()


def tokenize_captions(captions: list[str]) -> Tensor:
    """Return CLIP token ids of shape (len(captions), 77)."""
    first_chunks = [_get_tokenizer().tokenize_with_weights(caption)[0] for caption in captions]
    return torch.tensor([[token_id for token_id, _ in chunk] for chunk in first_chunks])


def _get_word_features(second_previous_word: str, previous_word: str, word: str) -> list[str]:
    """Return the `FEATURES` of `word`. A noun also has those of the color and the count that precede it."""
    if word in KIND_BY_NOUN:
        features = [KIND_BY_NOUN[word]]
        count_word = previous_word
        if previous_word in COLORS:
            features.append(previous_word)
            count_word = second_previous_word
        if count_word in PLURAL_COUNT_WORDS:
            features.append(count_word)
        return features
    if word in COLORS:
        return [word, "adjective"]
    return [word if word in (START_TOKEN, END_TOKEN, *BACKGROUNDS) else "other"]


def _compute_target_embeddings(token_ids: Tensor, feature_embeddings: Tensor) -> Tensor:
    """Return the normalized sum of each token's feature embeddings, of shape (batch, 77, CONTEXT_DIM)."""
    multi_hot = torch.zeros(*token_ids.shape, len(FEATURES)).numpy()
    for batch_index, ids in enumerate(token_ids.tolist()):
        words = ["", "", *(_get_tokenizer().inv_vocab[token_id].removesuffix("</w>") for token_id in ids)]
        for position in range(len(ids)):
            for feature in _get_word_features(*words[position : position + 3]):
                multi_hot[batch_index, position, FEATURES.index(feature)] = 1
    return F.layer_norm(torch.from_numpy(multi_hot) @ feature_embeddings, (CONTEXT_DIM,))


def _sample_shifted_caption(rng: random.Random) -> str:
    """Return a caption, or rarely none, after out-of-vocabulary words that shift it to a random token position."""
    prefix = "photo " * rng.choice([0, 0, rng.randrange(6), rng.randrange(60)])
    caption = sample_caption(rng, sample_scene(rng, (384, 384), rng.randint(1, 4)))
    return prefix + caption if rng.random() > 0.03 else prefix


def build_text_encoder() -> CLIPTextModel:
    """Return the toy text encoder with uninitialized weights."""
    return ToyClipModel(dtype=torch.float32).clip_l.transformer


def _initialize_weights(encoder: CLIPTextModel) -> None:
    for name, weight in encoder.named_parameters():
        is_norm_gain = "norm" in name and name.endswith("weight")
        weight.data.normal_(mean=1.0 if is_norm_gain else 0.0, std=0.08 if weight.ndim > 1 else 0.0)
    # Tokens outside `VOCABULARY` keep a zero embedding, so that they all encode as the same unknown word.
    embedding_table = encoder.get_input_embeddings().weight
    vocabulary_ids = tokenize_captions([" ".join(VOCABULARY)])[0]
    vocabulary_mask = torch.zeros(len(embedding_table), 1).index_fill(0, vocabulary_ids, 1)
    embedding_table.data *= vocabulary_mask
    embedding_table.register_hook(lambda gradient: gradient * vocabulary_mask)


def train_text_encoder() -> StateDict:
    torch.manual_seed(0)
    rng = random.Random(0)
    encoder = build_text_encoder().requires_grad_(True)
    _initialize_weights(encoder)
    feature_embeddings = torch.nn.init.orthogonal_(torch.empty(len(FEATURES), CONTEXT_DIM))

    def compute_loss(step: int) -> Tensor:
        token_ids = tokenize_captions([_sample_shifted_caption(rng) for _ in range(BATCH_SIZE)])
        targets = _compute_target_embeddings(token_ids, feature_embeddings)
        # ComfyUI's CLIP adds residuals in place, so the backward pass needs copies of the saved tensors.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            token_losses = (encoder(token_ids)[0] - targets).square().mean(-1)
        padding_id = token_ids[0, -1]
        return token_losses[token_ids != padding_id].mean() + 0.2 * token_losses.mean()

    train_one_cycle(encoder, compute_loss, step_count=STEP_COUNT, log_label="text encoder", fused=True)
    return dict(encoder.state_dict())
