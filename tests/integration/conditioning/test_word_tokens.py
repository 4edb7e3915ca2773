"""The word tokens of regional prompts on transformers, checked by decoding the embeddings that the model receives."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers.dit import TOKENIZERS, create_noisy_latent, get_text_encoder, get_tiny_dit, require_family
from helpers.identity_text_encoders import TARGETS, WIDTH, decode_rows, encode_token_ids, get_identity_encoder
from layout_control.layout.geometry.region_masks import FULL_IMAGE
from layout_control.layout.regions import Box, Region, build_layout
from layout_control.patches.comfyui import keys
from layout_control.patches.regional_attention.regional_prompt import create_regional_prompt
from safetensors.torch import save_file

from tools.comfyui.in_process import call_node

FAMILIES = {"Flux.2 dev": "Flux.2", "Flux.2 Klein": "Flux.2", "Lumina 2": "Z-Image"} | {
    name: "SD3" for name in TARGETS if name.startswith("SD3")
}
LONG_PROMPT = "snow " * 80 + "and a fox"
CASES = [
    # phrase, prompt, lettering, expected object, expected words
    ("a red fox", "", "", "redfox", "aredfox"),
    ("fox", "(big:1.3) 3 (fox), asleep", "", "fox", "big3fox,asleep"),
    ("user", "the image of a user", "", "user", "theimageofauser"),
    ("animal", "grey wolf", "", "greywolf", "greywolf"),
    ("dog", "cat and [5: wolf]", "", "wolf", "catandwolf"),
    ("sign", "", "sale", "sign", 'sign,withthetext"sale"'),
    ("café", "un café fermé", "", "café", "uncaféfermé"),
    ("fox", LONG_PROMPT, "", "fox", LONG_PROMPT.replace(" ", "")),
]


def encode_regions(clip, *regions):
    """Each region is (phrase, prompt, lettering)."""
    layout = build_layout(
        Region(phrase, Box(index / len(regions), 0, (index + 1) / len(regions), 1), prompt=prompt, text=lettering)
        for index, (phrase, prompt, lettering) in enumerate(regions)
    )
    return call_node("LayoutControlTextEncode", clip=clip, layout=layout, text="a meadow")[0]


@torch.inference_mode()
def prepare_prompt(family, conditioning):
    """Return the `RegionalPromptData` of a run, in which each regional prompt has passed through `extra_conds`."""
    ((embeddings, extras),) = conditioning
    model = get_tiny_dit(family).model
    noise = create_noisy_latent(family, 8, 8)
    sampling = SimpleNamespace(guider=SimpleNamespace(inner_model=model), noise=noise, latent=None, noise_mask=None)
    cond = {"model_conds": {"c_crossattn": SimpleNamespace(cond=embeddings)}}
    with (
        patch("comfy.ldm.anima.model.LLMAdapter.forward", lambda _, context, token_ids: encode_token_ids(token_ids)),
        patch.object(model.diffusion_model, "hidden_size", WIDTH, create=True),  # MiniMax then skips its refiner
    ):
        return create_regional_prompt(
            cond, extras[keys.LAYOUT], FULL_IMAGE, sampling, is_negative=False, has_prompt_per_region=True
        )


def decode_masks(name, clip, conditioning):
    """Return each region's (object, words), as lists with one text for each vocabulary."""
    prompt = prepare_prompt(FAMILIES.get(name, name), conditioning)
    rows = [row for embeddings in prompt.embeddings for row in embeddings[0]]
    return [
        tuple(decode_rows(clip, [rows[index] for index in mask.nonzero()[:, 0]]) for mask in masks)
        for masks in zip(prompt.object_token_mask, prompt.boosted_token_mask, strict=True)
    ]


@pytest.mark.parametrize("name", TARGETS)
def test_token_masks_select_phrase_and_words(name):
    require_family(name)
    clip = get_identity_encoder(name)
    vocabulary_count = 2 if name == "SD3" else 1
    actual = decode_masks(name, clip, encode_regions(clip, *(case[:3] for case in CASES)))
    assert actual == [tuple([text] * vocabulary_count for text in case[3:]) for case in CASES]


@pytest.mark.parametrize("name", ["Flux.2 dev", "Qwen-Image", "Lumina 2", "Wan", "MiniMax H3 Image"])
def test_token_masks_select_non_latin_words(name):
    require_family(name)
    clip = get_identity_encoder(name)
    conditioning = encode_regions(clip, ("狐狸", "雪地里的狐狸在睡觉", ""), ("лиса", "рыжая лиса 🦊", ""))
    assert decode_masks(name, clip, conditioning) == [(["狐狸"], ["雪地里的狐狸在睡觉"]), (["лиса"], ["рыжаялиса🦊"])]


def test_token_masks_handle_words_outside_t5_vocabulary():
    clip = get_identity_encoder("Flux.1")
    conditioning = encode_regions(clip, ("狐狸", "", ""), ("fox", "лиса бежит по снегу " * 5 + "fox", ""))
    unknown_word, (object_text, _) = decode_masks("Flux.1", clip, conditioning)
    assert (unknown_word, object_text) == ((["<unk>"], ["<unk>"]), ["fox"])


def test_token_masks_skip_embedding_that_t5_drops(tmp_path):
    save_file({"emb_params": torch.ones(3, 768)}, tmp_path / "style.safetensors")
    clip = get_identity_encoder("Chroma", str(tmp_path))
    conditioning = encode_regions(clip, ("fox", "embedding:style red fox", ""))
    assert decode_masks("Chroma", clip, conditioning) == [(["fox"], ["redfox"])]


@pytest.mark.parametrize("name", ["Flux.1", "Flux.2 dev", "Qwen-Image", "Anima"])
def test_token_masks_select_words_of_region_conditioning(name):
    clip = get_identity_encoder(name)
    conditioning = call_node(
        "LayoutControlRegionConditioning",
        conditioning=encode_regions(clip, ("fox", "", "")),
        phrase="fox",
        region_conditioning=call_node("CLIPTextEncode", clip=clip, text="a grey wolf"),
    )
    assert decode_masks(name, clip, conditioning) == [(["agreywolf"], ["agreywolf"])]


@pytest.mark.parametrize("family", TOKENIZERS)
def test_seeded_text_encoder_has_word_tokens(family):
    ((_, extras),) = encode_regions(get_text_encoder(family), ("fox", "red fox", ""))
    prompt = extras[keys.LAYOUT].regions[0].regional_prompt
    assert set() < set(prompt.object_tokens) < set(prompt.word_tokens)


def test_token_masks_of_unknown_row_arrangement_cover_prompt_and_boost_nothing():
    """The encoder returns two rows per token, as under CLIP NegPip."""
    clip = get_identity_encoder("Chroma").clone()
    encode = clip.encode_from_tokens_scheduled
    clip.encode_from_tokens_scheduled = lambda tokens: [
        [embeddings.repeat_interleave(2, 1), extras] for embeddings, extras in encode(tokens)
    ]
    prompt = prepare_prompt("Chroma", encode_regions(clip, ("fox", "red fox", "")))
    assert torch.equal(prompt.object_token_mask, prompt.regional_token_mask)
    assert not prompt.boosted_token_mask.any()
