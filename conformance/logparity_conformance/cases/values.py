"""V1, V3 and V4: the numbers are the model's own, whatever steers the pick."""

import math

from logparity_conformance.cases.case import NO_REMEDY, PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import echoed, hot, repeating, shift_effect, unlikely_pick
from logparity_conformance.entries import Entry, spelled
from logparity_conformance.gaps import Pairs, same_context, values
from logparity_conformance.probe import long_enough
from logparity_conformance.replies import Reply
from logparity_conformance.trial import Trial, from_the_start
from logparity_conformance.verdicts import Inconclusive, Wrong

COOL = 0.25
_SENTINEL = -9998.0  # servers write "impossible" as -9999 or as the lowest float32
_NARROW = 0.05
_PENALTY = 2.0
_RAW_FLAG = "On vLLM, use --logprobs-mode raw_logprobs."
_RESCORED = f"{PROXY_OR_REFUSAL} {_RAW_FLAG}"
_UNTEMPERED = f"{_RESCORED} On SGLang, set SGLANG_RETURN_ORIGINAL_LOGPROB=1."


def _spread(entry: Entry) -> float:
    return entry.ranked[0].logprob - entry.ranked[-1].logprob if entry.top else 0.0


def _tempering_effect(entries: list[Entry]) -> float:
    """A list's spread grows by 1 / T, so one of its ends moves by at least half of the growth."""
    return max(map(_spread, entries), default=0.0) * (1 / COOL - 1) / 2


async def _ignores_temperature(trial: Trial, plain: Reply, cool: Reply) -> None:
    await trial.agree(plain, cool, effect=_tempering_effect([one for one, _ in from_the_start(plain, cool)]))


@case("V1.temperature", Basis.OBSERVED, "Temperature does not change the values", _UNTEMPERED)
async def temperature(trial: Trial) -> None:
    # More than one token, as a server may read the prompt and decode by different code.
    await _ignores_temperature(trial, await trial.story(), await trial.ask(temperature=COOL, max_tokens=4))


@case(
    "V1.temperature-completions", Basis.OBSERVED, "Temperature does not change the values of completions", _UNTEMPERED
)
async def temperature_in_completions(trial: Trial) -> None:
    await _ignores_temperature(trial, await trial.complete(), await trial.complete(temperature=COOL, max_tokens=4))


@case("V1.top-p", Basis.OBSERVED, "top_p neither rescales values nor removes alternatives", _RESCORED)
async def top_p(trial: Trial) -> None:
    story = await trial.story()
    narrow = await trial.ask(temperature=1, top_p=_NARROW, max_tokens=4)
    # Where the best token fills the nucleus the others would vanish; elsewhere it holds under twice top_p.
    fills = any(one.top and one.ranked[0].logprob > math.log(_NARROW) for one, _ in from_the_start(story, narrow))
    await trial.agree(story, narrow, effect=math.inf if fills else -math.log(2 * _NARROW))


@case("V1.bias", Basis.OBSERVED, "logit_bias does not change the values", _RESCORED)
async def bias(trial: Trial) -> None:
    await trial.agree(await trial.story(), await unlikely_pick(trial), effect=50)


@case("V1.penalties", Basis.CHOICE, "Penalties do not change the values", _RESCORED)
async def penalties(trial: Trial) -> None:
    request = await repeating(trial)
    plain = await trial.ask(**request)
    penalised = await trial.ask(**request, presence_penalty=_PENALTY, frequency_penalty=_PENALTY)
    effect, seen = 0.0, list[bytes]()
    for entry, other in from_the_start(plain, penalised):
        # Some servers penalise the prompt's tokens too. To change the pick, that has to overcome its lead.
        effect = max(effect, (entry.picked.logprob - other.picked.logprob) / 2)
        for key, value in values(entry).items():
            if key in seen:
                effect = max(effect, _penalty_effect(value, _PENALTY * (1 + seen.count(key))))
        seen.append(entry.picked.key)
    await trial.agree(plain, penalised, effect=effect)


def _penalty_effect(logprob: float, penalty: float) -> float:
    """What the penalised token does not fall by, all others rise by."""
    rise = -math.log1p(math.exp(min(logprob, 0)) * math.expm1(-penalty))
    return max(rise, penalty - rise)


@case("V1.mass", Basis.OBSERVED, "The listed probabilities add up to at most 1", _RESCORED)
async def mass(trial: Trial) -> None:
    story = await trial.story()
    # A float32 sum over a vocabulary is off by 2e-4; values that were themselves rounded are off by their grid.
    most = 1.002 + (await trial.noise()).grid / 2
    for position, entry in enumerate(story.entries):
        total = sum(math.exp(min(token.logprob, 100)) for token in entry.top or (entry.picked,))
        if not total <= most:
            raise Wrong("a sum of at most 1", f"position {position}: {total:.4g} from {entry}", story)


@case("V1.context", Basis.OBSERVED, "Tokens count the same whether generated or given in the prompt", NO_REMEDY)
async def context(trial: Trial) -> None:
    noise = await trial.noise()
    noise.require_arithmetic(noise.stepping, "with the earlier tokens in the prompt")


@case("V1.echo", Basis.OBSERVED, "Echoed tokens have the values that they were generated with", PROXY_OR_REFUSAL)
async def echo(trial: Trial) -> None:
    generated = long_enough(await trial.complete(), 2)
    count = next((i for i, entry in enumerate(generated.entries) if not entry.picked.plain), len(generated.entries))
    replayed = await echoed(trial, trial.prompts.story.text + spelled(generated.entries[:count]))

    def after_the_prompt(first: Reply, second: Reply) -> Pairs:
        # The first pick must match too, or the prompt's own last token may have merged with it.
        pairs = same_context(first.entries[:count], second.entries[first.prompt_tokens or len(second.entries) :])
        return [(one, other) for one, other in pairs if one.picked.key == other.picked.key]

    await trial.agree(generated, replayed, effect=shift_effect(generated.entries[:count]), pair=after_the_prompt)


@case("V3.same-float", Basis.CHOICE, "A pick that is also an alternative has one value")
async def same_float(trial: Trial) -> None:
    story = await trial.story()
    listed = [entry for entry in story.entries if entry.listed(entry.picked) and not entry.picked.blurred]
    if not listed:
        raise Inconclusive("No pick is among its alternatives.", story)
    for entry in listed:
        twins = [token.logprob for token in entry.top if token.key == entry.picked.key]
        if entry.picked.logprob not in twins:
            raise Wrong(f"{entry.picked.logprob!r} again for {entry.picked}", repr(twins[0]), story)


@case("V3.unlikely", Basis.CHOICE, "A forced, unlikely token carries its true value", _RESCORED)
async def unlikely(trial: Trial) -> None:
    story, reply = await trial.story(), await unlikely_pick(trial)
    picked = reply.entries[0].picked
    most = min((token.logprob for token in story.entries[0].top), default=0.0)
    if not _SENTINEL < picked.logprob <= most + await trial.tolerance():
        raise Wrong(f"a real value of at most {most:.5g}, the last alternative's", str(picked), story, reply)
    # The last alternative's own value is what a server that knows only the list would put in.
    if picked.logprob in {token.logprob for token in reply.entries[0].top if token.key != picked.key}:
        if (await trial.noise()).grid:
            raise Inconclusive("The pick ties with an alternative, as rounded values may.", reply)
        raise Wrong("the pick's own value", f"{picked}, copied from {reply.entries[0]}", reply)


@case("V4.range", Basis.CHOICE, "Values are finite and at most 0, with no sentinel", _RESCORED)
async def value_range(trial: Trial) -> None:
    # Near temperature 0, a server that reports tempered values runs out of float32.
    for reply in (await trial.story(), await hot(trial), await trial.ask(temperature=0.01, top_p=0.5, max_tokens=1)):
        for entry in reply.entries:
            if stray := [token for token in entry.tokens if not _SENTINEL < token.logprob <= 0]:
                raise Wrong("finite values of at most 0", str(stray[0]), reply)
