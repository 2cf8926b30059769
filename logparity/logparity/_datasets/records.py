"""What is written for each row: a head that the input and the task settle, and a result that the model does."""

import msgspec

from logparity._datasets.task import RowTask
from logparity._files.reading import Row
from logparity_contract.entries import Json

FORMAT_VERSION = 1
_HEAD_KEYS = ("version", "task", "input", "line", "row", "answer")


def record_of(task: RowTask, input_name: str | None, row: Row, result: Json) -> Json:
    """`input_name` is None where there is only one."""
    answer = None if row.fields is None else task.known_answer(row.fields)
    return {
        "version": FORMAT_VERSION,
        "task": task.digest,
        **({} if input_name is None else {"input": input_name}),
        "line": row.line,
        "row": row.fields,
        **({} if answer is None else {"answer": answer}),
        **task.presented(result),
    }


def result_in(record: Json) -> Json:
    return {key: value for key, value in record.items() if key not in _HEAD_KEYS}


def encoded(record: Json) -> bytes:
    return msgspec.json.encode(record) + b"\n"  # orjson has no integers past 64 bits
