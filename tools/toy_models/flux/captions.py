"""Captions for the toy Flux's scenes. They name objects and background, but neither positions nor depth order."""

import random
from collections import Counter

from ..shapes import COUNT_WORDS, PLURALS
from .scenes import Scene

PLURAL_NOUNS = {**PLURALS, "shape": "shapes"}
BACKGROUND_TEMPLATES = ("{sky} and {ground}", "{sky}, {ground}", "{ground} and {sky}", "{sky} over {ground}")
PREPOSITIONAL_TEMPLATES = ("under {sky} on {ground}", "on {ground} under {sky}", "with {sky} and {ground}")


def create_caption(scene: Scene) -> str:
    """Return the canonical caption, with the objects in alphabetical order."""
    phrases = _merge_duplicate_phrases(sorted(scene_object.phrase for scene_object in scene.objects))
    return f"{' and '.join(phrases)}, {describe_background(scene)}"


def describe_background(scene: Scene) -> str:
    return f"a {scene.sky.color} sky and {scene.ground.color} ground"


def sample_caption(rng: random.Random, scene: Scene) -> str:
    """Return a caption with random wording. 10% are empty, to train the unconditional branch of CFG.

    Every other caption mentions all objects, so a background-only prompt yields no objects, as in a full-size model.
    """
    (content,) = rng.choices(["empty", "objects", "objects and background"], [10, 30, 60])
    if content == "empty":
        return ""
    if not scene.objects:
        return _sample_background_text(rng, scene)
    object_text = _sample_object_text(rng, scene)
    if content == "objects":
        return object_text
    if rng.random() < 0.5:
        return f"{object_text} {_sample_background_text(rng, scene, is_prepositional=True)}"
    clauses = [object_text, _sample_background_text(rng, scene)]
    return ", ".join(clauses if rng.random() < 0.8 else reversed(clauses))


def _merge_duplicate_phrases(phrases: list[str]) -> list[str]:
    """Return each distinct phrase with its count, such as "a circle" or "two red squares"."""
    merged_phrases = []
    for phrase, count in Counter(phrases).items():
        *adjectives, noun = phrase.split()
        merged_phrases.append(
            " ".join([COUNT_WORDS[count - 1], *adjectives, PLURAL_NOUNS[noun] if count > 1 else noun])
        )
    return merged_phrases


def _sample_object_text(rng: random.Random, scene: Scene) -> str:
    # Shuffled, so that word order does not reveal depth order.
    objects = rng.sample(scene.objects, len(scene.objects))
    (detail_level,) = rng.choices(["count", "kinds", "colors"], [6, 9, 85])
    if detail_level == "count":
        phrases = _merge_duplicate_phrases(["shape"] * len(objects))
    elif detail_level == "kinds":
        phrases = _merge_duplicate_phrases([scene_object.kind for scene_object in objects])
    else:
        phrases = [scene_object.kind if rng.random() < 0.04 else scene_object.phrase for scene_object in objects]
        phrases = _merge_duplicate_phrases(phrases) if rng.random() < 0.6 else [f"a {phrase}" for phrase in phrases]
    if rng.random() < 0.15:
        phrases = [phrase.removeprefix("a ") for phrase in phrases]
    separator, last_separator = rng.choice([(" and ", " and "), (", ", ", "), (", ", " and ")])
    if len(phrases) == 1:
        return phrases[0]
    return separator.join(phrases[:-1]) + last_separator + phrases[-1]


def _sample_background_text(rng: random.Random, scene: Scene, is_prepositional: bool = False) -> str:
    """Return text that names the sky, the ground or both. A prepositional phrase can follow the objects directly."""
    if is_prepositional:
        templates = [rng.choice(PREPOSITIONAL_TEMPLATES), "under {sky}", "on {ground}"]
    else:
        templates = [rng.choice(BACKGROUND_TEMPLATES), "{sky}", "{ground}"]
    (template,) = rng.choices(templates, [70, 15, 15])
    sky = f"{scene.sky.color} sky"
    if rng.random() < 0.7:
        sky = f"a {sky}"
    ground = f"{scene.ground.color} ground"
    if rng.random() < 0.3:
        ground = f"{'an' if ground[0] in 'aeiou' else 'a'} {ground}"
    return template.format(sky=sky, ground=ground)
