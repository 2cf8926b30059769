"""`POST /v1/decisions`, in OpenAI's shape."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.offload import offload
from logparity_contract.questions import (
    MAX_CHOICES,
    MAX_LEVELS,
    MAX_QUESTIONS,
    WORDING,
    Option,
    Part,
    Question,
    QuestionType,
    choice_labels,
)
from logparity_contract.requests import Shape
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.routes.decisions import inputs
from logparity_proxy.routes.decisions.deciding import Answer, DecidingRequest, decide
from logparity_proxy.web import pieces
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import plan_headers, written_response

_ANSWERS_AT_ONCE = 8


class _Closed(Shape):
    model_config = ConfigDict(extra="forbid")  # no server sees the request, so an unknown field would do nothing


class _Choice(_Closed):
    value: Any
    description: str | None = None


class _Level(_Closed):
    label: Annotated[str, Field(min_length=1)]
    description: str | None = None


class _Question(_Closed):
    type: QuestionType
    instructions: Any
    name: str | None = None
    choices: Annotated[list[_Choice], Field(min_length=2, max_length=MAX_CHOICES)] | None = None
    levels: Annotated[list[_Level], Field(min_length=2, max_length=MAX_LEVELS)] | None = None

    def typed(self, param: str) -> Question:
        if inputs.is_blank(instructions := inputs.parts_of(self.instructions, f"{param}.instructions")):
            raise InvalidRequest(f"{param}.instructions", "must not be empty")
        for name, kind in (("choices", "choice"), ("levels", "score")):
            if (getattr(self, name) is not None) != (self.type == kind):
                raise InvalidRequest(f"{param}.{name}", f"goes together with the type `{kind}`")
        if self.levels is not None:
            return Question("score", instructions, [Option(one.label, one.description or "") for one in self.levels])
        if self.choices is None:
            return Question.predicate(instructions)
        for place, choice in enumerate(self.choices):
            if not isinstance(choice.value, str | bool) or choice.value == "":
                raise InvalidRequest(f"{param}.choices[{place}].value", "must be a boolean, or text that is not empty")
        labels = choice_labels([choice.value for choice in self.choices])
        if len(set(labels)) < len(labels):
            raise InvalidRequest(f"{param}.choices", "has a value twice")
        options = [Option(label, one.description or "") for label, one in zip(labels, self.choices, strict=True)]
        return Question("choice", instructions, options)


class DecisionsRequest(DecidingRequest):
    input: Any
    questions: list[_Question] = Field(min_length=1, max_length=MAX_QUESTIONS)
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    safety_identifier: str | None = None
    user: str | None = None

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        for name in self.model_extra or ():
            raise InvalidRequest(name, "is not a field of this route")
        is_list = isinstance(self.input, list) and self.input and all(isinstance(item, dict) for item in self.input)
        if not (is_list or isinstance(self.input, str)):
            raise InvalidRequest("input", "must be a string, or a list of one or more items")
        return self

    def typed(self) -> tuple[list[Part], list[Question]]:
        questions = [question.typed(f"questions[{place}]") for place, question in enumerate(self.questions)]
        return inputs.input_of(self.input), questions


async def decisions(request: Request) -> Response:
    context = context_of(request)
    asked = await context.parse(DecisionsRequest.from_json)
    subject, questions = await offload(4 * len(context.body), asked.typed)
    decided = await decide(asked, subject, questions, context, "input")
    read, thought = decided.input_tokens, decided.reasoning_tokens
    pairs = list(zip(asked.questions, decided.answers, strict=True))
    reply = {
        "model": context.caller.model,
        "wording": WORDING,
        "answers": pieces.array_of(pairs, lambda run: [_written(*pair) for pair in run], _ANSWERS_AT_ONCE),
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": thought,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": read + thought,
        },
    }
    return written_response(pieces.write(reply | inexact_field(context.caller)), plan_headers("raw", decided.repairs))


def _written(question: _Question, answer: Answer) -> Json:
    written: Json = {"type": question.type, "name": question.name}
    if question.choices is not None:
        pairs = zip(question.choices, answer.probabilities, strict=True)
        written["choice"], written["confidence"] = question.choices[answer.best].value, answer.confidence
        written["probabilities"] = [{"value": choice.value, "probability": chance} for choice, chance in pairs]
    elif question.levels is not None:
        written["score"], written["confidence"] = answer.score, answer.confidence
        written["probabilities"] = [
            {"value": place, "label": level.label, "probability": answer.probabilities[place]}
            for place, level in enumerate(question.levels)
        ]
    else:
        written["probability"] = answer.probabilities[0]
    return written | answer.findings
