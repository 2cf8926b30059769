"""F1, F4 and F5: fields are honoured or refused, and refusals look like refusals."""

import json

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import first_id, middle, repeating, repeats, same_path
from logparity_conformance.entries import spelled
from logparity_conformance.replies import read_document, read_reply
from logparity_conformance.trial import Trial, from_the_start
from logparity_conformance.verdicts import Inconclusive, Refused, Wrong, quoted
from logparity_conformance.wire import CHAT


@case("F1.top-logprobs-alone", Basis.CHOICE, "top_logprobs without logprobs is honoured or refused, not dropped")
async def top_logprobs_alone(trial: Trial) -> None:
    await trial.chat()
    try:
        reply = await trial.chat(k=2, logprobs=None, max_tokens=1)
    except Refused:
        return
    if not reply.choice.entries:
        raise Wrong("logprobs, or a refusal", "HTTP 200 without logprobs", reply)


@case("F4.shape", Basis.SPEC, "A bad request gets a 4xx status and an error object with a message")
async def error_shape(trial: Trial) -> None:
    # A wrong type is caught while parsing, so it never reaches a model.
    exchange = await trial.send(CHAT, {"messages": 1, "max_tokens": 1})
    if exchange.status in (401, 403, 429, 502, 503, 504):
        read_document(exchange)  # says nothing about this request, and raises as such
    try:
        message = json.loads(exchange.text)["error"]["message"]
    except (LookupError, RecursionError, TypeError, ValueError):
        message = None
    if exchange.status not in range(400, 500) or not isinstance(message, str):
        actual = f"HTTP {exchange.status} {quoted(exchange.text)}"
        raise Wrong('HTTP 4xx {"error": {"message": ...}}', actual, exchange)


@case("F4.stream", Basis.CHOICE, "A bad streamed request is refused before the stream starts")
async def stream_error(trial: Trial) -> None:
    await trial.chat()
    body = {"messages": trial.prompts.story.messages, "max_tokens": 1, "stream": True}
    for bad in ({"logprobs": True, "top_logprobs": 21}, {"top_p": 2}):
        exchange = await trial.send(CHAT, body | bad)
        try:
            read_reply(exchange)
        except Refused:
            if exchange.status == 200:
                raise Wrong("an HTTP error", f"HTTP 200 {quoted(exchange.text)}", exchange) from None
            return
    raise Inconclusive("The server takes 21 alternatives and a top_p of 2, so neither is bad to it.", exchange)


@case("F5.top-p", Basis.CHOICE, "A tiny top_p leaves only the best token")
async def tiny_top_p(trial: Trial) -> None:
    story = await trial.story()
    await same_path(trial, story, await trial.ask(k=None, temperature=1, top_p=0.001))
    # The chance that unrestricted sampling would have written the same.
    if sum(entry.picked.logprob for entry in story.entries) > -3:
        raise Inconclusive("The model is so sure of its reply that sampling could give the same.", story)


@case("F5.zero-penalties", Basis.CHOICE, "Penalties of 0 penalise nothing")
async def zero_penalties(trial: Trial) -> None:
    request = await repeating(trial)
    plain, zeroed = await trial.ask(**request), await trial.ask(**request, presence_penalty=0, frequency_penalty=0)
    tolerance = await trial.tolerance()
    for entry, other in from_the_start(plain, zeroed):
        # A better pick is fine: the zeros may have lifted a penalty that the server applies by default.
        taken = entry.listed(other.picked) or min(entry.tokens, key=lambda token: token.logprob)
        if other.picked.key != entry.picked.key and taken.logprob < entry.picked.logprob - tolerance:
            raise Wrong(f"the pick {entry.picked}", str(other.picked), plain, zeroed)
    if not repeats(plain):
        raise Inconclusive("The model repeated no token, so a penalty would not show.", plain)


@case("F5.min-tokens", Basis.CHOICE, "No stop string ends a reply before min_tokens", PROXY_OR_REFUSAL)
async def min_tokens(trial: Trial) -> None:
    story = await trial.story()
    run = middle(story)
    least = story.entries.index(run[-1]) + 2
    reply = await trial.ask(k=None, stop=[spelled(run)], min_tokens=least, max_tokens=least)
    if reply.completion_tokens is None:
        raise Inconclusive("The reply does not say how many tokens were generated.", reply)
    if reply.completion_tokens < least:
        raise Wrong(f"{least} tokens, or a refusal", f"{reply.completion_tokens}: {quoted(reply.choice.text)}", reply)
    if spelled(run[:-1]).strip() not in reply.choice.text + reply.choice.reasoning:
        raise Inconclusive("The reply did not reach the stop string.", reply)


@case("F5.stop-ids", Basis.CHOICE, "One of stop_token_ids ends the reply", PROXY_OR_REFUSAL)
async def stop_ids(trial: Trial) -> None:
    token, plain = await first_id(trial)
    reply = await trial.ask(max_tokens=3, stop_token_ids=[token])
    entries = reply.choice.entries
    if entries and entries[0].picked.key != plain.entries[0].picked.key:
        raise Inconclusive("The reply did not open with the stop token.", reply)
    if len(entries) > 1:
        raise Wrong(f"an end at the first token, id {token}, or a refusal", quoted(spelled(entries)), reply)
