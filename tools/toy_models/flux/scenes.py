"""The toy Flux's training distribution: scenes of shapes that may overlap, in front of a sky and a ground."""

import random
from dataclasses import dataclass

from ..shapes import (
    MIN_GAP,
    SceneObject,
    WidthHeight,
    compute_area,
    compute_gap,
    compute_intersection_area,
    sample_box,
    sample_kind_and_color,
)

SKY_COLORS = {"pink": (215, 160, 180), "grey": (150, 160, 172), "navy": (48, 56, 98)}
GROUND_COLORS = {"brown": (122, 76, 54), "olive": (100, 120, 64), "beige": (205, 190, 138)}
MAX_SIDE_FRACTION = {1: 0.63, 2: 0.55, 3: 0.47, 4: 0.42}
"""Of the image's shorter side, by object count."""
MAX_BOX_OCCLUSION = 0.4
"""The fraction of an object's box that the boxes in front of it may cover."""
MAX_BRIGHTNESS_OFFSET = 12
MAX_GRADIENT = 22
HORIZON_RANGE = (0.25, 0.75)
"""As fractions of the image height."""


@dataclass(frozen=True)
class BackgroundBand:
    """A sky or a ground. The numbers are 8-bit levels that are added to each channel of `color`."""

    color: str
    brightness_offset: float
    gradient: float
    """The offset at the horizon. It falls linearly to `-gradient` at the image border."""


@dataclass(frozen=True)
class Scene:
    size: WidthHeight
    sky: BackgroundBand
    ground: BackgroundBand
    horizon: int
    """In pixels from the top."""
    objects: tuple[SceneObject, ...]
    """From back to front."""


def sample_scene(rng: random.Random, image_size: WidthHeight, object_count: int) -> Scene:
    sky_color = rng.choice(list(SKY_COLORS))
    ground_color = rng.choice(list(GROUND_COLORS))
    kinds_and_colors: list[tuple[str, str]] = []
    for _ in range(object_count):
        kinds_and_colors.append(sample_kind_and_color(rng, kinds_and_colors))
    return _sample_geometry(rng, image_size, sky_color, ground_color, kinds_and_colors)


def resample_geometry(rng: random.Random, scene: Scene, image_size: WidthHeight) -> Scene:
    """Return a scene with the same caption as `scene`, but new boxes, depth order, horizon and shading."""
    shuffled_objects = rng.sample(scene.objects, len(scene.objects))
    kinds_and_colors = [(scene_object.kind, scene_object.color) for scene_object in shuffled_objects]
    return _sample_geometry(rng, image_size, scene.sky.color, scene.ground.color, kinds_and_colors)


def _sample_geometry(
    rng: random.Random,
    image_size: WidthHeight,
    sky_color: str,
    ground_color: str,
    kinds_and_colors: list[tuple[str, str]],
) -> Scene:
    _, height = image_size
    sky = _sample_band(rng, sky_color)
    ground = _sample_band(rng, ground_color)
    horizon = round(height * rng.uniform(*HORIZON_RANGE))
    return Scene(image_size, sky, ground, horizon, _sample_objects(rng, image_size, kinds_and_colors))


def _sample_band(rng: random.Random, color: str) -> BackgroundBand:
    brightness_offset = rng.uniform(-MAX_BRIGHTNESS_OFFSET, MAX_BRIGHTNESS_OFFSET)
    return BackgroundBand(color, brightness_offset, gradient=rng.uniform(0.4, 1) * MAX_GRADIENT)


def _sample_objects(
    rng: random.Random, image_size: WidthHeight, kinds_and_colors: list[tuple[str, str]]
) -> tuple[SceneObject, ...]:
    """Return objects from back to front. Each is added behind the others, by rejection sampling with restarts."""
    object_count = len(kinds_and_colors)
    if object_count == 0:
        return ()
    max_side = MAX_SIDE_FRACTION[object_count] * min(image_size)
    while True:
        objects: list[SceneObject] = []
        for _ in range(10 * object_count):
            kind, color = kinds_and_colors[len(objects)]
            candidate = SceneObject(kind, color, sample_box(rng, image_size, max_side))
            if _is_object_distinguishable(candidate, objects):
                objects.insert(0, candidate)
            if len(objects) == object_count:
                return tuple(objects)


def _is_object_distinguishable(candidate: SceneObject, front_objects: list[SceneObject]) -> bool:
    # Objects of one color would merge into one component if they touched.
    if any(
        other.color == candidate.color and compute_gap(candidate.box, other.box) < MIN_GAP for other in front_objects
    ):
        return False
    occluded_area = sum(compute_intersection_area(candidate.box, other.box) for other in front_objects)
    return occluded_area <= MAX_BOX_OCCLUSION * compute_area(candidate.box)
