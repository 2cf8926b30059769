"""Labels one Arrow table after another, as a worker of Ray Data does. It keeps nothing that a retry could lose."""

import asyncio
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow

from logparity._datasets.parquet import RESULT_COLUMNS, TASK_COLUMNS, fields_of
from logparity._datasets.pictures import Pictures
from logparity._datasets.records import record_of, with_lists
from logparity._datasets.witnesses import WATCHED_ROWS, Witness, for_checks, other_model
from logparity._files.reading import Row
from logparity._labelling.run import result_of
from logparity._labelling.survey import counting_from, survey
from logparity._labelling.tally import Tally
from logparity._labelling.task_file import TaskFile
from logparity._reports.labels import low_mass_warning
from logparity._requests.asking import Endpoint, connect
from logparity._requests.in_order import in_order
from logparity._requests.pacing import Pacer
from logparity._results import LogparityError
from logparity_contract.entries import Json

_NO_FILES = Pictures(remedy="a stage of Ray takes only URLs and data: URLs")
_log = logging.getLogger("logparity.ray")


def check_task(
    description: TaskFile, tables: Iterable[Any], endpoint: Endpoint, first_index: int | None = None
) -> list[Witness[Json]]:
    """Returns the results of a few rows, by which every worker can tell that it asks the same model."""
    rows = [(f"row {at}", fields) for at, fields in enumerate(chain.from_iterable(map(fields_of, tables)), 1)]
    found = survey(description, rows, first_index=first_index)
    for warning in found.warnings:
        _log.warning(warning)

    async def witnesses() -> list[Witness[Json]]:
        labelled: list[Witness[Json]] = []
        async with connect(endpoint, Pacer(1), is_patient=False) as asker:
            for place, fields in rows:
                if "error" not in (result := await result_of(fields, for_checks(found.task), asker, _NO_FILES)):
                    labelled.append(Witness(place, fields, result))
                if len(labelled) == WATCHED_ROWS:
                    break
        return labelled

    # A notebook has a running loop of its own. Where only the workers reach the proxy, each takes its own first rows.
    with ThreadPoolExecutor(1) as apart, suppress(LogparityError):
        return apart.submit(asyncio.run, witnesses()).result()
    return []


class Stage:
    def __init__(
        self,
        task_text: str,
        task_name: str,
        endpoint: Endpoint,
        concurrency: int,
        witnesses: list[Witness[Json]],
        first_index: int | None,
    ) -> None:
        self._witnesses = witnesses
        self._task = counting_from(TaskFile(task_text, task_name).task(set()), first_index)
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
            ask, check = (
                partial(result_of, task=task, asker=asker, pictures=_NO_FILES)
                for task in (self._task, for_checks(self._task))
            )
            results = [result async for result in in_order(rows, ask, self._concurrency)]
            labelled = (Witness("a row", *pair) for pair in zip(rows, results, strict=True) if "error" not in pair[1])
            self._witnesses = self._witnesses or list(islice(labelled, WATCHED_ROWS))
            if sign := await other_model(self._witnesses, check):
                raise RuntimeError(f"The model changed during the run: {sign}.")
        return [record_of(self._task, None, Row(0, row), result) for row, result in zip(rows, results, strict=True)]

    def _warn_of_low_mass(self, records: list[Json]) -> None:
        tally = Tally(self._task)
        for record in records:
            tally.add(record, is_resumed=False)
        if tally.counts.low_mass and not self._has_warned:
            self._has_warned = True
            _log.warning(low_mass_warning(tally.summary()))
