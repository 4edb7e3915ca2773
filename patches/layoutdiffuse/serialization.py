"""Reads and writes the pack's adapter files, and reads the checkpoints of the original implementation.

docs/layoutdiffuse.md specifies the file format. The metadata keys are stored, so they are string literals here.
"""

import json
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from ...layout.atomic_write import translate_os_errors, write_atomically
from ...layout.errors import LayoutError
from .adapter import (
    BLOCK_KEY_PATTERN,
    CLASS_EMBEDDING_KEY,
    PROJECTION_KEY_PATTERN,
    PROMPT_KEY_PATTERN,
    Adapter,
    Weights,
)
from .instance_masks import MODES, AdapterConfig
from .restricted_unpickler import CheckpointReader

FORMAT_NAME = "layout-control-adapter"
FORMAT_VERSION = 2
ORIGINAL_KEY_PREFIX = "denoise_fn."
SD1_CONTEXT_DIM = 768
SD2_CONTEXT_DIM = 1024
COCO_STUFF_CLASSES_PATH = Path(__file__).with_name("coco_stuff_classes.json")
UNANNOTATED_CLASSES = (
    "street sign",
    "hat",
    "shoe",
    "eye glasses",
    "plate",
    "mirror",
    "window",
    "desk",
    "door",
    "blender",
    "hair brush",
)
"""The COCO-Stuff classes that have no annotations, so that their embeddings are untrained."""
CORRUPT_FILE_ERRORS = (safetensors.SafetensorError, zipfile.BadZipFile, pickle.UnpicklingError, EOFError)
"""Raised when a file cannot be parsed."""
INVALID_CONTENT_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""Raised when a parsed file has missing or inconsistent keys, shapes or metadata."""


def save_adapter(adapter: Adapter, path: Path, run_id: str = "") -> None:
    """`run_id` identifies the training run that is allowed to overwrite the file."""
    configuration = {
        "mode": adapter.config.mode,
        "background_sees_classes": adapter.config.background_attends_to_classes,
        "text_width": adapter.context_dim,
    }
    metadata = {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "configuration": json.dumps(configuration),
        "class_names": json.dumps(adapter.class_names),
    }
    if run_id:
        metadata["run"] = run_id
    write_safetensors(path, adapter.weights, metadata)


def write_safetensors(path: Path, tensors: Weights, metadata: dict[str, str]) -> None:
    """Replace `path` atomically, and create its directory if necessary."""
    cpu_tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    content = safetensors.torch.save(cpu_tensors, metadata)
    with translate_os_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def read_safetensors(path: Path) -> tuple[Weights, dict[str, str]]:
    """Return the tensors and the metadata. The tensors are copies, so no memory map prevents replacing the file."""
    with safetensors.safe_open(path, "pt") as file:
        keys = file.keys()
        return {key: file.get_tensor(key).clone() for key in keys}, file.metadata() or {}


def load_adapter(path: Path) -> Adapter:
    """Load an adapter file or a checkpoint of the original implementation, and validate its keys and shapes."""
    try:
        adapter = _read_adapter(path)
        _ = adapter.patcher  # Building the layers validates every key and shape.
    except LayoutError:
        raise
    except CORRUPT_FILE_ERRORS as error:
        raise LayoutError(
            "adapter_file_corrupt",
            "The adapter file {file_name} is truncated, corrupt or not a checkpoint ({cause}). "
            "Download or copy it again.",
            file_name=path.name,
            cause=str(error),
        ) from None
    except INVALID_CONTENT_ERRORS as error:
        raise LayoutError(
            "adapter_file_invalid",
            "The adapter file {file_name} has missing or inconsistent weights or metadata ({cause:.200}). "
            "Select a complete LayoutDiffuse adapter.",
            file_name=path.name,
            cause=repr(error),
        ) from None
    return adapter


def _read_adapter(path: Path) -> Adapter:
    if path.suffix.lower() not in (".safetensors", ".sft"):
        with zipfile.ZipFile(path) as archive:
            reader = CheckpointReader(archive)
            return _convert_original_checkpoint(path.name, reader.shapes, reader.read_tensor)
    with safetensors.safe_open(path, "pt") as file:
        keys, metadata = file.keys(), file.metadata() or {}
        if metadata.get("format") != FORMAT_NAME:
            shapes = {key: file.get_slice(key).get_shape() for key in keys}
            return _convert_original_checkpoint(path.name, shapes, file.get_tensor)
    if metadata["version"] not in ("1", str(FORMAT_VERSION)):
        raise LayoutError(
            "adapter_version_unsupported",
            "The adapter file {file_name} has format version {version}, and the latest supported version is "
            "{latest_version}. Update Layout Control.",
            file_name=path.name,
            version=metadata["version"],
            latest_version=FORMAT_VERSION,
        )
    return _deserialize_adapter(*read_safetensors(path))


def _deserialize_adapter(weights: Weights, metadata: dict[str, str]) -> Adapter:
    configuration = json.loads(metadata["configuration"])
    class_names = tuple(map(str, json.loads(metadata["class_names"])))
    if (mode := configuration["mode"]) not in MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {MODES}")
    if (class_count := len(weights[CLASS_EMBEDDING_KEY]) - 1) != len(class_names):
        raise ValueError(f"class_names has {len(class_names)} entries; expected {class_count}")
    if metadata["version"] == "1":
        # Version 1 does not store this flag. It is true for adapters that the pack trained, and false for converted
        # original checkpoints, which their class names identify.
        background_attends_to_classes = class_names != _load_original_class_names()
    else:
        background_attends_to_classes = configuration["background_sees_classes"]
    config = AdapterConfig(mode, background_attends_to_classes)
    return Adapter(weights, class_names, config, context_dim=configuration["text_width"])


def _load_original_class_names() -> tuple[str, ...]:
    """Return COCO-Stuff's class names without the last, "wood", whose embedding is the null class's."""
    names = json.loads(COCO_STUFF_CLASSES_PATH.read_text(encoding="utf-8"))
    return tuple("" if name in UNANNOTATED_CLASSES else name for name in names[:-1])


def _convert_original_checkpoint(
    file_name: str, checkpoint_shapes: Mapping[str, Sequence[int]], read_tensor: Callable[[str], Tensor]
) -> Adapter:
    """Extract the adapter from a checkpoint that may also contain the base model. Only its tensors are read."""
    shapes = {
        key.removeprefix(ORIGINAL_KEY_PREFIX): shape
        for key, shape in checkpoint_shapes.items()
        if key.startswith(ORIGINAL_KEY_PREFIX)
    }
    if CLASS_EMBEDDING_KEY not in shapes or not any(map(BLOCK_KEY_PATTERN.fullmatch, shapes)):
        raise LayoutError(
            "adapter_layers_missing",
            "The file {file_name} is not a LayoutDiffuse adapter: it has no layout blocks or no class embeddings. "
            "Select an adapter file.",
            file_name=file_name,
        )
    context_dim = next((shape[1] for key, shape in shapes.items() if key.endswith("attn2.to_k.weight")), None)
    class_names = _load_original_class_names()
    has_other_classes = shapes[CLASS_EMBEDDING_KEY][0] != len(class_names) + 1
    has_other_unet = "input_blocks.0.0.weight" in shapes and context_dim not in (SD1_CONTEXT_DIM, SD2_CONTEXT_DIM)
    if has_other_classes or has_other_unet:
        raise LayoutError(
            "adapter_base_model_unsupported",
            "The checkpoint {file_name} is a full fine-tune of a model other than Stable Diffusion (like "
            "cocostuff_ldm, vg_ldm and celeb_mask), which ComfyUI cannot run. Use LD_SD1_5.ckpt or LD_SD2_1.ckpt.",
            file_name=file_name,
        )
    patterns = [BLOCK_KEY_PATTERN, PROMPT_KEY_PATTERN]
    if context_dim == SD2_CONTEXT_DIM:
        # The original implementation could not load SD 2.1's projections, so it trained them with the adapter.
        patterns.append(PROJECTION_KEY_PATTERN)
    weights = {
        key: _flatten_conv_weight(key, read_tensor(ORIGINAL_KEY_PREFIX + key))
        for key in shapes
        if key == CLASS_EMBEDDING_KEY or any(pattern.fullmatch(key) for pattern in patterns)
    }
    return Adapter(weights, class_names, AdapterConfig(), context_dim)


def _flatten_conv_weight(key: str, weight: Tensor) -> Tensor:
    """Return the kernel of a 1 x 1 convolution as a linear layer's matrix, and any other tensor unchanged."""
    return weight.flatten(1) if key.endswith("weight") and weight.ndim > 2 else weight
