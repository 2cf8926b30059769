"""Works on one Arrow table after another, as a worker of Ray Data does. It keeps nothing that a retry could lose."""

import logging
from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow

from logparity._datasets.parquet import TASK_COLUMNS, fields_of, result_columns
from logparity._datasets.pictures import Pictures
from logparity._datasets.records import record_of
from logparity._datasets.survey import fields_present
from logparity._datasets.task import Plan
from logparity._datasets.witnesses import WATCHED_ROWS, Witness, other_model
from logparity._errors import LogparityError
from logparity._files.reading import Row
from logparity._requests import background
from logparity._requests.address import Address
from logparity._requests.asking import Asker
from logparity._requests.connection import Connection
from logparity._requests.in_order import in_order
from logparity._requests.pacing import Pacer
from logparity_contract.entries import Json

_NO_FILES = Pictures(remedy="a stage of Ray takes only URLs and data: URLs")
_log = logging.getLogger("logparity.ray")


def prepare(plan: Plan, tables: Iterable[Any], address: Address, concurrency: int) -> tuple[Any, ...]:
    """The arguments of `Stage`, with a few results by which every worker can tell that it asks the same model."""
    rows = [(f"row {at}", fields) for at, fields in enumerate(chain.from_iterable(map(fields_of, tables)), 1)]
    placed = [(place, fields, _NO_FILES) for place, fields in rows]
    found = plan.survey(placed)
    for warning in found.warnings:
        _log.warning(warning)
    witnesses: list[Witness[Json]] = []

    async def ask_a_few() -> None:
        asker = Asker(Connection(address), is_check=True)
        async with aclosing(asker.connection):
            for place, fields in rows:
                if "error" not in (result := await found.task.result_of(fields, asker, _NO_FILES)):
                    witnesses.append(Witness(place, fields, result))
                if len(witnesses) == WATCHED_ROWS:
                    break

    with suppress(LogparityError):  # where only the workers reach the server, each takes its own first rows
        background.run(ask_a_few())
    return plan, fields_present(plan.header, placed)[0], address, concurrency, witnesses


class Stage:
    def __init__(
        self, plan: Plan, present: set[str], address: Address, concurrency: int, witnesses: list[Witness[Json]]
    ) -> None:
        self._task = plan.task(present)
        self._asker = Asker(Connection(address), Pacer(concurrency, _log.warning))
        self._concurrency, self._witnesses = concurrency, witnesses
        self._has_warned = False

    def __call__(self, table: Any) -> Any:
        records = background.run(self._records(fields_of(table)))
        schema = pyarrow.schema([*TASK_COLUMNS, *result_columns(self._task, self._task.unused_columns)])
        results = pyarrow.Table.from_pylist(list(map(self._task.in_columns, records)), schema)
        return results.add_column(len(TASK_COLUMNS), "row", table.to_struct_array())

    async def _records(self, rows: list[Json]) -> list[Json]:
        task, asker = self._task, self._asker
        ask = partial(task.result_of, asker=asker, pictures=_NO_FILES)
        results = [result async for result in in_order(rows, ask, self._concurrency)]
        done = (Witness("a row", *pair) for pair in zip(rows, results, strict=True) if "error" not in pair[1])
        self._witnesses = self._witnesses or list(islice(done, WATCHED_ROWS))
        if sign := await other_model(task, self._witnesses, partial(ask, asker=replace(asker, is_check=True))):
            raise RuntimeError(f"The model changed during the run: {sign}.")
        records = [record_of(task, None, Row(0, row), result) for row, result in zip(rows, results, strict=True)]
        if not self._has_warned:
            tally = task.tally()
            for record in records:
                tally.add(record, is_resumed=False)
            if warning := await tally.warning(asker, _NO_FILES):
                self._has_warned = True
                _log.warning(warning)
        return records
