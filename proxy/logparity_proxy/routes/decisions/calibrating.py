"""Finds each question's calibration. One that was meant for it and does not fit is an error, never left out (D5)."""

from collections.abc import Sequence

from logparity_contract.calibration import Calibration
from logparity_contract.clauses import Clause
from logparity_contract.errors import ApiError, ErrorCode, quoted
from logparity_contract.questions import WORDING, Method, Question


def calibrations_for(
    questions: Sequence[Question],
    method: Method,
    names: Sequence[str],
    given: Sequence[Calibration] | None,
    served: Sequence[Calibration],
) -> list[Calibration | None]:
    """A request's own take the place of those that the proxy was started with. `names` are the model's."""
    offered = served if given is None else given
    if not offered:
        return [None] * len(questions)
    digests = [question.digest(method) for question in questions]
    for place, calibration in enumerate(given or ()):
        if calibration.wording != WORDING:
            raise _unfit(f"Calibration {place} was not fitted on wording {WORDING} of decisions")
        if calibration.question not in digests:
            raise _unfit(f"Calibration {place} was fitted on another question, or with other `orders` or `think`")
    return [_only_one(question, digest, names, offered) for question, digest in zip(questions, digests, strict=True)]


def _only_one(
    question: Question, digest: str, names: Sequence[str], offered: Sequence[Calibration]
) -> Calibration | None:
    if not (meant := [calibration for calibration in offered if calibration.question == digest]):
        return None
    if not (fitting := [calibration for calibration in meant if calibration.model in names]):
        raise _unfit(f"A question's calibration was fitted on {quoted(meant[0].model)}, not on {quoted(names[0])}")
    if len(fitting) > 1:
        raise _unfit("A question has two calibrations")
    if not fitting[0].fits(question.labels):
        raise _unfit("A calibration's prior has other labels than its question")
    return fitting[0]


def _unfit(problem: str) -> ApiError:
    remedy = "Fit one with `logparity calibrate`, or send `calibrations: []` for answers without any"
    return ApiError(400, problem, param="calibrations", code=ErrorCode.INVALID_VALUE, clause=Clause.D5, remedy=remedy)
