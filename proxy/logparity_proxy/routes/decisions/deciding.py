"""Asks each question in a prompt of its own, once for each order, and puts the answers together."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

from pydantic import Field

from logparity_contract import rotation
from logparity_contract.calibration import Calibration
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest
from logparity_contract.offload import all_of, offload, take_turn
from logparity_contract.prompt import shared_length
from logparity_contract.questions import MAX_CHOICES, MAX_QUESTIONS, Method, Part, Question
from logparity_contract.requests import Shape, text_of
from logparity_contract.thinking import MayThink
from logparity_proxy.generation import prompts
from logparity_proxy.planning import budget
from logparity_proxy.repairs.lists import calls_at_once
from logparity_proxy.routes.choices.asking import Asking, Outcome, Scorer
from logparity_proxy.routes.choices.request import ChoicesRequest
from logparity_proxy.routes.choices.thinking import Thought
from logparity_proxy.routes.decisions.calibrating import calibrations_for
from logparity_proxy.web.context import RequestContext

_PROMPTS_AT_ONCE = 8  # each may make several calls at once
_TEXT_BYTES = 8  # of memory, for each character of a prompt
Orders = Sequence[list[list[int]]]  # for each question


class DecidingRequest(Shape):
    """The fields that both APIs get from us."""

    model: str | None = None
    orders: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    think: MayThink = None
    reasoning_effort: str | None = None
    calibrations: Annotated[list[Calibration], Field(max_length=MAX_QUESTIONS)] | None = None
    cache_salt: str | None = None

    @property
    def method(self) -> Method:
        return Method(self.orders, self.think, self.reasoning_effort)


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    question: Question
    probabilities: list[float]  # in the order of the question's options
    best: int
    mass: float
    orders: int
    flips: float
    calibration: Calibration | None
    thoughts: list[Thought]

    @property
    def score(self) -> float:
        return math.fsum(level * probability for level, probability in enumerate(self.probabilities))

    @property
    def confidence(self) -> float:
        """0 for an even spread, and 1 for certainty (D4)."""
        count = len(self.probabilities)
        if self.question.type != "score":
            return min(1.0, max(0.0, (count * self.probabilities[self.best] - 1) / (count - 1)))
        spread = math.fsum(chance * abs(level - self.best) for level, chance in enumerate(self.probabilities))
        even = statistics.fmean(abs(level - (count - 1) / 2) for level in range(count))
        return max(0.0, 1 - spread / even)

    @property
    def findings(self) -> Json:
        """What neither API has a field for."""
        found: Json = {"label_mass": self.mass, "orders": self.orders, "flips": self.flips}
        found["calibration"] = self.calibration and self.calibration.digest
        if self.thoughts:
            found["reasoning"] = self.thoughts[0].text
            found["reasoning_cut"] = any(thought.is_cut for thought in self.thoughts)
        return found


@dataclass(frozen=True, slots=True)
class Decided:
    answers: list[Answer]
    input_tokens: int
    repairs: tuple[Repair, ...]

    @property
    def reasoning_tokens(self) -> int:
        return sum(len(thought.ids) for answer in self.answers for thought in answer.thoughts)


async def decide(
    asked: DecidingRequest, subject: Sequence[Part], questions: Sequence[Question], context: RequestContext, param: str
) -> Decided:
    """`subject` is the input, and `param` its name in the request."""
    method, caller = asked.method, context.caller
    orders = await offload(len(context.body), lambda: [question.orders(method) for question in questions])
    budget.check_totals(_passes(method) * sum(map(len, orders)), 0, context.policy)

    scorer = await Scorer.named(asked.model, asked.cache_salt, context)
    parts = [*subject, *(part for question in questions for part in question.instructions)]
    sees_media = not all(isinstance(part, str) for part in parts)
    try:
        repairs = scorer.repairs(sees_media=sees_media, clause=Clause.D1, param="questions")
        given, served, names = asked.calibrations, context.calibrations, (caller.model, asked.model or "")
        calibrations = await offload(len(context.body), calibrations_for, questions, method, names, given, served)
        await _check_least_cost(subject, questions, orders, method, scorer)
        first, *others = askings = await _priced(subject, questions, orders, method, scorer)
        # The first goes alone, so that the others find the input in the server's cache.
        outcomes = [await first.outcomes()]
        at_once = min(_PROMPTS_AT_ONCE, calls_at_once(scorer.model))
        outcomes += await all_of((asking.outcomes() for asking in others), at_once)
    except ApiError as error:
        _in_own_terms(error, param)
        raise
    await scorer.watch.verify_if_needed(caller)
    first.offer_for_audit(outcomes[0][0])

    remaining = iter(outcomes)
    answers = []
    for question, own_orders, calibration in zip(questions, orders, calibrations, strict=True):
        answers.append(_answer(question, own_orders, list(islice(remaining, len(own_orders))), calibration))
        await take_turn()
    return Decided(answers, await offload(len(context.body) * len(askings), _distinct_tokens, askings), repairs)


async def _check_least_cost(
    subject: Sequence[Part], questions: Sequence[Question], orders: Orders, method: Method, scorer: Scorer
) -> None:
    """From the texts alone, since it may take a call to put one into the chat template."""
    model, caller = scorer.model, scorer.context.caller

    async def length(content: str | list[Json]) -> int:
        text = text_of({"content": content})
        await prompts.check_text(text, model, caller, "messages")
        return len((await model.driver.split([text], caller))[0])

    shared, total = await length("".join(part for part in subject if isinstance(part, str))), 0
    for question, own_orders in zip(questions, orders, strict=True):
        least = shared + await length(question.content([], own_orders[0]))
        if least > model.profile.context_length:
            problem = f"has over {least} tokens, and the context holds {model.profile.context_length}"
            raise InvalidRequest("messages", problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
        total += len(own_orders) * _passes(method) * least
        budget.check_totals(0, total, scorer.context.policy)
        await take_turn()


def _passes(method: Method) -> int:
    """Over each prompt: one to score, and one more for a thought."""
    return 2 * method.think.samples if method.think else 1


async def _priced(
    subject: Sequence[Part],
    questions: Sequence[Question],
    orders: Orders,
    method: Method,
    scorer: Scorer,
) -> list[Asking]:
    """Every prompt is tokenized before any is scored, so that no work is done for a request that is then refused."""
    context = scorer.context
    askings: list[Asking] = []
    calls = tokens = 0
    for question, own_orders in zip(questions, orders, strict=True):
        for order in own_orders:
            message = {"role": "user", "content": question.content(subject, order)}
            length = len(text_of(message))
            await context.caller.memory.use(_TEXT_BYTES * length)
            fields = {"messages": [message], "options": question.markers, "literal": {"messages[0]": [(0, length)]}}
            fields |= {"think": method.think, "reasoning_effort": method.reasoning_effort}
            asking = await Asking.of(ChoicesRequest.from_json(fields), scorer, length)
            askings.append(asking.set_aside())
            cost = asking.cost
            calls, tokens = calls + cost.calls, tokens + cost.tokens
            budget.check_totals(context.caller.calls + calls, tokens, context.policy)
            await take_turn()
    return askings


def _answer(
    question: Question, orders: list[list[int]], outcomes: list[list[Outcome]], calibration: Calibration | None
) -> Answer:
    askings = []
    for order, after_thoughts in zip(orders, outcomes, strict=True):
        means = map(statistics.fmean, zip(*(outcome.probabilities for outcome in after_thoughts), strict=True))
        askings.append([probability for _, probability in sorted(zip(order, means, strict=True))])
    probabilities = rotation.combined(askings)
    flips = rotation.flips(askings, max(orders[0], key=probabilities.__getitem__))
    if calibration is not None:
        probabilities = calibration.apply(question.labels, probabilities)
    every = [outcome for after_thoughts in outcomes for outcome in after_thoughts]
    masses = (math.fsum(math.exp(option.counted_logprob) for option in outcome.scored) for outcome in every)
    return Answer(
        question=question,
        probabilities=probabilities,
        best=max(orders[0], key=probabilities.__getitem__),  # so that a tie does not go by the caller's order
        mass=statistics.fmean(masses),
        orders=len(orders),
        flips=flips,
        calibration=calibration,
        thoughts=[outcome.thought for outcome in every if outcome.thought is not None],
    )


def _distinct_tokens(askings: Sequence[Asking]) -> int:
    """What the prompts share with the first counts once."""
    first, *others = [asking.thinker.prompt if asking.thinker else asking.split.context for asking in askings]
    return len(first) + sum(len(other) - shared_length(first, other) for other in others)


def _in_own_terms(error: ApiError, param: str) -> None:
    """The caller has sent none of the fields of a request for choices."""
    if (error.param or "").partition("[")[0] in ("messages", "prompt", "literal", "options"):
        if isinstance(error, InvalidRequest):
            error.message = f"{param} with a question: {error.problem}"
        error.param = param
