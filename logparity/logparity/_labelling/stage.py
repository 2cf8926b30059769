"""Labels one Arrow table after another, as a worker of Ray Data does. It keeps nothing that a retry could lose."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

import pyarrow

from logparity._in_order import in_order
from logparity._labelling.asking import Endpoint, connect
from logparity._labelling.pacing import Pacer
from logparity._labelling.parquet import RESULT_COLUMNS, TASK_COLUMNS, fields_of
from logparity._labelling.pictures import Pictures
from logparity._labelling.records import record_of, with_lists
from logparity._labelling.run import result_of
from logparity._labelling.survey import survey
from logparity._labelling.tally import Tally
from logparity._labelling.task_file import TaskFile
from logparity._reading import Row
from logparity._showing.labels import low_mass_warning
from logparity_contract.entries import Json

_NO_FILES = Pictures(remedy="a stage of Ray takes only URLs and data: URLs")
_log = logging.getLogger("logparity.ray")


def check_task(description: TaskFile, tables: Iterable[Any]) -> None:
    rows = (fields for table in tables for fields in fields_of(table))
    for warning in survey(description, [(f"row {at}", fields) for at, fields in enumerate(rows, 1)]).warnings:
        _log.warning(warning)


class Stage:
    def __init__(self, task_text: str, task_name: str, endpoint: Endpoint, concurrency: int) -> None:
        self._task = TaskFile(task_text, task_name).task(set())
        self._endpoint, self._concurrency = endpoint, concurrency
        # One loop for all tables, so that what the pacer has learnt is kept.
        self._runner, self._pacer = asyncio.Runner(), Pacer(concurrency, _log.warning)
        self._has_warned = False

    def __call__(self, table: Any) -> Any:
        records = self._runner.run(self._label(fields_of(table)))
        self._warn_of_low_mass(records)
        results = pyarrow.Table.from_pylist(
            list(map(with_lists, records)), pyarrow.schema([*TASK_COLUMNS, *RESULT_COLUMNS])
        )
        return results.add_column(len(TASK_COLUMNS), "row", table.to_struct_array())

    async def _label(self, rows: list[Json]) -> list[Json]:
        async with connect(self._endpoint, self._pacer) as asker:

            async def one(fields: Json) -> Json:
                return record_of(
                    self._task, None, Row(0, fields), await result_of(fields, self._task, asker, _NO_FILES)
                )

            return [record async for record in in_order(rows, one, self._concurrency)]

    def _warn_of_low_mass(self, records: list[Json]) -> None:
        tally = Tally(self._task)
        for record in records:
            tally.add(record, is_resumed=False)
        if tally.counts.low_mass and not self._has_warned:
            self._has_warned = True
            _log.warning(low_mass_warning(tally.summary()))
