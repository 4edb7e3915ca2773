"""COCO's run-length encoding (RLE): alternating runs of 0 and 1, in column-major order. Layout JSON uses it too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import LayoutError, validate_count
from ...geometry.size import Size
from ...messages import MAX_VALUE_LENGTH
from ...regions import Bitmap, Mask
from .validation import parse_floats, require_list, require_mapping

MAX_DECODED_PIXELS = 8192 * 8192
MAX_RUNS = 2**23
MAX_CHARACTERS_PER_RUN = 8
"""Enough for any run within `MAX_DECODED_PIXELS`."""


def encode_rle(bitmap: Bitmap) -> dict[str, list[int]]:
    """Return `{"size": [height, width], "counts": [...]}`, with uncompressed counts."""
    # Each pixel's predecessor in column-major order. Transposing the whole bitmap would take ten times as long.
    predecessors = np.vstack([np.r_[False, bitmap[-1, :-1]], bitmap[:-1]])
    rows, columns = np.divmod(np.flatnonzero(bitmap != predecessors), bitmap.shape[1])
    run_starts = np.sort(columns * len(bitmap) + rows)
    return {"size": list(bitmap.shape), "counts": np.diff(run_starts, prepend=0, append=bitmap.size).tolist()}


def decode_rle(value: Any) -> Mask:
    """The counts may be a list or COCO's compressed string."""
    rle = require_mapping(value, "size", "counts")
    height, width = map(int, parse_floats(rle["size"], 2, 'a mask\'s "size"'))
    counts = rle["counts"]
    runs = _decompress_counts(counts) if isinstance(counts, str) else require_list(counts, '"counts"')
    # Transposing after the mask is pooled is 50 times faster at the size limit.
    transposed_mask = Mask.from_bitmap(expand_runs(runs, Size(height, width)).reshape(width, height))
    return Mask.from_bitmap(transposed_mask.bitmap.T)


def expand_runs(counts: Sequence[Any] | NDArray[np.int64], size: Size) -> Bitmap:
    """Return a flat bitmap of `size.height * size.width` pixels, which the caller reshapes in its format's order."""
    validate_mask_size(size)
    validate_count(len(counts), MAX_RUNS, "runs in a mask")
    pixel_count = size.height * size.width
    try:
        runs = np.fromiter(counts, np.float64) if isinstance(counts, Sequence) else counts
    except (TypeError, ValueError, OverflowError):
        runs = np.zeros(0)
    if not np.all((runs >= 0) & (runs <= pixel_count)) or runs.astype(np.int64).sum() != pixel_count:
        raise LayoutError(
            "invalid_rle_counts",
            "The mask's run lengths {counts!r} must be non-negative and sum to its {width} x {height} pixels. "
            "Export the mask again.",
            counts=counts[:MAX_VALUE_LENGTH] if isinstance(counts, Sequence) else counts[:MAX_VALUE_LENGTH].tolist(),
            width=size.width,
            height=size.height,
        )
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs.astype(np.int64))


def validate_mask_size(size: Size) -> None:
    if min(size) < 1 or size.height * size.width > MAX_DECODED_PIXELS:
        raise LayoutError(
            "decoded_mask_size_out_of_range",
            "The mask size is {width} x {height}; expected 1 to {limit:,} pixels.",
            width=size.width,
            height=size.height,
            limit=MAX_DECODED_PIXELS,
        )


def _decompress_counts(text: str) -> NDArray[np.int64]:
    """Decode pycocotools' variable-length integers: 5 data bits and a continuation bit per character.

    From the fourth run on, a run is stored as its difference from the run two indices earlier.
    """
    validate_count(len(text), MAX_RUNS, "characters in a mask's counts")
    codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    # The last character of a value is its most significant, and has the sign.
    runs = (codes[ends] & 15) - (codes[ends] & 16)
    for offset in range(1, MAX_CHARACTERS_PER_RUN):
        indices = np.flatnonzero(lengths > offset)
        runs[indices] = runs[indices] * 32 + (codes[ends[indices] - offset] & 31)
    for first_index in (1, 2):
        runs[first_index::2] = np.cumsum(runs[first_index::2])
    return runs
