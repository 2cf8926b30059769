"""What a job needs to know about the work that is done on each row."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from types import MappingProxyType
from typing import Protocol

import orjson

from logparity._datasets.fields import Fields
from logparity._datasets.pictures import Pictures
from logparity._files.dialects import Header
from logparity._requests.asking import Asker
from logparity_contract.entries import Json

# Each with its place, for messages. A row that cannot be read has no fields.
PlacedRows = Iterable[tuple[str, Fields | None, Pictures]]


class Redo(Flag):
    """The stored results that do not stand."""

    NOTHING = 0
    ERRORS = auto()
    OUTDATED = auto()
    MISREAD = auto()  # outdated in a way that has moved its logprobs too
    OTHER_PICTURES = auto()
    OTHER_ORDERS = auto()  # they were put together in another way


class Tally(ABC):
    """Counts results as they go by, in memory that does not grow with them."""

    rows: int

    @abstractmethod
    def add(self, record: Json, *, is_resumed: bool) -> None: ...

    @abstractmethod
    def summary(self) -> Json: ...

    @property
    def starts_badly(self) -> bool:
        """Whether it is time for `warning`, while the run is still cheap to stop."""
        return False

    async def warning(self, asker: Asker, pictures: Pictures) -> str | None:
        """It may ask the model what has gone wrong, which the summary then has too."""
        return None


class RowTask(ABC):
    verb: str  # as in "3 rows were labelled"
    digest: str  # of all that bears on a result
    result_keys: frozenset[str]  # which every result has
    columns: Mapping[str, object]  # of a table's results, each with its Python type
    optional_columns: frozenset[str] = frozenset()  # a file has one only if some result has that key
    unused_columns: frozenset[str] = frozenset()  # of those, the ones that no result of this task has
    outdated: Mapping[str, str] = MappingProxyType({})  # why results under another digest are wrong

    @abstractmethod
    def asked(self, row: Fields) -> object:
        """It is equal for two rows that must get the same result. It may raise `BadRow`."""

    @abstractmethod
    async def result_of(self, row: Fields, asker: Asker, pictures: Pictures) -> Json:
        """A row's own fault is its `error`. A passing failure never is: it is raised."""

    @abstractmethod
    async def preview(self, row: Fields, asker: Asker, pictures: Pictures) -> list[str]:
        """Lines that show the row as the model would read it. It may raise `BadRow`."""

    @abstractmethod
    def fingerprint(self, result: Json) -> Mapping[str, float]:
        """Logprobs by which another model would be noticed."""

    @abstractmethod
    def tally(self) -> Tally: ...

    def known_answer(self, row: Fields) -> str | None:
        return None

    def presented(self, result: Json) -> Json:
        """With what is worked out from it without the model. A stored result has that already, perhaps another way."""
        return result

    def faults_of_stored(self, row: Fields, result: Json, pictures: Pictures, among: Redo) -> Redo:
        return Redo.NOTHING

    def in_columns(self, record: Json) -> Json:
        """With the keys of `columns`."""
        return record

    @property
    def csv_columns(self) -> list[str]:
        """One with a dot is a key of the record's object of that name."""
        return list(self.columns)


@dataclass(frozen=True, slots=True)
class Survey:
    task: RowTask
    rows: int
    warnings: Sequence[str] = ()


class Plan(Protocol):
    """What the user has asked for. It becomes a task once the rows' fields are known."""

    @property
    def header(self) -> Header: ...

    def task(self, present: set[str]) -> RowTask:
        """`present` are the folded names of the input's fields."""

    def survey(self, rows: PlacedRows) -> Survey:
        """Finds a fault of the whole run before any request. It may go through `rows` several times."""


def digest_of(description: object) -> str:
    return hashlib.sha256(orjson.dumps(description, option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]
