"""Looks at the input before any request, so that a fault of the whole run costs none."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from logparity._datasets.fields import BadRow, Fields, Misfit, MissingField, value_of
from logparity._datasets.pictures import BadPicture, Pictures
from logparity._files.reading import CommandError, folded
from logparity._labelling.bounds import TooCostly
from logparity._labelling.flags import Flags
from logparity._labelling.run import text_to_shorten
from logparity._labelling.task import KnownAnswer, Task
from logparity._labelling.task_file import TaskFile

Description = Flags | TaskFile
PlacedRows = Iterable[tuple[str, Fields | None]]  # each with its place, for messages; None if it cannot be read

_LISTED_FIELDS = 12
_COSTLY_ROWS = 3


@dataclass(frozen=True, slots=True)
class Survey:
    task: Task
    rows: int
    warnings: list[str]


def answer_in(field: str, *, is_index: bool) -> KnownAnswer:
    return KnownAnswer(partial(value_of, name=field), is_index)


def survey(
    description: Description, rows: PlacedRows, answer: KnownAnswer | None = None, first_index: int | None = None
) -> Survey:
    """It goes through `rows` twice. `answer` takes the place of a task file's."""
    wanted = set(map(folded, [*description.header.required, *description.header.optional]))
    present: set[str] = set()
    count, is_any_read = 0, False
    for _, fields in rows:
        count += 1
        is_any_read |= fields is not None
        if fields and present != wanted:
            present |= wanted.intersection(map(folded, fields))
    task = description.task(present if is_any_read else wanted)
    if answer:
        task = replace(task, answer=answer)
    _check_fit(task, rows, set(map(folded, task.fields)) - present)
    warnings = description.warnings(present) if is_any_read else []
    task = counting_from(task, first_index)
    if first_index is None and task.answer and task.answer.is_index:
        _check_first_index(task, rows)
    if task.answer:
        _check_answers(task, rows)
    return Survey(task, count, warnings)


def counting_from(task: Task, first_index: int | None) -> Task:
    if first_index is None:
        return task
    if task.answer is None or not task.answer.is_index:
        raise CommandError("--first-index needs --answer-index, or a task's `answer_index`.")
    return replace(task, answer=replace(task.answer, first_index=first_index))


def _check_fit(task: Task, rows: PlacedRows, absent: set[str]) -> None:
    """A field that no row has may still be in order, if the template only tests for it."""
    has_fitted, first_misfit, too_costly = False, None, 0
    for place, fields in rows:
        if fields is None:
            continue
        try:
            task.questions(fields)
            if task.shortening:
                text_to_shorten(fields, task.shortening.path)
            has_fitted = True
        except Misfit as misfit:
            if isinstance(misfit, MissingField) and folded(misfit.name) in absent:
                known = ", ".join(map(repr, list(fields)[:_LISTED_FIELDS])) or "none"
                raise CommandError(f"No row has the field {misfit.name!r}. Those of {place} are {known}.") from None
            first_misfit = first_misfit or f"{place}: {misfit}"
            too_costly += isinstance(misfit, TooCostly)
            if too_costly == _COSTLY_ROWS and not has_fitted:  # each may take seconds
                raise CommandError(f"The task fits none of the first rows. {first_misfit}.") from None
        except BadRow:
            continue
        if has_fitted and not absent:
            return
    if first_misfit and not has_fitted:
        raise CommandError(f"The task fits no row. {first_misfit}.")


def check_pictures(task: Task, rows: Iterable[tuple[str, Fields | None, Pictures]]) -> None:
    """If those of no row can be sent, the fault is the run's."""
    first_fault = None
    for place, fields, pictures in rows:
        try:
            if fields is not None:
                pictures.attached([task.questions(fields)[0].body])
                return
        except BadPicture as fault:
            first_fault = first_fault or f"{place}: {fault}"
        except BadRow:
            continue
    if first_fault:
        raise CommandError(f"No row's picture can be sent. {first_fault}.")


def _check_first_index(task: Task, rows: PlacedRows) -> None:
    """Indexes from 1 would each name the wrong option, and only the last would name none."""
    past_the_end, has_any = None, False
    for place, fields in rows:
        answer = None if fields is None else task.known_answer(fields)
        if fields is None or answer is None:
            continue
        labels = task.labels(fields)
        if answer == labels[0]:
            return
        has_any |= answer in labels
        if answer.removesuffix(".0") == f"index {len(labels)}":
            past_the_end = past_the_end or f"{place} has {len(labels)} for as many options"
    if has_any or past_the_end:
        sign = f", and {past_the_end}" if past_the_end else ""
        raise CommandError(
            f"No known answer has the index 0{sign}. Say which is the first: --first-index 1 or --first-index 0."
        )


def _check_answers(task: Task, rows: PlacedRows) -> None:
    assert task.answer is not None
    first_fault = None
    for place, fields in rows:
        if fields is None:
            continue
        try:
            task.answer.read(fields)
            answer, labels = task.known_answer(fields), task.labels(fields)
        except Misfit as misfit:
            first_fault = first_fault or f"{place}: {misfit}"
            continue
        except BadRow:
            continue
        if answer in labels:
            return
        if answer is not None:
            advice = (
                f"Indexes count from {task.answer.first_index}"
                if task.answer.is_index
                else "For an index, use --answer-index"
            )
            first_fault = first_fault or f"{place}: {answer!r} is not among {labels[:_LISTED_FIELDS]}. {advice}"
    if first_fault:
        raise CommandError(f"No row's known answer names one of its labels. {first_fault}.")
