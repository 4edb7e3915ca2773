"""Converts a dataset to training batches.

Images and prompts are encoded once and cached on disk, so the VAE and the text encoder can be unloaded.
"""

import math
import random
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.sd import CLIP, VAE
from PIL import Image
from torch import Tensor

from ....layout.datasets.image_io import load_rgb_image, validate_image_file
from ....layout.datasets.reader import DatasetSample
from ....layout.errors import LayoutError, error_context, format_region_label
from ....layout.geometry.rasterization import get_bounding_box, rasterize_shape
from ....layout.geometry.region_masks import validate_region_visibility
from ....layout.messages import format_list
from ....layout.prompt.class_matching import ClassMatcher
from ....layout.regions import Layout, Mask, Shape, get_enabled_regions
from ..instance_masks import BOX_MODE, Instance
from .legacy_fingerprint import compute_image_checksum
from .tensor_cache import CacheEntry, DiskTensorCache

CAPTION_TEXT = "captions"
CLASS_NAME_TEXT = "class names"
NO_TEXT = "none"
TEXT_MODES = (CAPTION_TEXT, CLASS_NAME_TEXT, NO_TEXT)
CONDITIONING_DROPOUT = 0.1
"""The probability that a sample has an empty layout and prompt, as the negative branch of CFG has."""
IMAGE_SIDE_MULTIPLE = 64
MASK_RESOLUTION = 128

type EncodedPrompt = dict[str, Tensor | None]
"""The `cross_attn` and `pooled_output` arguments of ComfyUI's `BaseModel.extra_conds`."""


class AnnotatedImage(NamedTuple):
    path: Path
    instances: list[Instance]
    prompt: str


class TrainingSample(NamedTuple):
    latent: Tensor
    """(1, channels, height, width), on the CPU."""
    instances: list[Instance]
    encoded_prompt: EncodedPrompt


class DatasetIndex:
    """A dataset's annotations, classes and checksums: all that can be validated without encoding an image."""

    def __init__(
        self,
        samples: Iterable[DatasetSample],
        mode: str,
        text_mode: str,
        resumed_class_names: Sequence[str],
        resumed_checksums: Set[int],
    ) -> None:
        """The classes of a resumed run keep their ids. Other classes are numbered in order of first occurrence."""
        class_ids = {name: class_id for class_id, name in enumerate(resumed_class_names)}
        self.images: list[AnnotatedImage] = []
        checksums = []
        for path, layout, caption in samples:
            throw_exception_if_processing_interrupted()
            instances = [
                Instance(class_ids.setdefault(region.phrase, len(class_ids)), _convert_shape(region.shape, mode))
                for region in get_enabled_regions(layout)
            ]
            prompt = _build_prompt(path, layout, caption, text_mode)
            self.images.append(AnnotatedImage(path, instances, prompt))
            checksums.append(compute_image_checksum(path, layout, prompt, resumed_checksums))
        used_class_ids = {instance.class_id for image in self.images for instance in image.instances}
        if not used_class_ids:
            raise LayoutError(
                "training_dataset_unannotated",
                "None of the {image_count:,} images in `folder` has an annotation. Add annotations, or select "
                "another dataset.",
                image_count=len(self.images),
            )
        self.class_names_by_id = tuple(class_ids)
        self.class_names = tuple(name for name, class_id in class_ids.items() if class_id in used_class_ids)
        self.uses_captions = text_mode == CAPTION_TEXT
        self.legacy_checksums = torch.tensor(checksums)

    def validate_images(self) -> None:
        for image in self.images:
            throw_exception_if_processing_interrupted()
            validate_image_file(image.path)

    def validate_layout(self, layout: Layout) -> None:
        """Raise a `LayoutError` if LayoutDiffuse Apply would reject `layout` with an adapter for these classes."""
        validate_region_visibility(layout)
        matcher = ClassMatcher(self.class_names)
        for index, region in enumerate(layout):
            if region.strength:
                with error_context(format_region_label(index, region.phrase)):
                    self._validate_phrase(matcher, region.phrase)

    def _validate_phrase(self, matcher: ClassMatcher, phrase: str) -> None:
        try:
            matcher.find_class_id(phrase)
        except LayoutError:
            raise LayoutError(
                "training_layout_class_mismatch",
                "The phrase does not match exactly one class of the dataset, so training did not start. Rename the "
                "region, or disconnect `layout`. The dataset's classes are {class_names}.",
                class_names=format_list(sorted(self.class_names)),
            ) from None


class _CachedSample(NamedTuple):
    latent_entry: CacheEntry
    latent_shape: torch.Size
    instances: list[Instance]
    prompt: str


class EncodedDataset:
    """Encodes every image and distinct prompt into `cache`, and samples batches from it."""

    def __init__(
        self, images: Sequence[AnnotatedImage], clip: CLIP, vae: VAE, resolution: int, cache: DiskTensorCache
    ) -> None:
        self._cache = cache
        self._samples: list[_CachedSample] = []
        self._buckets: dict[torch.Size, list[_CachedSample]] = {}
        self._prompt_entries: dict[str, CacheEntry] = {}
        for image in images:
            throw_exception_if_processing_interrupted()
            latent = vae.encode(_load_pixels(image.path, resolution)).to("cpu", torch.float32, copy=True)
            sample = _CachedSample(cache.write_value(latent), latent.shape, image.instances, image.prompt)
            self._samples.append(sample)
            self._buckets.setdefault(latent.shape, []).append(sample)
        for prompt in dict.fromkeys(["", *(image.prompt for image in images)]):
            throw_exception_if_processing_interrupted()
            self._prompt_entries[prompt] = cache.write_value(_encode_prompt(clip, prompt))
        self.max_latent_shape = max(self._buckets, key=math.prod)

    def sample_batch(self, rng: random.Random, batch_size: int) -> list[TrainingSample]:
        """Return samples of one latent shape, drawn with replacement, with conditioning dropout applied."""
        bucket = self._buckets[rng.choice(self._samples).latent_shape]
        batch = []
        for sample in rng.choices(bucket, k=batch_size):
            if rng.random() < CONDITIONING_DROPOUT:
                sample = sample._replace(instances=[], prompt="")
            latent = self._cache.read_value(sample.latent_entry)
            encoded_prompt = self._cache.read_value(self._prompt_entries[sample.prompt])
            batch.append(TrainingSample(latent, sample.instances, encoded_prompt))
        return batch


def _convert_shape(shape: Shape, mode: str) -> Shape:
    """Return a mask as its bounding box in box mode, or resized to `MASK_RESOLUTION`. Other shapes are unchanged."""
    if not isinstance(shape, Mask):
        return shape
    if mode == BOX_MODE:
        return get_bounding_box(shape, shape.height, shape.width)
    return Mask.from_bitmap(rasterize_shape(shape, MASK_RESOLUTION, MASK_RESOLUTION))


def _load_pixels(path: Path, resolution: int) -> Tensor:
    """Return (1, height, width, 3) in [0, 1], with about `resolution` squared pixels.

    The image is resized and never cropped, so the regions' normalized coordinates remain valid.
    """
    image = load_rgb_image(path)
    scale = resolution / math.sqrt(image.width * image.height)
    width, height = (max(1, round(side * scale / IMAGE_SIDE_MULTIPLE)) * IMAGE_SIDE_MULTIPLE for side in image.size)
    return torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.LANCZOS)))[None] / 255


def _build_prompt(path: Path, layout: Layout, caption: str | None, text_mode: str) -> str:
    if text_mode == CAPTION_TEXT and caption is None:
        raise LayoutError(
            "training_caption_missing",
            "`text` is `captions`, but the image {file_name} has no caption. Add one, or set `text` to `class names`.",
            file_name=path.name,
        )
    class_names = ", ".join(region.phrase for region in get_enabled_regions(layout))
    return {CAPTION_TEXT: caption or "", CLASS_NAME_TEXT: class_names, NO_TEXT: ""}[text_mode]


def _encode_prompt(clip: CLIP, prompt: str) -> EncodedPrompt:
    encoded = clip.encode_from_tokens(clip.tokenize(prompt), return_dict=True)
    return {"cross_attn": encoded["cond"].cpu(), "pooled_output": encoded["pooled_output"]}
