"""`POST /v1/systemone`, in TypeSafe's shape. Its errors are that API's too, and its extensions begin with `x_`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest
from logparity_contract.offload import offload
from logparity_contract.questions import MAX_CHOICES, MAX_LEVELS, MAX_QUESTIONS, WORDING, Option, Question
from logparity_contract.requests import Shape
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.routes.decisions.deciding import Answer, DecidingRequest, decide
from logparity_proxy.routes.decisions.inputs import as_text
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import JsonResponse, error_response, plan_headers

DEFAULT_MODEL = "jev-latest"  # which the API's clients send unless told otherwise
_INVALID = (ErrorCode.INVALID_JSON, ErrorCode.INVALID_VALUE, ErrorCode.CONTEXT_LENGTH_EXCEEDED)
_WITHOUT_INSTRUCTIONS = {
    "noul": "Does this hold for the text above?",
    "choice": "Which option fits the text above?",
    "score": "Which level fits the text above?",
}


class _Invalid(InvalidRequest):
    """A question's id may hold any character, so its place is kept as a list."""

    def __init__(self, place: Sequence[str | int], problem: str) -> None:
        super().__init__(".".join(map(str, place)), problem)
        self.place = place


class _Question(Shape):
    type: Literal["noul", "choice", "score"]
    instructions: Any = None
    criteria: Any = None

    def typed(self, name: str) -> Question:
        given, criteria, place = as_text(self.instructions), self.criteria, ("questions", name, "criteria")
        instructions = [given if given.strip() else _WITHOUT_INSTRUCTIONS[self.type]]
        if self.type == "choice":
            if not (isinstance(criteria, dict) and 2 <= len(criteria) <= MAX_CHOICES and all(criteria)):
                raise _Invalid(place, f"must map 2 to {MAX_CHOICES} names to their descriptions")
            return Question("choice", instructions, [Option(label, as_text(text)) for label, text in criteria.items()])
        if self.type == "score":
            if not (isinstance(criteria, list) and 2 <= len(criteria) <= MAX_LEVELS and all(map(as_text, criteria))):
                raise _Invalid(place, f"must list the descriptions of 2 to {MAX_LEVELS} levels")
            return Question("score", instructions, [Option(as_text(level)) for level in criteria])
        criteria = {} if criteria is None else criteria
        if not (isinstance(criteria, dict) and criteria.keys() <= {"true", "false"}):
            raise _Invalid(place, "may describe `true` and `false`, and nothing else")
        meanings = [as_text(criteria.get(side)) for side in ("true", "false")]
        if not "".join([given, *meanings]).strip():
            raise _Invalid(place[:2], "needs instructions or criteria")
        return Question.predicate(instructions, *meanings)


class SystemOneRequest(DecidingRequest):
    state: Any
    questions: dict[Annotated[str, Field(min_length=1)], _Question] = Field(min_length=1, max_length=MAX_QUESTIONS)

    @classmethod
    def read(cls, document: Json) -> Self:
        if document.get("assets"):
            raise _Invalid(["assets"], "are not taken; send pictures to /v1/decisions")
        try:
            return cls.model_validate({name: value for name, value in document.items() if value is not None})
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            raise _Invalid(first["loc"], first["msg"].removeprefix("Value error, ")) from None

    def typed(self) -> list[Question]:
        return [question.typed(name) for name, question in self.questions.items()]


async def systemone(request: Request) -> Response:
    context = context_of(request)
    asked, caller = await context.parse(SystemOneRequest.read), context.caller
    questions = await offload(4 * len(context.body), asked.typed)
    if asked.model == DEFAULT_MODEL and context.models.known(DEFAULT_MODEL, caller) is None:
        asked.model = None
    state = await offload(len(context.body), as_text, asked.state)
    decided = await decide(asked, [state], questions, context, "state")
    answers = map(_written, asked.questions.values(), decided.answers)
    reply = {
        "model": caller.model,
        "answers": await offload(len(context.body), lambda: dict(zip(asked.questions, answers, strict=True))),
        "usage": {"input_tokens": decided.input_tokens, "output_tokens": decided.reasoning_tokens},
    }
    extensions = _extensions({"wording": WORDING} | inexact_field(caller))
    return JsonResponse(reply | extensions, headers=plan_headers("raw", decided.repairs))


def _written(question: _Question, answer: Answer) -> Json:
    written: Json = {"type": question.type}
    if question.type == "choice":
        labels = answer.question.labels
        written["choice"], written["confidence"] = labels[answer.best], answer.confidence
        written["probabilities"] = dict(zip(labels, answer.probabilities, strict=True))
    elif question.type == "score":
        written["score"], written["confidence"] = answer.score, answer.confidence
        written["legend"] = {str(level): text for level, text in enumerate(question.criteria)}
        written["probabilities"] = {str(level): chance for level, chance in enumerate(answer.probabilities)}
    else:
        written["noul"] = answer.probabilities[0]
    return written | _extensions(answer.findings)


def _extensions(fields: Json) -> Json:
    return {f"x_{name}": value for name, value in fields.items()}


def systemone_error(error: ApiError) -> Response:
    if error.code in _INVALID:
        place = error.place if isinstance(error, _Invalid) else [error.param] if error.param else []
        message = error.problem if isinstance(error, _Invalid) else error.message
        return JsonResponse({"detail": [{"loc": ["body", *place], "msg": message, "type": error.code}]}, 422)
    fields = error.body()["error"]
    detail = {"error_type": fields.pop("type"), "message": fields.pop("message")} | _extensions(fields)
    return error_response(error, {"detail": detail})
