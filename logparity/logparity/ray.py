"""`logparity choose` as a stage of Ray Data. It needs the `ray` extra."""

import os
from pathlib import Path
from typing import Any

import ray.data

from logparity._datasets.stage import Stage, check_task
from logparity._files.reading import CommandError
from logparity._labelling.task_file import TaskFile
from logparity._requests.asking import Endpoint

__all__ = ["choose"]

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
    **map_options: Any,
) -> ray.data.Dataset:
    """One result for each row of `dataset`, by the task file at `task`.

    Each of the `workers` keeps up to `concurrency` rows in flight. `url`, `api_key` and `model` are as for `Client`,
    and `map_options` go to `map_batches`. `first_index` is the command's `--first-index`. A task that does not fit
    the first rows is a `ValueError`, before any request.
    """
    if min(workers, concurrency, batch_size) < 1:
        raise ValueError("workers, concurrency and batch_size must be at least 1")
    endpoint = Endpoint.of(url, api_key, model)
    try:
        description = TaskFile.read(Path(task))
        first_rows = dataset.limit(_SURVEYED_ROWS).iter_batches(batch_format="pyarrow")
        witnesses = check_task(description, first_rows, endpoint, first_index)
    except CommandError as error:
        raise ValueError(str(error)) from None
    # A worker mostly waits for the proxy, and a whole core for each could leave none to read the data.
    defaults = {"compute": ray.data.ActorPoolStrategy(size=workers), "num_cpus": 0.25}
    # Ray sizes blocks by bytes, so one could hold hours of work for one worker, and lose them with it.
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        Stage,
        batch_size=batch_size,
        batch_format="pyarrow",
        fn_constructor_args=(description.text, description.name, endpoint, concurrency, witnesses, first_index),
        **(defaults | map_options),
    )
