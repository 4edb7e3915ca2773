"""Stores the generated images on disk, so that `--resume` can continue an interrupted run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from layout_control.layout.atomic_write import write_atomically
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..profiling import read_clock
from .metrics import Pixels
from .model_loading import SamplingConfig
from .shape_layouts import Case

# The names of the PNG text chunks.
FINGERPRINT_KEY = "recipe"
SECONDS_KEY = "seconds"


def create_fingerprint(model_paths: Sequence[Path], sampling: SamplingConfig, case: Case) -> str:
    """Return a description of the inputs that determine an image.

    Existing output directories store this text, so any change to its format invalidates them.
    """
    return (
        f"{[path.name for path in model_paths]} "
        f"Recipe(size={sampling.size}, steps={sampling.steps}, cfg={sampling.cfg}, sampler={sampling.sampler!r}, "
        f"scheduler={sampling.scheduler!r}) "
        f"Case(layout={case.layout}, boxes={case.boxes}, prompt={case.prompt!r}, size=({case.width}, {case.height}), "
        f"seed={case.seed}, setting={case.background_prompt!r})"
    )


@dataclass(frozen=True)
class ImageCache:
    directory: Path
    resume: bool
    """If false, existing images are overwritten."""

    def load_or_generate(self, name: str, fingerprint: str, generate: Callable[[], Pixels]) -> tuple[Pixels, float]:
        """Return the image and its generation time in seconds. A stored image must have the same `fingerprint`."""
        path = self.directory / f"{name}.png"
        if self.resume and path.exists():
            with Image.open(path) as stored:
                if stored.info[FINGERPRINT_KEY] == fingerprint:
                    return np.array(stored), float(stored.info[SECONDS_KEY])
        start_time = read_clock()
        pixels = generate()
        seconds = read_clock() - start_time
        metadata = PngInfo()
        metadata.add_text(FINGERPRINT_KEY, fingerprint)
        metadata.add_text(SECONDS_KEY, str(seconds))
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, "png", pnginfo=metadata, compress_level=1)
        return pixels, seconds
