"""The toy UNet's training distribution: scenes of non-overlapping shapes, their images and their captions."""

import random
from collections import Counter
from dataclasses import dataclass

from PIL import Image, ImageDraw

from ..shapes import (
    COLORS,
    COUNT_WORDS,
    MIN_GAP,
    PLURALS,
    PixelBox,
    SceneObject,
    WidthHeight,
    compute_gap,
    draw_shape,
    sample_box,
    sample_kind_and_color,
)

BACKGROUNDS = {"white": (238, 238, 238), "grey": (128, 128, 128), "black": (22, 22, 22)}
MAX_SIDE = {1: 144, 2: 124, 3: 104, 4: 92}
"""In pixels, by object count."""


@dataclass(frozen=True)
class Scene:
    size: WidthHeight
    background: str
    objects: tuple[SceneObject, ...]


def sample_scene(rng: random.Random, image_size: WidthHeight, object_count: int) -> Scene:
    objects: list[SceneObject] = []
    for box in sample_disjoint_boxes(rng, image_size, object_count):
        kind, color = sample_kind_and_color(rng, [(other.kind, other.color) for other in objects])
        objects.append(SceneObject(kind, color, box))
    return Scene(image_size, rng.choice(list(BACKGROUNDS)), tuple(objects))


def sample_disjoint_boxes(rng: random.Random, image_size: WidthHeight, box_count: int) -> list[PixelBox]:
    """Return nearly square boxes at least `MIN_GAP` apart, by rejection sampling with restarts."""
    while True:
        boxes: list[PixelBox] = []
        for _ in range(10 * box_count):
            box = sample_box(rng, image_size, MAX_SIDE[box_count])
            if all(compute_gap(box, other) >= MIN_GAP for other in boxes):
                boxes.append(box)
            if len(boxes) == box_count:
                return boxes


def render_scene(scene: Scene) -> Image.Image:
    image = Image.new("RGB", scene.size, BACKGROUNDS[scene.background])
    draw = ImageDraw.Draw(image)
    for scene_object in scene.objects:
        draw_shape(draw, scene_object.kind, scene_object.box, COLORS[scene_object.color])
    return image


def create_caption(scene: Scene) -> str:
    """Return the canonical caption, which names the objects and the background but no positions."""
    counts = Counter((scene_object.color, scene_object.kind) for scene_object in scene.objects)
    phrases = [
        f"{COUNT_WORDS[count - 1]} {color} {PLURALS[kind] if count > 1 else kind}"
        for (color, kind), count in counts.items()
    ]
    return f"{' and '.join(phrases)} on a {scene.background} background"


def sample_caption(rng: random.Random, scene: Scene) -> str:
    """Return the canonical caption or a variant, which lists duplicates, uses commas, or omits colors or background."""
    if rng.random() < 0.6:
        return create_caption(scene)
    phrases = [
        f"a {scene_object.kind if rng.random() < 0.1 else scene_object.phrase}" for scene_object in scene.objects
    ]
    suffix = f" on a {scene.background} background" if rng.random() < 0.7 else ""
    separator = rng.choice([" and ", ", "])
    return separator.join(rng.sample(phrases, len(phrases))) + suffix
