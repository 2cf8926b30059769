"""`POST /v1/choices`: the whole distribution over a set of options."""

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.requests import Conversation, has_media
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.generation import prompts
from logparity_proxy.planning import unverified
from logparity_proxy.planning.planner import plan_choices
from logparity_proxy.routes.choices import healing, literal, scoring
from logparity_proxy.routes.choices.request import ChoicesRequest
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.web import pieces
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import plan_headers, written_response

_TOKENS_AT_ONCE = 32  # of each of up to 1,024 options


async def choices(request: Request) -> Response:
    context = context_of(request)
    asked, caller = await context.parse(ChoicesRequest.from_json), context.caller
    watch = await context.models.watch(asked.model, caller)
    model = await unverified.model_for_scoring(watch, caller)
    if asked.cache_salt is not None:
        caller.take_identity({"cache_salt": asked.cache_salt})
    conversation = None if asked.messages is None else _conversation(asked)
    sees_media = conversation is not None and has_media(conversation["messages"])
    repairs = plan_choices(model.profile, context.policy, caller, has_media=sees_media)

    shown = await prompts.with_media(conversation, model, caller) if conversation and sees_media else model
    splits = await _splits(await literal.texts_of(asked, model, caller, len(context.body)), conversation, shown, caller)
    scored = await scoring.score_split(
        splits[0], shown, caller, context.policy, asked.terminator, with_lists=asked.top_logprobs > 0
    )
    # The baseline is a text of its own, which has none of the prompt's media.
    baseline = []
    if splits[1:]:
        baseline = await scoring.score_split(splits[1], model, caller, context.policy, asked.terminator)
    await watch.verify_if_needed(caller)
    probabilities = scoring.probabilities(asked, splits[0], scored, baseline)
    if context.sample is not None and not sees_media:  # an audit has only the ids
        best = scored[probabilities.index(max(probabilities))]
        context.sample.watch, context.sample.was_scored, context.sample.tokens = watch, True, list(splits[0].context)
        context.sample.extend([*best.healed, *best.own])

    options = [
        {
            "index": index,
            "text": asked.options[index],
            "probability": probabilities[index],
            "logprob": option.logprob,
            "healed_logprob": option.healed_logprob,
            "counted_logprob": option.counted_logprob,
            "uncounted": option.uncounted,
            "greedy": option.greedy,
            "tokens": pieces.array_of(
                option.own,
                lambda run: [_token(entry.id, entry.logprob, model.vocabulary) for entry in run],
                _TOKENS_AT_ONCE,
            ),
        }
        for index, option in enumerate(scored)
    ]
    reply = {
        "object": "choices",
        "model": asked.model or caller.model,
        "best": probabilities.index(max(probabilities)),
        "healed": splits[0].healed.decode(errors="replace"),
        "options": options,
        "usage": {"prompt_tokens": sum(split.prompt_tokens for split in splits), "upstream_calls": caller.calls},
    }
    if asked.top_logprobs:
        best_tokens = list(scored[0].entries[0].top)[: asked.top_logprobs]
        reply["top_logprobs"] = [_token(*pair, model.vocabulary) for pair in best_tokens]
    return written_response(pieces.write(reply | inexact_field(caller)), plan_headers("raw", repairs))


async def _splits(texts: literal.Texts, conversation: Json | None, model: Model, caller: Caller) -> list[healing.Split]:
    """The options after the prompt, and then after the baseline prompt if there is one."""
    if conversation is None:
        splits = [await healing.split_text(texts.prompt or "", texts.endings, model, caller, texts.mark)]
    else:
        marked = conversation | {"messages": texts.messages}
        splits = [await healing.split_chat(marked, texts.endings, model, caller, texts.mark)]
    if texts.baseline is not None:
        splits.append(await healing.split_text(texts.baseline, texts.endings, model, caller, texts.mark))
    return splits


def _conversation(asked: ChoicesRequest) -> Json:
    fields = asked.model_dump(include={"messages", "tools", "chat_template_kwargs"}, exclude_none=True)
    last = Conversation.from_json(fields).messages[-1]
    if last["role"] == "assistant" and has_media([last]):
        raise InvalidRequest("messages", "the options continue a final assistant message, so it must be only text")
    return fields


def _token(token: int, logprob: float | None, vocabulary: Vocabulary) -> Json:
    data = vocabulary.own_bytes(token)
    return {"id": token, "token": vocabulary.spell(token), "bytes": data and list(data), "logprob": logprob}
