"""Reads the metadata at the head of a GGUF file, and never its weights.

The `gguf` package makes a NumPy view of every string, which for one vocabulary takes over half a gigabyte.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from logparity_contract.entries import Json

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MOST_BYTES = 2**27  # a damaged length must not lead into the weights


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read_metadata(path: Path) -> Json:
    with path.open("rb") as file:
        reader = _Reader(file)
        _magic, version, _tensors, count = reader.unpack("4sIQQ")
        if version not in _VERSIONS:
            raise ValueError("it is not a little-endian GGUF file of version 2 or 3")
        metadata = {}
        for _ in range(count):
            key = reader.value(_STRING)
            (kind,) = reader.unpack("I")
            metadata[key] = reader.value(kind)
        return metadata


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._room = _MOST_BYTES

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            (length,) = self.unpack("Q")
            return self._take(length).decode()
        if kind != _ARRAY:
            return self.unpack(_NUMBERS[kind])[0]
        item_kind, count = self.unpack("IQ")
        if item_kind in _NUMBERS:
            return list(self.unpack(f"{count}{_NUMBERS[item_kind]}"))
        return [self.value(item_kind) for _ in range(count)]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, size: int) -> bytes:
        self._room -= size
        if self._room < 0 or len(data := self._file.read(size)) < size:
            raise ValueError("its metadata is cut short or damaged")
        return data
