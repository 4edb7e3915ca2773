"""Identifies the inputs of a training run, so that it is resumed only with the same inputs."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ....layout.messages import Message, format_list
from ...models.unet.introspection import get_context_dim, list_spatial_transformers
from ..adapter import CLASS_EMBEDDING_KEY, Adapter
from . import legacy_fingerprint
from .config import TrainingConfig
from .dataset import DatasetIndex
from .dataset_fingerprint import (
    DatasetChanges,
    compare_dataset_fingerprints,
    compute_dataset_fingerprint,
    compute_label_table,
    ignore_rounding_errors,
)
from .model_fingerprint import compare_model_fingerprints, compute_unet_fingerprint, describe_changed_part

INITIAL_WEIGHTS_CHECKSUM_KEY = "weights to start from"
IMAGES_KEY = "images"
LABELS_KEY = "labels"
LEGACY_LORA_CHECKSUM_KEY = "LoRAs"
LEGACY_MODEL_KEY = "model"
LEGACY_IMAGES_KEY = "pictures"


class RunFingerprint(NamedTuple):
    """`.resume` files store the keys of `settings` and `tensors`. An older file lacks some, which are not compared."""

    context_dim: int
    mode: str
    task_prompts: str
    class_names: Sequence[str]
    settings: dict[str, str | float]
    tensors: dict[str, Tensor]


class FingerprintDifferences(tuple[Message, ...]):
    """A sequence of messages that can be one field of another message."""

    def __str__(self) -> str:
        return " ".join(map(str, self))


def compute_run_fingerprint(
    model: ModelPatcher, config: TrainingConfig, dataset_index: DatasetIndex, initial_adapter: Adapter | None
) -> RunFingerprint:
    """`steps` and `save_every` are excluded, because they may change when a run is resumed."""
    return RunFingerprint(
        context_dim=get_context_dim(list_spatial_transformers(model)),
        mode=config.mode,
        task_prompts=config.task_prompts,
        class_names=dataset_index.class_names,
        settings={
            "text": config.text,
            "resolution": config.resolution,
            "batch_size": config.batch_size,
            "learning_rate": config.learning_rate,
            "seed": config.seed,
            LEGACY_LORA_CHECKSUM_KEY: legacy_fingerprint.compute_lora_checksum(model),
            INITIAL_WEIGHTS_CHECKSUM_KEY: _compute_adapter_checksum(initial_adapter) if initial_adapter else 0,
        },
        tensors={
            **compute_unet_fingerprint(model),
            IMAGES_KEY: compute_dataset_fingerprint(dataset_index),
            LABELS_KEY: compute_label_table(dataset_index),
            LEGACY_MODEL_KEY: legacy_fingerprint.sample_model_weights(model),
            LEGACY_IMAGES_KEY: dataset_index.legacy_checksums,
        },
    )


def _compute_adapter_checksum(adapter: Adapter) -> int:
    return zlib.crc32(adapter.weights[CLASS_EMBEDDING_KEY].float().numpy().tobytes())


def find_dataset_changes(saved: RunFingerprint, current: RunFingerprint, paths: Sequence[Path]) -> DatasetChanges:
    """`paths` are the current images. A legacy checksum cannot tell a modified image from one removed and one added."""
    if LABELS_KEY in saved.tensors:
        images = ignore_rounding_errors(
            saved.tensors[IMAGES_KEY],
            current.tensors[IMAGES_KEY],
            saved.tensors[LABELS_KEY],
            current.tensors[LABELS_KEY],
        )
        return compare_dataset_fingerprints(saved.tensors[IMAGES_KEY], images, paths)
    checksums = set(current.tensors[LEGACY_IMAGES_KEY].tolist())
    saved_checksums = set((current.tensors | saved.tensors)[LEGACY_IMAGES_KEY].tolist())
    return DatasetChanges(
        modifications=[],
        saved_count=len(saved_checksums),
        added_count=len(checksums - saved_checksums),
        removed_count=len(saved_checksums - checksums),
    )


def compare_fingerprints(saved: RunFingerprint, current: RunFingerprint, changes: DatasetChanges) -> list[Message]:
    """Return one message for each difference that prevents resuming."""
    differences = _compare_models(saved, current) + _compare_settings(saved, current) + _compare_classes(saved, current)
    differences += changes.modifications
    if 2 * changes.removed_count > changes.saved_count:
        differences.append(
            Message(
                "resume_images_missing",
                "Of the saved run's {image_count:,} images, {missing_count:,} were removed or changed; the limit is "
                "half.",
                image_count=changes.saved_count,
                missing_count=changes.removed_count,
            )
        )
    return differences


def _compare_models(saved: RunFingerprint, current: RunFingerprint) -> list[Message]:
    if IMAGES_KEY in saved.tensors:
        return compare_model_fingerprints(saved.tensors, current.tensors)
    differences = []
    sample = current.tensors[LEGACY_MODEL_KEY]
    saved_sample = saved.tensors.get(LEGACY_MODEL_KEY, sample)
    if saved.context_dim != current.context_dim or not legacy_fingerprint.is_same_model(saved_sample, sample):
        differences.append(describe_changed_part("model.weights"))
    lora_checksum = current.settings[LEGACY_LORA_CHECKSUM_KEY]
    if saved.settings.get(LEGACY_LORA_CHECKSUM_KEY, lora_checksum) != lora_checksum:
        differences.append(describe_changed_part("model.patch_strengths"))
    return differences


def _compare_settings(saved: RunFingerprint, current: RunFingerprint) -> list[Message]:
    saved_settings = {"mode": saved.mode, "task_prompts": saved.task_prompts, **saved.settings}
    current_settings = {"mode": current.mode, "task_prompts": current.task_prompts, **current.settings}
    return [
        _describe_changed_setting(name, saved_settings[name], value)
        for name, value in current_settings.items()
        if name != LEGACY_LORA_CHECKSUM_KEY and saved_settings.get(name, value) != value
    ]


def _describe_changed_setting(name: str, saved_value: object, current_value: object) -> Message:
    if name == INITIAL_WEIGHTS_CHECKSUM_KEY:
        return Message("resume_initial_adapter_changed", "`--start` is not the saved run's initial adapter.")
    return Message(
        "resume_setting_changed",
        "`{name}` is {current_value!r}; the saved run has {saved_value!r}.",
        name=name,
        current_value=current_value,
        saved_value=saved_value,
    )


def _compare_classes(saved: RunFingerprint, current: RunFingerprint) -> list[Message]:
    differences = []
    if added_classes := set(current.class_names) - set(saved.class_names):
        differences.append(
            Message(
                "resume_classes_added",
                "The dataset has classes that the saved run does not have: {class_names}.",
                class_names=format_list(sorted(added_classes)),
            )
        )
    if removed_classes := set(saved.class_names) - set(current.class_names):
        differences.append(
            Message(
                "resume_classes_removed",
                "The dataset is missing classes of the saved run: {class_names}.",
                class_names=format_list(sorted(removed_classes)),
            )
        )
    return differences
