"""Reads a directory of images with annotations in any format that Layout Import supports."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ..errors import LayoutError, error_context
from ..formats import ImportOptions, normalize_annotations, read_text_file
from ..formats.batch_import import truncate_messages
from ..messages import Message, format_value
from ..regions import Layout, build_layout
from .annotation_index import AnnotationEntry, AnnotationIndex
from .class_merge import normalize_class_name
from .coco_writer import JsonObject
from .file_index import FileIndex, scan_files
from .image_io import apply_exif_orientation, is_transposed, read_oriented_size
from .label_file import parse_label_file
from .reconciliation import reconcile_dataset
from .state import ANNOTATIONS_FILENAME, DATA_YAML_FILENAME, LOCK_PATH, is_saved_dataset, load_state, read_stamps
from .yolo_index import YoloIndex


class DatasetSample(NamedTuple):
    image_path: Path
    layout: Layout
    """In the coordinates of the image after its EXIF orientation is applied."""
    caption: str | None


def list_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the files under `directory`, excluding hidden files and directories."""
    return sorted(Path(entry) for _, entry in scan_files(directory) if entry.is_file())


def read_dataset(
    directory: Path,
    polygons_as_boxes: bool,
    warn: Callable[[Message], None] = logging.warning,
    known_class_names: Sequence[str] = (),
) -> Iterator[DatasetSample]:
    """Return an iterator over the samples. While it is consumed, `warn` is called for each input that is skipped.

    Only files listed in `directory` are opened: a name inside an annotation is never used as a path.
    Spellings of one class are merged, except those in `known_class_names`, such as the classes of a resumed run.
    """
    paths = []
    for relative_path, entry in scan_files(directory):
        if entry.is_file():
            paths.append(Path(entry))
        else:
            warn(Message("dataset_link_broken", "The link {path} was skipped: it has no target.", path=relative_path))
    files = FileIndex(directory, sorted(paths))
    if not files.image_paths:
        raise LayoutError(
            "dataset_has_no_images",
            "The directory {directory_name} contains no images. Add the images and their annotations to it.",
            directory_name=directory.name,
        )
    files, documents = _reconcile_saved_datasets(files, warn)
    return _DatasetReader(files, polygons_as_boxes, warn, known_class_names).generate_samples(documents)


def _reconcile_saved_datasets(
    files: FileIndex, warn: Callable[[Message], None]
) -> tuple[FileIndex, dict[Path, JsonObject]]:
    """Merge the two formats of each saved dataset in `files`, as its next save would.

    Return `files` without the label files and deleted images of those datasets, and their COCO documents by path.
    """
    paths, documents = set(files.paths), {}
    for directory in sorted({path.parent for path in paths if path.name in (ANNOTATIONS_FILENAME, DATA_YAML_FILENAME)}):
        image_paths = [path for path in files.image_paths if path.is_relative_to(directory / "images")]
        if not (image_paths and (is_saved_dataset(directory) or _has_both_formats(directory))):
            continue
        lock_path = directory / LOCK_PATH
        with FileLock(lock_path) if os.access(lock_path.parent, os.W_OK) else nullcontext():
            stamps = read_stamps(directory)
            result = reconcile_dataset(directory, load_state(directory), stamps, requires_digests=False)
        for warning in result.warnings:
            warn(warning)
        coco_path = directory / ANNOTATIONS_FILENAME
        documents[coco_path] = result.document
        paths -= {
            *image_paths,
            *(directory / path for path in stamps if path.startswith("labels/") and path.endswith(".txt")),
        }
        paths |= {coco_path, *(directory / image["file_name"] for image in result.document["images"])}
    return FileIndex(files.root, sorted(paths)), documents


def _has_both_formats(directory: Path) -> bool:
    """Recognize a copy of a saved dataset that has no state file, and whose COCO file another tool rewrote."""
    coco_path = directory / ANNOTATIONS_FILENAME
    has_yolo_files = (directory / DATA_YAML_FILENAME).exists() and (directory / "labels").exists()
    return has_yolo_files and coco_path.exists() and b'"categories"' in coco_path.read_bytes()


def summarize_dataset_warnings(warnings: Sequence[Message]) -> list[str]:
    """Return report lines: the counts of skipped regions and files, then the first of the other warnings."""
    region_warnings_by_reason: dict[Message, list[Message]] = defaultdict(list)
    count_warnings, other_warnings = [], []
    for warning in warnings:
        if warning.code == "region_left_out":
            region_warnings_by_reason[warning.fields["reason"]].append(warning)
        elif "count" in warning.fields and not warning.locations:
            count_warnings.append(warning)
        else:
            other_warnings.append(warning)
    summaries = [
        Message(
            "dataset_regions_skipped",
            "Regions skipped: {count:,}, such as {first_location}. {reason}",
            count=len(region_warnings),
            first_location=": ".join(region_warnings[0].locations),
            reason=reason,
        )
        for reason, region_warnings in region_warnings_by_reason.items()
    ]
    return [str(message) for message in (*summaries, *count_warnings, *truncate_messages(other_warnings))]


class _DatasetReader:
    def __init__(
        self,
        files: FileIndex,
        polygons_as_boxes: bool,
        warn: Callable[[Message], None],
        known_class_names: Sequence[str],
    ) -> None:
        self._files = files
        self._polygons_as_boxes = polygons_as_boxes
        self._warn = warn
        self._yolo = YoloIndex(files, warn)
        self._known_class_names = set(known_class_names)
        self._class_names_by_key = {normalize_class_name(name): name for name in known_class_names}
        self._merged_class_names: set[str] = set()

    def generate_samples(self, documents: dict[Path, JsonObject]) -> Iterator[DatasetSample]:
        annotations = AnnotationIndex(self._files, documents, self._warn)
        for image_path, entry in self._generate_entries(annotations):
            caption = (
                annotations.get_caption(image_path, entry)
                or _read_caption_file(image_path)
                or self._yolo.captions_by_image_path.get(image_path)
            )
            regions = (
                replace(region, phrase=self._get_class_name(region.phrase))
                for region in self._create_layout(image_path, entry)
            )
            yield DatasetSample(image_path, build_layout(regions, caption or ""), caption)

    def _get_class_name(self, phrase: str) -> str:
        """Return the known spelling of the class, or else the dataset's first."""
        if phrase in self._known_class_names:
            return phrase
        class_name = self._class_names_by_key.setdefault(normalize_class_name(phrase), phrase)
        if class_name != phrase and phrase not in self._merged_class_names:
            self._merged_class_names.add(phrase)
            self._warn(
                Message(
                    "dataset_classes_merged",
                    "The class {phrase!r} was read as {class_name!r}, which is another spelling of it.",
                    phrase=phrase,
                    class_name=class_name,
                )
            )
        return class_name

    def _generate_entries(self, annotations: AnnotationIndex) -> Iterator[tuple[Path, AnnotationEntry]]:
        """Yield each image's path and annotations: first from annotation files, then from YOLO label files."""
        entries = annotations.entries_by_image_path
        if not entries and not self._yolo.class_lists_by_directory:
            raise LayoutError(
                "dataset_has_no_annotations",
                "The directory {directory_name} has no annotations for its images and no YOLO class list. "
                "Add annotations, or for YOLO labels add a classes.txt or data.yaml.",
                directory_name=self._files.root.name,
            )
        label_paths = self._yolo.find_label_files(entries.keys())
        if skipped_paths := [
            path for path in self._files.image_paths if path not in entries and path not in label_paths
        ]:
            self._warn(
                Message(
                    "dataset_images_unannotated",
                    "Images that no annotation file refers to were skipped: {count:,}, such as {first_path}.",
                    count=len(skipped_paths),
                    first_path=self._files.format_path(skipped_paths[0]),
                )
            )
        yield from entries.items()
        for image_path, label_path in label_paths.items():
            file_path = label_path or image_path
            with error_context(self._files.format_path(file_path)):
                image = parse_label_file(read_text_file(label_path) if label_path else "")
            yield image_path, AnnotationEntry(file_path, image)

    def _create_layout(self, image_path: Path, entry: AnnotationEntry) -> Layout:
        location = self._files.format_path(entry.file_path)
        if entry.file_path.stem != image_path.stem:
            location += f", image {format_value(image_path.name)}"
        size, orientation = read_oriented_size(image_path)
        options = ImportOptions(
            width=size.width,
            height=size.height,
            classes=self._yolo.get_class_list(entry.file_path),
            polygons_as_boxes=self._polygons_as_boxes,
        )
        with error_context(location):
            result = normalize_annotations(entry.image, options, skip_empty_boxes=True)
            for warning in result.warnings:
                self._warn(warning.add_location(location))
            if result.canvas is None or not is_transposed(result.canvas, size):
                return result.layout
            if orientation is None:
                raise LayoutError(
                    "dataset_labels_transposed",
                    "The image is {width} x {height}, but its annotations are for {canvas_width:g} x "
                    "{canvas_height:g}, which has the axes swapped. Rotate the image, or correct the annotated size.",
                    width=size.width,
                    height=size.height,
                    canvas_width=result.canvas.width,
                    canvas_height=result.canvas.height,
                )
            return apply_exif_orientation(result.layout, orientation)


def _read_caption_file(image_path: Path) -> str | None:
    caption_path = image_path.with_suffix(".caption")
    return read_text_file(caption_path).strip() if caption_path.is_file() else None
