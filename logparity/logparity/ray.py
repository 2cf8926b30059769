"""`logparity choose` and `logparity score` as stages of Ray Data. They need the `ray` extra."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray.data

from logparity._datasets.scoring import ScoringPlan
from logparity._datasets.stage import Stage, prepare
from logparity._datasets.task import Plan
from logparity._errors import CommandError
from logparity._labelling.calibrated import read_calibration
from logparity._labelling.survey import LabellingPlan
from logparity._labelling.task_file import TaskFile
from logparity._measuring.text_score import Method
from logparity._requests.address import Address

__all__ = ["choose", "score"]

_SURVEYED_ROWS = 1000


def choose(
    dataset: ray.data.Dataset,
    task: str | os.PathLike[str],
    *,
    url: str | None = None,
    api_key: str | None = None,
    model: str | None = None,
    workers: int = 1,
    concurrency: int = 8,
    batch_size: int = 256,
    first_index: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    tokenizer: str | None = None,
    **map_options: Any,
) -> ray.data.Dataset:
    """One result for each row of `dataset`, by the task file at `task`.

    Each of the `workers` keeps up to `concurrency` rows in flight. `url`, `api_key`, `model` and `tokenizer` are as for
    `Client`, and `map_options` go to `map_batches`. `first_index` and `calibration` are the command's. A task that
    does not fit the first rows is a `ValueError`, before any request.
    """
    with _as_value_error():
        fitted = None if calibration is None else read_calibration(calibration)
        plan = LabellingPlan(TaskFile.read(Path(task)), first_index=first_index, calibration=fitted)
        address = _address(url, api_key, model, tokenizer)
        return _stage(dataset, plan, address, workers, concurrency, batch_size, map_options)


def score(
    dataset: ray.data.Dataset,
    template: str | None = None,
    *,
    messages: str | None = None,
    assistant_only: bool = False,
    token_ids: bool = False,
    alternatives: int = 0,
    window: int | None = None,
    stride: int | None = None,
    control_tokens: bool = False,
    url: str | None = None,
    api_key: str | None = None,
    model: str | None = None,
    tokenizer: str | None = None,
    workers: int = 1,
    concurrency: int = 8,
    batch_size: int = 256,
    **map_options: Any,
) -> ray.data.Dataset:
    """One score for each row. The arguments are those of `Client.score_rows`, and then those of `choose` here."""
    with _as_value_error():
        plan = ScoringPlan(
            method=Method(alternatives=alternatives, assistant_only=assistant_only, window=window, stride=stride),
            template=template,
            messages=messages,
            lists_tokens=token_ids,
            reads_control_tokens=control_tokens,
        )
        address = _address(url, api_key, model, tokenizer)
        return _stage(dataset, plan, address, workers, concurrency, batch_size, map_options)


def _address(url: str | None, api_key: str | None, model: str | None, tokenizer: str | None) -> Address:
    return Address.of_server(url, api_key, model, settings={"tokenizer": tokenizer} if tokenizer else None)


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        raise ValueError(str(error)) from None


def _stage(
    dataset: ray.data.Dataset,
    plan: Plan,
    address: Address,
    workers: int,
    concurrency: int,
    batch_size: int,
    map_options: dict[str, Any],
) -> ray.data.Dataset:
    if min(workers, concurrency, batch_size) < 1:
        raise ValueError("workers, concurrency and batch_size must be at least 1")
    first_rows = dataset.limit(_SURVEYED_ROWS).iter_batches(batch_format="pyarrow")
    # A worker mostly waits for the server, and a whole core for each could leave none to read the data.
    defaults = {"compute": ray.data.ActorPoolStrategy(size=workers), "num_cpus": 0.25}
    # Ray sizes blocks by bytes, so one could hold hours of work for one worker, and lose them with it.
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        Stage,
        batch_size=batch_size,
        batch_format="pyarrow",
        fn_constructor_args=prepare(plan, first_rows, address, concurrency),
        **(defaults | map_options),
    )
