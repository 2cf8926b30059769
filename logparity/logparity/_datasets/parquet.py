"""Rows from Arrow and Parquet, and results to them. It needs the `parquet` extra."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import orjson
import pyarrow
import pyarrow.parquet

from logparity._datasets.fields import as_text
from logparity._datasets.records import encoded
from logparity._datasets.task import RowTask
from logparity._errors import CommandError
from logparity._files.objects import plain
from logparity._files.reading import Row
from logparity_contract.entries import Json

_BATCH, _ROW_GROUP = 256, 8192  # rows
_BUFFER = 2**20  # bytes for each column, so that a large row group is not held whole
_BATCH_BYTES = 4 * 2**20  # fewer rows where they are long, as with the alternatives of every token
_GROUP_TOKENS = 2**20
_TYPES = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}
_UNFIT = (pyarrow.ArrowException, OverflowError, TypeError)

TASK_COLUMNS = [("version", pyarrow.int64()), ("task", pyarrow.string())]
_PLACE_COLUMNS = [("input", pyarrow.string()), ("line", pyarrow.int64())]


class ParquetRows:
    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name

    def __iter__(self) -> Iterator[Row]:
        try:
            with pyarrow.parquet.ParquetFile(self._path, buffer_size=_BUFFER, pre_buffer=False) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                row_bytes = max(
                    (group.total_byte_size / group.num_rows for group in groups if group.num_rows), default=1
                )
                batches = file.iter_batches(min(_BATCH, 1 + int(_BATCH_BYTES / max(1, row_bytes))), use_threads=False)
                for number, fields in enumerate(itertools.chain.from_iterable(map(fields_of, batches)), 1):
                    yield Row(number, fields)
        except (pyarrow.ArrowException, OSError, KeyError, ValueError, OverflowError) as error:
            raise CommandError(f"Cannot read {self._name} as Parquet: {error}") from None


def fields_of(batch: Any) -> list[Json]:
    """Each row of an Arrow table, in values that JSON can hold."""
    names = batch.schema.names
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"it has the column {repeated!r} twice")
    # Python's own times have no nanoseconds.
    columns = [
        column.cast(pyarrow.string()) if pyarrow.types.is_temporal(column.type) else column for column in batch.columns
    ]
    values = [column.to_pylist(maps_as_pydicts="strict") for column in columns]
    return [dict(zip(names, map(plain, row), strict=True)) for row in zip(*values, strict=True)]


def result_columns(task: RowTask, absent: Collection[str]) -> list[tuple[str, Any]]:
    def arrow_type(kind: Any) -> Any:
        return _TYPES[kind] if kind in _TYPES else pyarrow.list_(arrow_type(*get_args(kind)))

    return [(name, arrow_type(kind)) for name, kind in task.columns.items() if name not in absent]


def write_parquet(records: Callable[[], Iterable[Json]], path: Path, task: RowTask, absent: Collection[str]) -> None:
    types = _field_types(records)
    row = pyarrow.struct([(name, kind or pyarrow.string()) for name, kind in types.items()])
    schema = pyarrow.schema(
        [*TASK_COLUMNS, *_PLACE_COLUMNS, ("row", row if types else pyarrow.null()), *result_columns(task, absent)]
    )
    mixed = [name for name, kind in types.items() if kind is None]

    def fitted(record: Json) -> Json:
        fields = record["row"] or {}
        texts = {name: as_text(fields[name]) for name in mixed if fields.get(name) is not None}
        return task.in_columns(record) | {"row": fields | texts or None}

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in _batched(records()):
            writer.write_table(pyarrow.Table.from_pylist(list(map(fitted, batch)), schema))


def count_rows(path: Path) -> int:
    return int(pyarrow.parquet.read_metadata(path).num_rows)


def are_equal(one: Path, other: Path) -> bool:
    """By their rows, since the bytes depend on the release of Arrow."""
    pairs = itertools.zip_longest(ParquetRows(one, one.name), ParquetRows(other, other.name))
    return all(left == right for left, right in pairs)


def _field_types(records: Callable[[], Iterable[Json]]) -> dict[str, Any]:
    """Each field's Arrow type, or None if no one type holds all its values."""
    types: dict[str, Any] = {}
    for name, values in _columns(records()):
        so_far = types.get(name, pyarrow.null())
        types[name] = None if so_far is None else _widened(so_far, values)
    # Widening an integer to a float may have made an earlier value unfit.
    for name, values in _columns(records()):
        if types[name] is not None and not _holds(types[name], values):
            types[name] = None
    return types


def _widened(kind: Any, values: list[Any]) -> Any:
    try:
        schemas = [pyarrow.schema([("field", one)]) for one in (kind, pyarrow.array(values).type)]
        return pyarrow.unify_schemas(schemas, promote_options="permissive")[0].type
    except _UNFIT:
        return None


def _holds(kind: Any, values: list[Any]) -> bool:
    """Parquet cannot hold all that Arrow can, such as an object without keys."""
    try:
        table = pyarrow.table({"field": pyarrow.array(values, kind)})
        pyarrow.parquet.write_table(table.slice(0, 0), pyarrow.BufferOutputStream())
    except _UNFIT:
        return False
    return True


def _columns(records: Iterable[Json]) -> Iterator[tuple[str, list[Any]]]:
    for batch in _batched(record["row"] or {} for record in records):
        for name in dict.fromkeys(name for row in batch for name in row):
            yield name, [row.get(name) for row in batch]


def _batched(items: Iterable[Json]) -> Iterator[list[Json]]:
    batch: list[Json] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(encoded(item))
        if len(batch) == _ROW_GROUP or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def write_samples(samples: Iterable[Json], path: Path) -> None:
    """A trajectory's `metadata` has no fixed shape, so it is written as JSON."""
    number, text, real = pyarrow.int64(), pyarrow.string(), pyarrow.float64()
    turn = {"turn": number, "start": number, "end": number, "finish_reason": text, "weight_version": text}
    lists = {"token_ids": pyarrow.int32(), "mask": pyarrow.int8(), "logprobs": real, "temperatures": real}
    lists |= {"weight_versions": text, "turns": pyarrow.struct(turn)}
    schema = pyarrow.schema(
        {"version": number, "trajectory": text, "sample": number, "segment": number, "reason": text}
        | {"complete": pyarrow.bool_(), "reward": real, "metadata": text, "mode": text, "model": text}
        | {name: pyarrow.list_(item) for name, item in lists.items()}
    )
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        group, tokens = [], 0
        for sample in samples:
            group.append(sample | {"metadata": orjson.dumps(sample["metadata"]).decode()})
            if (tokens := tokens + len(sample["mask"])) >= _GROUP_TOKENS:
                writer.write_table(pyarrow.Table.from_pylist(group, schema))
                group, tokens = [], 0
        writer.write_table(pyarrow.Table.from_pylist(group, schema))
