"""Makes a labelling task from its description and the rows, and checks their pictures and known answers."""

from dataclasses import dataclass, replace
from functools import partial

from logparity._datasets.fields import BadRow, Fields, Misfit, MissingField, value_of
from logparity._datasets.pictures import BadPicture
from logparity._datasets.survey import LISTED_FIELDS, check_fit, fields_present
from logparity._datasets.task import PlacedRows, Survey
from logparity._errors import CommandError
from logparity._files.dialects import Header
from logparity._files.reading import folded
from logparity._labelling.flags import Flags
from logparity._labelling.labelling import Labelling
from logparity._labelling.run import text_to_shorten
from logparity._labelling.task import KnownAnswer, Task
from logparity._labelling.task_file import TaskFile
from logparity_contract.calibration import Calibration

USUAL_PRECISION = 0.9


@dataclass(frozen=True, slots=True)
class LabellingPlan:
    description: Flags | TaskFile
    answer: str | None = None  # a field, which takes the place of a task file's answer
    answer_index: str | None = None
    first_index: int | None = None
    calibration: Calibration | None = None
    precision: float = USUAL_PRECISION

    def __post_init__(self) -> None:
        if self.answer and self.answer_index:
            raise CommandError("Give --answer or --answer-index, not both.")
        if not 0 < self.precision <= 1:
            raise CommandError("--precision is a share above 0 and at most 1, such as 0.95.")

    @property
    def header(self) -> Header:
        return self.description.header

    def survey(self, rows: PlacedRows) -> Survey:
        present, count = fields_present(self.header, rows)
        labelling = self.task(present)
        task = labelling.task
        check_fit(partial(_try, task), rows, set(map(folded, task.fields)) - present)
        warnings = self._check_known_answers(task, rows)
        if task.has_images:
            _check_pictures(task, rows)
        return Survey(labelling, count, [*self.description.warnings(present), *warnings])

    def _check_known_answers(self, task: Task, rows: PlacedRows) -> list[str]:
        """Gives warnings. A task that was calibrated on known rows is meant to go on to new ones."""
        if task.answer is None:
            return []
        if not (self.answer or self.answer_index) and (name := _absent_field(task.answer, rows)):
            absent = f"The task reads known answers, and no row has the field {name!r}"
            if self.calibration is None:
                key = "answer_index" if task.answer.is_index else "answer"
                raise CommandError(f"{absent}. Correct its name; or for rows without answers, leave `{key}` out.")
            return [f"{absent}, so there is no accuracy."]
        if task.answer.is_index and self.first_index is None:
            _check_first_index(task, rows)
        _check_answers(task, rows)
        return []

    def task(self, present: set[str]) -> Labelling:
        task = self.description.task(present)
        if field := self.answer or self.answer_index:
            task = replace(task, answer=KnownAnswer(partial(value_of, name=field), bool(self.answer_index)))
        if self.first_index is not None:
            if task.answer is None or not task.answer.is_index:
                raise CommandError("--first-index needs --answer-index, or a task's `answer_index`.")
            task = replace(task, answer=replace(task.answer, first_index=self.first_index))
        return Labelling(task, self.calibration, self.precision)


def _try(task: Task, row: Fields) -> None:
    task.questions(row)
    if task.shortening:
        text_to_shorten(row, task.shortening.path)


def _check_pictures(task: Task, rows: PlacedRows) -> None:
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


def _absent_field(answer: KnownAnswer, rows: PlacedRows) -> str | None:
    """A field that the answer needs, if every row lacks one."""
    name = None
    for _, fields, _ in rows:
        try:
            if fields is not None:
                answer.read(fields)
                return None
        except MissingField as missing:
            name = name or missing.name
        except BadRow:
            return None
    return name


def _check_first_index(task: Task, rows: PlacedRows) -> None:
    """Indexes from 1 would each name the wrong option, and only the last would name none."""
    past_the_end, has_any = None, False
    for place, fields, _ in rows:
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
    for place, fields, _ in rows:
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
            first_fault = first_fault or f"{place}: {answer!r} is not among {labels[:LISTED_FIELDS]}. {advice}"
    if first_fault:
        raise CommandError(f"No row's known answer names one of its labels. {first_fault}.")
