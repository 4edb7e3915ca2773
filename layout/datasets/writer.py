"""Appends labeled images to a dataset directory, in both COCO and YOLO format.

Every file is replaced atomically, in an order that keeps both formats valid, and the state file is last. If the process
is killed, the state file is outdated, so the next save or read reconciles the files as it does after a user's edit.
"""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock
from PIL import Image

from ..atomic_write import translate_os_errors, write_atomically, write_text_atomically
from ..errors import LayoutError
from ..formats.named.coco import create_image_record, region_to_annotation
from ..messages import Message, format_list
from ..regions import Layout, get_enabled_regions
from ..text_normalization import strip_article
from .class_merge import normalize_class_name
from .coco_writer import JsonObject, append_entries, get_pixel_digest, set_pixel_digest, write_document
from .image_io import compute_pixel_digest
from .reconciliation import Reconciliation, reconcile_dataset
from .state import (
    ANNOTATIONS_FILENAME,
    CLASS_LIST_PATHS,
    DATA_YAML_FILENAME,
    JOURNAL_PATH,
    LOCK_PATH,
    REMOVED_DIRECTORY,
    REMOVED_ENTRIES_FILENAME,
    TEMPORARY_PATH,
    WORK_DIRECTORY_NAME,
    DatasetState,
    ImageRecord,
    compute_stamp,
    get_label_path,
    is_saved_dataset,
    load_state,
    read_stamps,
    save_state,
    update_stamps,
)
from .yolo_writer import find_train_directory, format_label_rows, write_class_lists

MAX_STEM_LENGTH = 40
LEGACY_WORK_FILES = ("note", "spare", "link", "text")


class AppendResult(NamedTuple):
    files: list[str]
    """The paths of the images that were appended, relative to the dataset directory."""
    existing_files: list[str]
    """The paths of the images that were not appended because the dataset has their pixels."""
    source_image_count: int
    """The number of images in the dataset that have the call's `source`, including those just appended."""
    warnings: list[Message]
    """The effects of the edits that were made to the dataset since the last save."""


def append_images(
    directory: Path,
    images: list[Image.Image],
    layout: Layout,
    caption: str = "",
    source: str = "",
    limit: int = 0,
    class_names: Sequence[str] = (),
) -> AppendResult:
    """Append those of `images` that the dataset lacks, each labeled with the enabled regions of `layout`.

    If `limit` is not 0, stop once the dataset has `limit` images from `source`. `class_names` fixes the class order.
    """
    _validate_class_names(class_names)
    with translate_os_errors(directory):
        (directory / WORK_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
        with FileLock(directory / LOCK_PATH):
            writer = _DatasetWriter(directory)
            writer.declare_classes(class_names)
            return writer.append_images(images, layout, caption if caption.strip() else layout.caption, source, limit)


def _validate_class_names(class_names: Sequence[str]) -> None:
    names_by_key: dict[str, str] = {}
    for class_id, name in enumerate(class_names):
        key = normalize_class_name(name)
        if not key:
            raise LayoutError(
                "dataset_class_name_empty",
                "`class_names` has no name for class {class_id}. Add a name for it.",
                class_id=class_id,
            )
        if key in names_by_key:
            raise LayoutError(
                "dataset_class_name_duplicated",
                "`class_names` contains {first_name!r} and {second_name!r}, which name the same class. Remove one.",
                first_name=names_by_key[key],
                second_name=name,
            )
        names_by_key[key] = name


class _DatasetWriter:
    """Opening a dataset reconciles it if any of its files changed. The caller must hold the dataset's lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._temporary_path = directory / TEMPORARY_PATH
        self._warnings: list[Message] = []
        state = load_state(directory) or self._initialize_directory()
        self._stamps = read_stamps(directory)
        if state and state.fingerprint == sum(self._stamps.values()):
            self._state = state
        else:
            self._apply_reconciliation(self._reconcile_files(state))
        self._saved_class_count = len(self._state.class_names)
        self._train_directory = find_train_directory(directory)

    def declare_classes(self, class_names: Sequence[str]) -> None:
        existing_names = self._state.class_names
        for class_id, (name, existing_name) in enumerate(zip(class_names, existing_names, strict=False)):
            if normalize_class_name(name) != normalize_class_name(existing_name):
                raise LayoutError(
                    "dataset_class_order_mismatch",
                    "Class {class_id} is {name!r} in `class_names`, but {existing_name!r} in the directory "
                    "{directory_name}. Use the order of its data.yaml, clear `class_names`, or set `folder` to "
                    "another directory.",
                    class_id=class_id,
                    name=name,
                    existing_name=existing_name,
                    directory_name=self._directory.name,
                )
        existing_names += class_names[len(existing_names) :]

    def append_images(
        self, images: list[Image.Image], layout: Layout, caption: str, source: str, limit: int
    ) -> AppendResult:
        files_by_digest = dict(self._state.unlabeled_files)
        files_by_digest |= {record.pixel_digest: record.file_name for record in self._state.records}
        source_image_count = sum(record.source == source for record in self._state.records)
        new_images, existing_files = [], []
        journal_entries: list[JsonObject] = []
        annotations_by_size: dict[tuple[int, int], list[JsonObject]] = {}
        for image in images:
            if (pixel_digest := compute_pixel_digest(image)) in files_by_digest:
                existing_files.append(files_by_digest[pixel_digest])
            elif not limit or source_image_count < limit:
                # Rasterizing shapes is slow, so the images of one size share the result.
                if image.size not in annotations_by_size:
                    annotations_by_size[image.size] = self._create_annotations(layout, *image.size)
                entry = self._create_image_entry(image, caption, source)
                set_pixel_digest(entry, pixel_digest)
                annotations = [
                    {"id": annotation_id, "image_id": entry["id"]} | annotation
                    for annotation_id, annotation in enumerate(
                        annotations_by_size[image.size], self._state.last_annotation_id + 1
                    )
                ]
                self._state.last_annotation_id += len(annotations)
                journal_entries.append({"image": entry, "annotations": annotations})
                new_images.append(image)
                files_by_digest[pixel_digest] = entry["file_name"]
                source_image_count += 1
        if new_images:
            self._write_images(new_images, journal_entries)
        if new_images and not self._train_directory:
            self._warnings.append(
                Message(
                    "dataset_train_directory_unknown",
                    "New images were saved in `images`. Add them to a subset: `train` in {yaml_path} is not that "
                    "directory or one of its subdirectories.",
                    yaml_path=DATA_YAML_FILENAME,
                )
            )
        files = [journal_entry["image"]["file_name"] for journal_entry in journal_entries]
        return AppendResult(files, existing_files, source_image_count, self._warnings)

    def _initialize_directory(self) -> DatasetState | None:
        """Prepare a directory that has no state file. Return an empty state if it has no dataset either."""
        if is_saved_dataset(self._directory):
            # An earlier version staged an image here, after it wrote the journal.
            staged_path = self._directory / WORK_DIRECTORY_NAME / "picture"
            if staged_path.exists() and (journal_path := self._directory / JOURNAL_PATH).exists():
                image_path = self._directory / json.loads(journal_path.read_bytes())["image"]["file_name"]
                image_path.parent.mkdir(exist_ok=True)
                staged_path.replace(image_path)
            return None
        for name in (ANNOTATIONS_FILENAME, DATA_YAML_FILENAME, "labels"):
            if (self._directory / name).exists():
                raise LayoutError(
                    "dataset_not_appendable",
                    "The directory {directory_name} contains {file_name}, which this node did not write. It was not "
                    "modified. Set `folder` to another directory.",
                    directory_name=self._directory.name,
                    file_name=name,
                )
        save_state(self._directory, state := DatasetState())
        return state

    def _reconcile_files(self, state: DatasetState | None) -> Reconciliation:
        """Return the merged dataset. Start again if a file is edited meanwhile."""
        while True:
            result = reconcile_dataset(self._directory, state, self._stamps, requires_digests=True)
            previous_stamps, self._stamps = self._stamps, read_stamps(self._directory)
            if self._stamps == previous_stamps:
                return result

    def _apply_reconciliation(self, result: Reconciliation) -> None:
        self._state = result.state
        self._warnings += result.warnings
        self._write_class_lists()
        replaced_paths = [path for path in result.outdated_labels if path in self._stamps]
        archive = None
        if replaced_paths or result.removed_paths or result.removed_entries:
            archive = self._create_archive(result, replaced_paths)
        for path, text in result.outdated_labels.items():
            write_text_atomically(self._directory / path, text, self._temporary_path)
        if archive:
            for path in result.removed_paths:
                shutil.move(self._directory / path, archive / path)
        write_document(self._directory / ANNOTATIONS_FILENAME, self._temporary_path, result.document)
        self._commit_state(*result.outdated_labels, *result.removed_paths)
        work_directory = self._directory / WORK_DIRECTORY_NAME
        shutil.rmtree(work_directory / "sources", ignore_errors=True)
        for name in LEGACY_WORK_FILES:
            (work_directory / name).unlink(missing_ok=True)

    def _create_archive(self, result: Reconciliation, replaced_paths: list[str]) -> Path:
        """Return a new directory for the removed files, with the removed entries and copies of `replaced_paths`."""
        (self._directory / REMOVED_DIRECTORY).mkdir(exist_ok=True)
        prefix = time.strftime("%Y-%m-%d_%H%M%S_")
        archive = Path(tempfile.mkdtemp(prefix=prefix, dir=self._directory / REMOVED_DIRECTORY))
        document = result.removed_entries | {"categories": result.document["categories"]}
        write_text_atomically(archive / REMOVED_ENTRIES_FILENAME, json.dumps(document), self._temporary_path)
        paths = [*result.removed_paths, *replaced_paths]
        for path in paths:
            (archive / path).parent.mkdir(parents=True, exist_ok=True)
        for path in replaced_paths:
            shutil.copyfile(self._directory / path, archive / path)
        file_names = [REMOVED_ENTRIES_FILENAME, *paths] if result.removed_entries else paths
        self._warnings.append(
            Message(
                "dataset_files_archived",
                "Files with removed or replaced data are in {archive}: {file_names}.",
                archive=f"{REMOVED_DIRECTORY}/{archive.name}",
                file_names=format_list(file_names, str),
            )
        )
        return archive

    def _create_image_entry(self, image: Image.Image, caption: str, source: str) -> JsonObject:
        """Allocate the next image id for which neither an image nor a label file exists."""
        source_stem = re.sub(r"[^\w-]+", "_", PurePosixPath(source.replace("\\", "/")).stem, flags=re.ASCII)
        while True:
            self._state.last_image_id += 1
            stem = f"{self._state.last_image_id:06}_{source_stem[:MAX_STEM_LENGTH]}".strip("_")
            file_name = f"{self._train_directory or 'images'}/{stem}.png"
            if file_name not in self._stamps and get_label_path(file_name) not in self._stamps:
                break
        entry = create_image_record(self._state.last_image_id, file_name, image.width, image.height, caption)
        return entry | {"source": source} if source else entry

    def _create_annotations(self, layout: Layout, width: int, height: int) -> list[JsonObject]:
        """Return an annotation without ids for each enabled region, and add the classes that the dataset lacks."""
        class_names, annotations = self._state.class_names, []
        class_keys = list(map(normalize_class_name, class_names))
        for region in get_enabled_regions(layout):
            if (key := normalize_class_name(region.phrase)) not in class_keys:
                class_names.append(strip_article(region.phrase))
                class_keys.append(key)
            annotations.append({"category_id": class_keys.index(key) + 1} | region_to_annotation(region, width, height))
        return annotations

    def _write_images(self, images: list[Image.Image], journal_entries: list[JsonObject]) -> None:
        if len(self._state.class_names) > self._saved_class_count:
            self._write_class_lists()
        write_text_atomically(self._directory / JOURNAL_PATH, json.dumps(journal_entries), self._temporary_path)
        (self._directory / (self._train_directory or "images")).mkdir(parents=True, exist_ok=True)
        entries = [journal_entry["image"] for journal_entry in journal_entries]
        for image, entry, journal_entry in zip(images, entries, journal_entries, strict=True):
            file_name, label_text = entry["file_name"], format_label_rows(entry, journal_entry["annotations"])
            # The label file comes first: YOLO reads an image without one as an image with no objects.
            write_text_atomically(self._directory / get_label_path(file_name), label_text, self._temporary_path)
            with write_atomically(self._directory / file_name, self._temporary_path):
                image.save(self._temporary_path, "PNG", compress_level=4)
            update_stamps(self._stamps, self._directory, file_name, get_label_path(file_name))
            source, pixel_digest = entry.get("source", ""), get_pixel_digest(entry)
            self._state.records.append(
                ImageRecord(entry["id"], file_name, source, label_text, pixel_digest, self._stamps[file_name])
            )
        coco_path = self._directory / ANNOTATIONS_FILENAME
        if compute_stamp(ANNOTATIONS_FILENAME, coco_path.stat()) != self._stamps[ANNOTATIONS_FILENAME]:
            # The file was edited while the images were encoded. The journal has their entries.
            self._apply_reconciliation(self._reconcile_files(load_state(self._directory)))
            return
        annotations = [annotation for journal_entry in journal_entries for annotation in journal_entry["annotations"]]
        append_entries(coco_path, self._temporary_path, entries, annotations, self._state.class_names)
        self._commit_state()

    def _write_class_lists(self) -> None:
        write_class_lists(self._directory, self._state.class_names)
        update_stamps(self._stamps, self._directory, *CLASS_LIST_PATHS)

    def _commit_state(self, *modified_paths: str) -> None:
        update_stamps(self._stamps, self._directory, ANNOTATIONS_FILENAME, *modified_paths)
        self._state.fingerprint = sum(self._stamps.values())
        self._state.class_list_paths = [path for path in CLASS_LIST_PATHS if path in self._stamps]
        save_state(self._directory, self._state)
        (self._directory / JOURNAL_PATH).unlink(missing_ok=True)
