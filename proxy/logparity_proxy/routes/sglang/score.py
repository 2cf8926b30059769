"""SGLang's `/v1/score`: the probabilities of some tokens as the next after each of several texts (S6)."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.errors import InvalidRequest, Unsupported
from logparity_contract.offload import all_of, offload
from logparity_contract.requests import MAX_SEQUENCES, Shape, is_id_list
from logparity_proxy.generation import prompts
from logparity_proxy.planning import budget, unverified
from logparity_proxy.planning.memory import CHOICES_AT_ONCE, cost_of_entries
from logparity_proxy.planning.planner import plan_choices
from logparity_proxy.repairs.rescore import check_length
from logparity_proxy.routes import passthrough
from logparity_proxy.routes.choices.request import MAX_OPTIONS
from logparity_proxy.routes.closing import closing_fields
from logparity_proxy.web import pieces
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import plan_headers, written_response

# Without labels this is a request to a model that classifies or ranks, as vLLM's route of this name takes.
_UNLABELLED_FIELDS = frozenset({"model", "query", "items", "queries", "documents", "text_1", "text_2", "user"})
_ID_BYTES, _ROWS_AT_ONCE = 40, 16


class ScoreRequest(Shape):
    model: str | None = None
    query: Any = None
    items: Any
    label_token_ids: list[Any] = Field(min_length=1)
    apply_softmax: bool = False
    temperature: Annotated[float, Field(gt=0)] = 1.0
    item_first: bool = False
    return_token_logprobs: bool = False
    rid: str | None = None

    def parts(self) -> tuple[Any, list[Any]]:
        """The query and the items: all text, or all ids."""
        items = [self.items] if isinstance(self.items, str) else self.items
        if not isinstance(items, list) or len(items) > MAX_SEQUENCES:
            raise InvalidRequest("items", f"must be a string, or a list of at most {MAX_SEQUENCES}")
        if isinstance(self.query, str | None) and all(isinstance(item, str) for item in items):
            return self.query or "", items
        if (self.query is None or is_id_list(self.query)) and all(map(is_id_list, items)):
            return self.query or [], items
        raise InvalidRequest("items", "must be strings if `query` is one, and lists of ids if it is that")

    def labels(self, count: int) -> list[list[int]]:
        """For each of so many items."""
        given = self.label_token_ids
        lists = [given] if is_id_list(given) else given
        for labels in lists:
            if not (is_id_list(labels) and 0 < len(set(labels)) == len(labels) <= MAX_OPTIONS):
                raise InvalidRequest("label_token_ids", f"must be 1 to {MAX_OPTIONS} distinct ids, or lists of them")
        if lists is given and len(given) != count:
            raise InvalidRequest("label_token_ids", "must have one list for each item")
        return given if lists is given else lists * count

    def scores(self, logprobs: list[float]) -> list[float]:
        if not self.apply_softmax:
            return list(map(math.exp, logprobs))
        peak = max(logprobs)
        weights = [math.exp((value - peak) / self.temperature) for value in logprobs]
        total = math.fsum(weights)
        return [weight / total for weight in weights]


async def score(request: Request) -> Response:
    context = context_of(request)
    document, caller, policy = await context.parse(dict), context.caller, context.policy
    if document.get("label_token_ids") is None:
        return await passthrough.with_known_fields(request, _UNLABELLED_FIELDS)
    asked = await offload(len(context.body), ScoreRequest.from_json, document)
    if foreign := next((name for name, value in (asked.model_extra or {}).items() if value), None):
        return await passthrough.as_inexact(context, paths.SCORE, foreign)
    if asked.temperature != 1 and not asked.apply_softmax:
        raise InvalidRequest("temperature", "needs `apply_softmax: true`")
    query, items = await offload(len(context.body), asked.parts)
    labels = await offload(len(context.body), asked.labels, len(items))

    model = await unverified.model_for_scoring(await context.models.watch(asked.model, caller), caller)
    repairs = plan_choices(model.profile, policy, caller, clause=Clause.S6, param="label_token_ids")
    await caller.memory.use(cost_of_entries(sum(map(len, labels)), 0))
    encoded, length = [], 0
    for item, own_labels in zip(items, labels, strict=True):
        model.vocabulary.check(own_labels, "label_token_ids")
        encoded.append(await _ids_of(item + query if asked.item_first else query + item, model, caller))
        length += len(encoded[-1])
        budget.check_totals(len(items), length, policy)

    at_once = 1 if model.profile.scoring and model.profile.scoring.steps else CHOICES_AT_ONCE
    rows = await all_of((_logprobs(*pair, model, caller) for pair in zip(encoded, labels, strict=True)), at_once)
    caller.check_same_weights()
    reply = {
        "object": "scoring",
        "model": asked.model or caller.model,
        "scores": pieces.array_of(rows, lambda run: list(map(asked.scores, run)), _ROWS_AT_ONCE),
        "token_logprobs": pieces.array_of(rows, list, _ROWS_AT_ONCE) if asked.return_token_logprobs else None,
        "usage": {"prompt_tokens": length, "completion_tokens": 0, "total_tokens": length},
    }
    closing = closing_fields(caller, policy.names_weights)
    return written_response(pieces.write(reply | closing), plan_headers("raw", repairs))


async def _ids_of(given: str | list[int], model: Model, caller: Caller) -> Sequence[int]:
    ids: Sequence[int]
    if isinstance(given, str):
        await prompts.check_text(given, model, caller, "items")
        ids = (await model.driver.encode(given, caller)).ids
    else:
        ids = given
    prompts.check_fit(ids, 1, model, "items")
    caller.check_sound(len(ids))
    check_length(model, [len(ids)], Clause.S6)
    await caller.memory.use(_ID_BYTES * len(ids))
    return ids


async def _logprobs(ids: Sequence[int], labels: Sequence[int], model: Model, caller: Caller) -> list[float]:
    branches = await model.driver.score_branches(ids, [[label] for label in labels], 0, caller)
    values = [entry.logprob for (entry,) in branches if entry.logprob is not None]
    if len(values) < len(labels):
        problem = "The backend gave no value for one of the labels"
        raise Unsupported(Clause.S6, problem, model.profile.remedy(Clause.S1), param="label_token_ids")
    return values
