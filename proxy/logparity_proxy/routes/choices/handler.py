"""`POST /v1/choices`: the whole distribution over a set of options."""

import math
import statistics
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.entries import Json, log_of_sum
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.planning import budget
from logparity_proxy.routes.choices.asking import Asking, Outcome, Scorer
from logparity_proxy.routes.choices.request import ChoicesRequest
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.web import pieces
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import plan_headers, written_response

_TOKENS_AT_ONCE = 32  # of each of up to 1,024 options


async def choices(request: Request) -> Response:
    context = context_of(request)
    asked, caller = await context.parse(ChoicesRequest.from_json), context.caller
    scorer = await Scorer.named(asked.model, asked.cache_salt, context)
    repairs = scorer.repairs(sees_media=asked.has_media)
    asking = await Asking.of(asked, scorer, len(context.body))
    budget.check_totals(*asking.cost, context.policy)
    first, *_ = outcomes = await asking.outcomes()
    await scorer.watch.verify_if_needed(caller)
    asking.offer_for_audit(first)

    vocabulary = scorer.model.vocabulary
    options = [_option(index, text, outcomes, vocabulary) for index, text in enumerate(asked.options)]
    prompt_tokens = len(asking.thinker.prompt) if asking.thinker else asking.split.prompt_tokens
    prompt_tokens += asking.baseline.prompt_tokens if asking.baseline else 0
    reply: Json = {
        "object": "choices",
        "model": asked.model or caller.model,
        "best": max(options, key=lambda option: option["probability"])["index"],
        "healed": first.split.healed.decode(errors="replace"),
        "options": options,
        "usage": {"prompt_tokens": prompt_tokens, "upstream_calls": caller.calls},
    }
    if asked.top_logprobs:
        best_tokens = list(first.scored[0].entries[0].top)[: asked.top_logprobs]
        reply["top_logprobs"] = [_token(*pair, vocabulary) for pair in best_tokens]
    if thoughts := _thoughts(outcomes):
        reply |= {"reasoning": thoughts[0]["reasoning"], "reasoning_cut": any(one["cut"] for one in thoughts)}
        reply["thoughts"] = thoughts
        reply["usage"]["reasoning_tokens"] = sum(len(one["token_ids"]) for one in thoughts)
    return written_response(pieces.write(reply | inexact_field(caller)), plan_headers("raw", repairs))


def _option(index: int, text: str, outcomes: Sequence[Outcome], vocabulary: Vocabulary) -> Json:
    """After several thoughts, the chance of an option is the mean of its chances."""
    first, *_ = scored = [outcome.scored[index] for outcome in outcomes]
    return {
        "index": index,
        "text": text,
        "probability": statistics.fmean(outcome.probabilities[index] for outcome in outcomes),
        "logprob": _log_of_mean([option.logprob for option in scored]),
        "healed_logprob": first.healed_logprob,
        "counted_logprob": _log_of_mean([option.counted_logprob for option in scored]),
        "uncounted": statistics.fmean(option.uncounted for option in scored),
        "greedy": first.greedy,
        "tokens": pieces.array_of(
            first.own, lambda run: [_token(entry.id, entry.logprob, vocabulary) for entry in run], _TOKENS_AT_ONCE
        ),
    }


def _log_of_mean(logprobs: Sequence[float]) -> float:
    return log_of_sum(logprobs) - math.log(len(logprobs))


def _thoughts(outcomes: Sequence[Outcome]) -> list[Json]:
    return [
        {"reasoning": one.text, "cut": one.is_cut, "token_ids": one.ids, "probabilities": outcome.probabilities}
        for outcome in outcomes
        if (one := outcome.thought) is not None
    ]


def _token(token: int, logprob: float | None, vocabulary: Vocabulary) -> Json:
    data = vocabulary.own_bytes(token)
    return {"id": token, "token": vocabulary.spell(token), "bytes": data and list(data), "logprob": logprob}
