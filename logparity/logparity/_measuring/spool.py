"""Keeps a long sequence in a temporary file, for what must go through it more than once."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Generic, TypeVar

Item = TypeVar("Item")


class Spool(Generic[Item]):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._starts = [0]

    def extend(self, items: list[Item]) -> None:
        self._file.seek(self._starts[-1])
        pickle.dump(items, self._file)
        self._starts.append(self._file.tell())

    def __iter__(self) -> Iterator[Item]:
        for start in self._starts[:-1]:
            self._file.seek(start)
            yield from pickle.load(self._file)


@contextmanager
def spooling(_kind: type[Item]) -> Iterator[Spool[Item]]:
    with tempfile.TemporaryFile(prefix="logparity-") as file:  # it has no name, so nobody else can write it
        yield Spool(file)
