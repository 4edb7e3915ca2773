"""Stores tensors in a file, so that memory use does not grow with the dataset."""

import io
from typing import IO, Any, NamedTuple

import torch


class CacheEntry(NamedTuple):
    offset: int
    byte_count: int


class DiskTensorCache:
    """An append-only store in an open, seekable file. A value is a tensor or a container of tensors."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write_value(self, value: object) -> CacheEntry:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        offset = self._file.seek(0, io.SEEK_END)
        byte_count = self._file.write(buffer.getvalue())
        self._file.flush()
        return CacheEntry(offset, byte_count)

    def read_value(self, entry: CacheEntry) -> Any:
        self._file.seek(entry.offset)
        return torch.load(io.BytesIO(self._file.read(entry.byte_count)), weights_only=True)
