"""The prompt of an edited layout does not mention the deleted regions."""

from dataclasses import replace

import pytest
from layout_control.layout.editor.region_matching import match_regions_by_phrase
from layout_control.layout.prompt.mention_removal import remove_deleted_mentions
from layout_control.layout.regions import Box, Region, build_layout

BEAR, DOG = Region("teddy bear", Box(0, 0, 0.4, 0.4)), Region("dog", Box(0.5, 0.5, 1, 1))
SECOND_DOG = Region("dog", Box(0, 0.5, 0.4, 1))


def edit_prompt(text, before, after):
    return remove_deleted_mentions(text, build_layout(before), match_regions_by_phrase(before, after))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a dog and a teddy bear on the grass", "a dog on the grass"),
        ("A fluffy brown Teddy Bear and a dog", "a dog"),
        ("masterpiece, teddy_bear, dog", "masterpiece, dog"),
        ("a dog, (teddy bear:1.3)", "a dog"),
        ("a (dog:1.2) with two teddy bears, photo", "a (dog:1.2), photo"),
        ("a dog and a teddy bear. Sunlight, the teddy bear, bokeh", "a dog. Sunlight, bokeh"),
        ("a [1: toy] and a [2: puppy] on grass", "a [1: puppy] on grass"),
        ("a teddy bear with red ears and a dog, anime", "a dog, anime"),
        ("a dog and a teddy bear wearing a hat on the grass", "a dog on the grass"),
        ("a teddy bear holding a dog", "dog"),
        ("a dog on the grass", "a dog on the grass"),
    ],
)
def test_deleted_region_is_removed_from_prompt(text, expected):
    assert edit_prompt(text, [BEAR, DOG], [DOG]) == expected


@pytest.mark.parametrize("bear", [replace(BEAR, strength=0), replace(BEAR, phrase="cat")])
def test_disabled_or_renamed_region_is_removed_from_prompt(bear):
    assert edit_prompt("a dog and a teddy bear", [BEAR, DOG], [bear, DOG]) == "a dog"


def test_moved_region_keeps_prompt():
    text = " a [1: dog],  a teddy bear "
    assert edit_prompt(text, [DOG, BEAR], [SECOND_DOG, BEAR]) == text


@pytest.mark.parametrize(
    ("text", "expected"), [("a white dog and a black dog", "a black dog"), ("two dogs, a meadow", "a meadow")]
)
def test_deleted_instance_removes_its_mention_or_the_shared_plural(text, expected):
    assert edit_prompt(text, [DOG, SECOND_DOG], [SECOND_DOG]) == expected


def test_deleted_region_removes_summary_plural():
    left, right = replace(BEAR, phrase="left woman"), replace(DOG, phrase="right woman")
    assert edit_prompt("two women on the steps", [left, right], [right]) == "on the steps"
