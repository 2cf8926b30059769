"""The stage on a real local Ray."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from logparity._datasets.stage import Stage, prepare
from logparity._errors import CommandError
from logparity._labelling.survey import LabellingPlan
from logparity._labelling.task_file import TaskFile
from logparity._requests import background
from logparity._requests.address import Address
from tests.labelling.running import save

TASK = """
prompt: "{{ meta.question }} {% for option in options %}{{ option.marker }}. {{ option }} {% endfor %}"
options_from: choices
markers: [A, B, C]
rotate: true
shorten: meta.question
answer_index: truth
"""
ROWS = [
    {
        "id": number,
        "meta": {"question": {7: None, 8: "long " * 400}.get(number % 50, f"Question {number}?")},
        "choices": [f"option {number + at}" for at in range(2 + number % 2)],
        "truth": number % 3 if number % 5 else None,
    }
    for number in range(400)
]


def workers_below(process):
    found = []
    with suppress(OSError):  # it has just ended
        if Path(f"/proc/{process}/cmdline").read_text().startswith("ray::MapWorker"):
            found.append(process)
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            found += [worker for child in children.read_text().split() for worker in workers_below(int(child))]
    return sorted(set(found))


def by_id(*paths):
    rows = [row for path in paths for row in pyarrow.parquet.read_table(path).to_pylist()]
    placeless = [{key: value for key, value in row.items() if key not in ("input", "line")} for row in rows]
    return sorted(placeless, key=lambda row: row["row"]["id"])


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_ray_with_a_killed_worker_and_three_shards_give_one_process_rows(label, server):
    save("task.yaml", TASK)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    command = ["--task", "task.yaml", "--input", "rows.parquet", "--output"]
    assert "392 rows labelled, 8 bad" in label.run(*command, "whole.parquet").stderr
    needed = len(server.prompts)
    for shard in range(3):
        label.run(*command, f"{shard}.parquet", "--shard", f"{shard}/3")
    assert by_id("0.parquet", "1.parquet", "2.parquet") == by_id("whole.parquet")

    server.reset()
    workers, in_flight = [], 0

    async def kill_one_of_two(_):
        nonlocal in_flight
        in_flight += 1
        if in_flight > 8 and len(server.prompts) > 100 and not workers:  # more than one worker's, so both are at work
            workers.extend(workers_below(driver.pid))
            os.kill(workers[0], signal.SIGKILL)
        await asyncio.sleep(0.01 if workers else 0.3)
        in_flight -= 1

    server.before = kill_one_of_two
    program = [sys.executable, Path(__file__).with_name("on_ray.py"), server.url, "task.yaml"]
    with subprocess.Popen([*program, Path("rows.parquet").resolve(), Path("on_ray").resolve()]) as driver:
        assert driver.wait() == 0
    assert len(workers) == 2
    assert len(server.prompts) > needed, "the killed worker had no rows to lose"
    assert by_id("on_ray") == by_id("whole.parquet")
    print(f"\n{len(ROWS)} rows; {needed} requests in one process, and {len(server.prompts)} on Ray")


def test_a_stage_counts_known_answers_from_the_first_index(server):
    task = 'prompt: "{{ text }}"\noptions: [a, b]\nanswer_index: truth\n'
    table, address = pyarrow.Table.from_pylist([{"text": "x", "truth": 1}]), Address.of_server(server.url, None, None)
    with pytest.raises(CommandError, match="index 0"):
        prepare(LabellingPlan(TaskFile(task, "task")), [table], address, 1)
    stage = Stage(*prepare(LabellingPlan(TaskFile(task, "task"), first_index=1), [table], address, 1))
    assert stage(table)["answer"].to_pylist() == ["a"]
    background.run(stage._asker.connection.aclose())  # on Ray it ends with the process


def test_an_undefined_field_is_found_before_the_stage_starts():
    plan = LabellingPlan(TaskFile(TASK.replace("from: choices", "from: options"), "task"))
    with pytest.raises(CommandError, match="No row has the field 'options'"):
        prepare(plan, [pyarrow.Table.from_pylist(ROWS)], None, 1)
