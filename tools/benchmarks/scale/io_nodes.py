"""The source and sink of a workload's graph. This file is installed as a custom node in the benchmark's server."""

import pickle
from pathlib import Path
from typing import Any

import folder_paths


def get_value_path(name: str) -> Path:
    return Path(folder_paths.base_path, f"{name}.pickle")


class ScaleSource:
    """Outputs a value that the benchmark has pickled, in place of another pack's node, such as a detector."""

    CATEGORY = "testing"
    FUNCTION = "load_value"
    RETURN_TYPES = ("*",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"name": ("STRING", {})}}

    def load_value(self, name: str) -> tuple[object]:
        with get_value_path(name).open("rb") as file:
            return (pickle.load(file),)


class ScaleSink:
    """Makes ComfyUI execute the upstream node. Core's Preview as Text would add the time to format the value."""

    CATEGORY = "testing"
    FUNCTION = "discard_value"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*",)}}

    def discard_value(self, value: object) -> tuple[()]:
        return ()


NODE_CLASS_MAPPINGS = {"ScaleSource": ScaleSource, "ScaleSink": ScaleSink}
