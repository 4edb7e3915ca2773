"""Reads selected tensors from a PyTorch checkpoint without executing code from its pickle.

`torch.load(weights_only=True)` rejects a Lightning checkpoint if its hyperparameters contain an unknown class. Here
every such class is replaced with a stub, and a tensor's storage is read only on request.
"""

import pickle
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
}


class _TensorReference(NamedTuple):
    storage_id: tuple[Any, ...]
    """PyTorch's persistent id: ("storage", dtype, file name, device, element count)."""
    storage_offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Stub:
    """Accepts and ignores every operation that the unpickler performs on an object."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object) -> Self:
        return self

    __setitem__ = __setstate__ = append = extend = add = __call__


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage_id, offset, shape, stride, *_: _TensorReference(storage_id, offset, shape, stride)
        if name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        if name == "OrderedDict":
            return OrderedDict
        return STORAGE_DTYPES.get(name) or type("Stub", (_Stub,), {})

    def persistent_load(self, storage_id: Any) -> Any:
        return storage_id


class CheckpointReader:
    """Lazy access to the state dict in the zip archive that `torch.save` writes."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._root_directory = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{self._root_directory}/data.pkl") as stream:
            checkpoint = _RestrictedUnpickler(stream).load()
        state_dict = checkpoint.get("state_dict", checkpoint)
        self._references = {key: value for key, value in state_dict.items() if isinstance(value, _TensorReference)}
        self.shapes = {str(key): tuple(reference.shape) for key, reference in self._references.items()}

    def read_tensor(self, key: str) -> Tensor:
        reference = self._references[key]
        dtype, file_name = reference.storage_id[1:3]
        data = bytearray(self._archive.read(f"{self._root_directory}/data/{file_name}"))
        storage = torch.frombuffer(data, dtype=dtype)
        return storage.as_strided(reference.shape, reference.stride, reference.storage_offset).clone()
