"""Finds the entry of an annotation file for the image that was opened with it."""

from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath

from ..errors import AmbiguousInputError
from ..formats.annotations import ImageAnnotations
from ..messages import Message
from ..text_normalization import normalize_text

NAME_KEYS: tuple[Callable[[PureWindowsPath], str], ...] = (lambda path: path.name, lambda path: path.stem)
"""The stem finds an image that was converted to another format. `PureWindowsPath` accepts both separators."""


def _find_entries(images: Sequence[ImageAnnotations], file_name: str) -> list[int]:
    """Return the indices of the entries whose name is `file_name`, regardless of directory and case."""
    names = [file_name, *(image.name for image in images)]
    path, *entry_paths = (PureWindowsPath(normalize_text(name)) for name in names)
    for get_key in NAME_KEYS:
        if indices := [index for index, entry in enumerate(entry_paths) if get_key(entry) == get_key(path)]:
            return indices
    return []


def find_image_index(images: Sequence[ImageAnnotations], file_name: str) -> int:
    """Return the index of the only entry, or of the only one for `file_name`."""
    indices = _find_entries(images, file_name) if len(images) > 1 else [0]
    if len(indices) != 1:
        raise AmbiguousInputError(
            "backdrop_entry_ambiguous",
            "{match_count} of the file's {count} images have the name {file_name!r}; expected 1. Set {@index}.",
            match_count=len(indices),
            count=len(images),
            file_name=file_name,
            needs="index",
        )
    return indices[0]


def create_name_warnings(image: ImageAnnotations, file_name: str) -> list[Message]:
    """Return a warning if the entry `image` names another file than `file_name`."""
    if not image.name or _find_entries([image], file_name):
        return []
    return [
        Message(
            "backdrop_name_mismatch",
            "The annotations are for {name!r}, but the backdrop is {file_name!r}. Check that it is the same image.",
            name=image.name,
            file_name=file_name,
        )
    ]
