"""V7, C5, B3 and S: what the contract adds to OpenAI's API. A server may refuse these, but not get them wrong."""

import math

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.echo import TEXT
from logparity_conformance.cases.setups import echoed
from logparity_conformance.cases.values import COOL
from logparity_conformance.gaps import values
from logparity_conformance.probe import long_enough
from logparity_conformance.replies import read_document, reading
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import Inconclusive, Wrong, quoted
from logparity_conformance.wire import Exchange

_STEM, _OPTIONS = "The river runs to the", [" sea", " old town"]


@case("V7.temperature", Basis.CHOICE, "logprobs_mode: temperature divides the logits by T", PROXY_OR_REFUSAL)
async def tempered(trial: Trial) -> None:
    story, tolerance = await trial.story(), await trial.tolerance()
    reply = long_enough(await trial.ask(temperature=COOL, max_tokens=1, logprobs_mode="temperature"), 1)
    raw, scaled = values(story.entries[0]), values(reply.entries[0])
    shared = sorted(raw.keys() & scaled.keys(), key=lambda key: -raw[key])
    # The normaliser is unknown, but it cancels in the distance between two tokens.
    lead = raw[shared[0]] - raw[shared[-1]] if shared else 0.0
    actual = scaled[shared[0]] - scaled[shared[-1]] if shared else 0.0
    if not abs(actual * COOL - lead) <= tolerance:
        expected = f"{1 / COOL:g} times the spread of {story.entries[0]}, or a refusal"
        raise Wrong(expected, str(reply.entries[0]), story, reply)
    if lead * (1 - COOL) <= 1.5 * tolerance:
        raise Inconclusive(f"The tokens are {lead:.2g} apart, and the tolerance is {tolerance:.2g}.", story, reply)


@case("C5.prompt-logprobs", Basis.CHOICE, "prompt_logprobs scores the prompt, its own token first", PROXY_OR_REFUSAL)
async def prompt_logprobs(trial: Trial) -> None:
    reply = await trial.complete(TEXT, max_tokens=1, prompt_logprobs=1)
    maps = reply.choice.parts[0].get("prompt_logprobs")
    if (
        not isinstance(maps, list)
        or len(maps) < 2
        or maps[0] is not None
        or reply.prompt_tokens not in (None, len(maps))
    ):
        raise Wrong("null and then a map for each prompt token, or a refusal", quoted(maps), reply)
    with reading(reply.exchange):
        firsts = [float(next(iter(each.values()))["logprob"]) for each in maps[1:]]
    echo, tolerance = await echoed(trial, TEXT), await trial.tolerance()
    for first, entry in zip(firsts, echo.entries[1:], strict=False):
        if not abs(first - entry.picked.logprob) <= tolerance:
            raise Wrong(f"{entry.picked} first, as echo gives it", f"{first:.5g}", echo, reply)


@case("B3.tokenize", Basis.CHOICE, "/tokenize and /detokenize undo each other")
async def tokenize(trial: Trial) -> None:
    exchange = await trial.send("/tokenize", {"prompt": TEXT, "add_special_tokens": False})
    document = read_document(exchange)
    ids = document.get("tokens") if isinstance(document, dict) else None
    if not (isinstance(ids, list) and ids and all(type(token) is int for token in ids)):
        raise Wrong(f"the ids of {quoted(TEXT)} at tokens", quoted(document), exchange)
    back = await trial.send("/detokenize", {"tokens": ids})
    document = read_document(back)
    if not isinstance(document, dict) or document.get("prompt") not in (TEXT, f" {TEXT}"):
        raise Wrong(f"{quoted(TEXT)} at prompt", quoted(document), back)


async def _scored_options(trial: Trial) -> tuple[list[tuple[float, float]], Exchange]:
    """Each option's logprob and probability."""
    exchange = await trial.send("/v1/choices", {"prompt": _STEM, "options": _OPTIONS})
    with reading(exchange):
        options = read_document(exchange)["options"]
        pairs = zip(options, _OPTIONS, strict=True)
        return [(float(option["logprob"]), float(option["probability"])) for option, _ in pairs], exchange


@case("S3.sum", Basis.CHOICE, "An option's logprob is the sum of its tokens' echoed values", PROXY_OR_REFUSAL)
async def option_sum(trial: Trial) -> None:
    scored, exchange = await _scored_options(trial)
    echo = await echoed(trial, _STEM + _OPTIONS[0])
    own = []
    for entry in reversed(echo.entries[: echo.prompt_tokens or -1]):
        own.append(entry.picked)
        if b"".join(token.key for token in reversed(own)) == _OPTIONS[0].encode():
            break
    else:
        raise Inconclusive("The option does not start at a token.", echo)
    total = sum(token.logprob for token in own)
    if not abs(total - scored[0][0]) <= await trial.tolerance() * len(own):
        raise Wrong(f"{total:.5g} for {quoted(_OPTIONS[0])}", f"{scored[0][0]:.5g}", echo, exchange)


@case("S5.softmax", Basis.CHOICE, "The options' probabilities are the softmax of their logprobs")
async def option_softmax(trial: Trial) -> None:
    scored, exchange = await _scored_options(trial)
    best = max(logprob for logprob, _ in scored)
    weights = [math.exp(logprob - best) for logprob, _ in scored]
    expected, actual = [weight / sum(weights) for weight in weights], [probability for _, probability in scored]
    if not all(abs(one - other) <= 1e-4 for one, other in zip(expected, actual, strict=True)):
        raise Wrong(quoted(expected), quoted(actual), exchange)
