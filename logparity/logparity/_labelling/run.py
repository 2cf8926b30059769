"""Gets one row's result, and tells a row's own faults from those of the run."""

import asyncio
import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from logparity._datasets.fields import BadRow, Fields, Misfit, as_text, key_of, value_of
from logparity._datasets.pictures import Pictures
from logparity._errors import LogparityError, misconfigured
from logparity._labelling.task import Question, Task
from logparity._requests.asking import Asker
from logparity._results import Choices, Option, read_choices, without_longer
from logparity_contract import paths, rotation
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json, log_of_sum
from logparity_contract.errors import ErrorCode

# A refusal costs no pass of the model, so small steps down are cheaper than a search.
_KEPT_EACH_STEP = 0.9
# A word between brackets, as models name their control tokens. MiniMax's brackets face either way.
_TAG = re.compile(r'<[^<>\s]+>|[\[\]\u3008\u25c1](?=[^\s"\[\]]{0,8}[A-Za-z])[^\s"\[\]]{1,64}[\[\]\u3009\u25b7]')


class _TooLong(BadRow):
    pass


async def result_of(row: Fields, task: Task, asker: Asker, pictures: Pictures) -> Json:
    """A passing failure is never a row's result: it is raised."""
    try:
        try:
            return await _label(row, task, asker, pictures)
        except _TooLong as refusal:
            return await _label_shortened(row, task, asker, pictures, refusal)
    except BadRow as problem:
        return {"error": str(problem)}


async def _label(row: Fields, task: Task, asker: Asker, pictures: Pictures) -> Json:
    questions = task.questions(row)
    bodies, files = [question.body for question in questions], None
    if task.has_images:
        bodies, files = await asyncio.to_thread(pictures.attached, bodies)
    if task.thinks:  # a thought is seldom the same twice, so models are told apart by their values without one
        bodies = [*bodies, {name: value for name, value in bodies[0].items() if name != "think"}]
    try:
        replies = [read_choices(await asker.ask(paths.CHOICES, body)) for body in bodies]
    except LogparityError as error:
        raise _as_the_rows_fault(error, task) or error from None
    except (LookupError, TypeError):
        raise misconfigured(f"The reply of {asker.connection.address.name} is not this release's.") from None
    labels, replies, unthought = task.labels(row), replies[: len(questions)], replies[len(questions) :]
    result = _combined(labels, questions, replies, task) | ({"pictures": files} if files else {})
    if task.thinks:
        result |= {"reasoning": replies[0].reasoning, "reasoning_cut": any(reply.reasoning_cut for reply in replies)}
        result["without_thought"] = _logprobs(labels, questions[:1], unthought)
    return result | _counted(replies) if _needs_counting(row, questions[0]) else result


def is_outdated(row: Fields, result: Json, task: Task) -> bool:
    """Releases that wrote no `mass` counted options that overlap twice, and read a row's text as control tokens."""
    try:
        return "mass" not in result and _needs_counting(row, task.questions(row)[0])
    except BadRow:
        return False


def has_other_orders(result: Json, task: Task) -> bool:
    """Releases that wrote no `flips` took the mean of the orders' probabilities, and asked in every order."""
    return task.orders is not None and "flips" not in result


def has_other_pictures(row: Fields, result: Json, task: Task, pictures: Pictures) -> bool:
    """Files that have gone leave their result standing."""
    try:
        return "pictures" in result and result["pictures"] != pictures.digest([one.body for one in task.questions(row)])
    except BadRow:
        return False


def has_tags(row: Fields) -> bool:
    return _TAG.search(as_text(row)) is not None


def _needs_counting(row: Fields, question: Question) -> bool:
    options = sorted(option.lstrip() for option in question.body["options"])
    overlaps = any(longer.startswith(shorter) for shorter, longer in pairwise(options))
    return overlaps or bool(question.body.get("terminator")) or has_tags(row)


def _counted(replies: list[Choices]) -> Json:
    options = [option for reply in replies for option in reply.options]
    mass = math.fsum(math.exp(option.counted_logprob) for option in options) / len(replies)
    uncounted = math.fsum(option.uncounted for option in options) / len(replies)
    return {"mass": mass, **({"uncounted": uncounted} if uncounted else {})}


async def _label_shortened(row: Fields, task: Task, asker: Asker, pictures: Pictures, refusal: _TooLong) -> Json:
    if task.shortening is None:
        raise refusal
    path, text = task.shortening.path, text_to_shorten(row, task.shortening.path)
    kept = len(text)
    while kept := int(kept * _KEPT_EACH_STEP):
        part = text[:kept] if task.shortening.keep == "start" else text[-kept:]
        try:
            return await _label(_replaced(row, path, part), task, asker, pictures) | {"kept_characters": kept}
        except _TooLong:
            continue
    raise BadRow(f"{refusal}, and shortening {'.'.join(path)!r} is not enough")


def text_to_shorten(row: Fields, path: Sequence[str]) -> str:
    value: Any = row
    for name in path:
        value = value_of(value if isinstance(value, dict) else {}, name)
    if not isinstance(value, str):
        raise Misfit(f"its field {'.'.join(path)!r} is not text, so it cannot be shortened")
    return value


def _replaced(row: Fields, path: Sequence[str], text: str) -> Fields:
    key = str(key_of(row, path[0]))
    return {**row, key: _replaced(row[key], path[1:], text) if path[1:] else text}


def _as_the_rows_fault(error: LogparityError, task: Task) -> BadRow | None:
    param = error.param or ""
    if error.clause == Clause.S3 or (param == "literal" and error.clause == Clause.S8):
        return BadRow(error.message)
    if param.startswith("options"):
        return BadRow(error.message) if error.status == 400 and task.fixed_labels is None else None
    if error.status == 413 and task.has_images:  # a shorter text would not help
        return BadRow(error.message)
    if error.status == 413 or error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED:
        return _TooLong(error.message)
    if error.status == 400 and param == "prompt":
        return (_TooLong if error.clause == Clause.S1 else BadRow)(error.message)
    # Servers name no field when they cannot fetch or decode an image, or when a template refuses a conversation.
    if (
        error.status == 400
        and (task.has_images or task.has_rows_messages)
        and error.code != ErrorCode.UNSUPPORTED_BY_BACKEND
    ):
        return BadRow(error.message)
    return None


def _combined(labels: list[str], questions: list[Question], replies: list[Choices], task: Task) -> Json:
    """A label's probability is the sum over its wordings. Its `logprobs` are those of its mean over the orders."""
    askings = []
    for question, reply in zip(questions, replies, strict=True):
        askings.append(dict.fromkeys(labels, 0.0))
        for label, option in zip(question.labels, reply.options, strict=True):
            askings[-1][label] += option.probability
    columns = [list(asking.values()) for asking in askings]
    probabilities = dict(zip(askings[0], rotation.combined(columns), strict=True)) if askings[1:] else askings[0]
    choice = max(questions[0].labels, key=probabilities.__getitem__)
    inexact = list(dict.fromkeys(clause for reply in replies for clause in reply.inexact))
    return {
        "choice": choice,
        "probabilities": probabilities,
        "logprobs": _logprobs(labels, questions, replies),
        "healed": replies[0].healed,
        "model": replies[0].model,
        **({"inexact": inexact} if inexact else {}),
        **({"flips": rotation.flips(columns, list(probabilities).index(choice))} if task.orders else {}),
        **task.decision,
    }


def _logprobs(labels: list[str], questions: list[Question], replies: list[Choices]) -> dict[str, float]:
    logprobs: dict[str, list[float]] = {label: [] for label in labels}
    for question, reply in zip(questions, replies, strict=True):
        wordings: dict[str, list[Option]] = {label: [] for label in question.labels}
        for label, option in zip(question.labels, reply.options, strict=True):
            wordings[label].append(option)
        for label, options in wordings.items():
            logprobs[label] += [option.logprob for option in without_longer(options)]
    return {label: _averaged(values, len(replies)) for label, values in logprobs.items()}


def _averaged(logprobs: list[float], orders: int) -> float:
    return logprobs[0] if len(logprobs) == orders == 1 else log_of_sum(logprobs) - math.log(orders)
