"""Scores a trajectory's samples again, in their own mode, and measures how far the stored values are off (J5)."""

from array import array
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Entry, Json
from logparity_contract.offload import all_of
from logparity_proxy.generation import pipeline
from logparity_proxy.planning import budget, unverified
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.planning.planner import plan_choices
from logparity_proxy.repairs import lists
from logparity_proxy.repairs.rescore import check_length
from logparity_proxy.trajectories.records import Reply, Trajectory, tokens_of, unpacked
from logparity_proxy.trajectories.samples import paths_of

_NO_DISTORTION = frozenset({"temperature", "seed", "lora_path", "lora"})


class _Token(NamedTuple):
    position: int
    logprob: float
    reply: Reply


async def verify(trajectory: Trajectory, most: int | None, admitted: pipeline.Admitted) -> Json:
    """With `most`, only so many tokens, evenly spread."""
    replies, paths = trajectory.replies, paths_of(trajectory)
    trained = [[token for number in path.turns for token in _tokens(replies[number])] for path in paths]
    total = sum(map(len, trained))
    step, passed = -(-total // most) if most and total else 1, 0
    verifier = _Verifier(trajectory, admitted)
    for path, tokens in zip(paths, trained, strict=True):
        chosen, passed = tokens[-passed % step :: step], passed + len(tokens)
        ids = unpacked(tokens_of(replies[path.turns[-1]], replies))
        by_weights: dict[str, list[_Token]] = {}
        for token in chosen:
            by_weights.setdefault(repr((token.reply.weights, _adapter(token.reply))), []).append(token)
        for alike in by_weights.values():
            await verifier.check(ids, alike)
    gaps = verifier.gaps
    return {
        "id": trajectory.id,
        "mode": trajectory.mode,
        "tokens": total,
        "verified_tokens": len(gaps),
        "largest_gap": max(gaps, default=None),
        "mean_gap": sum(gaps) / len(gaps) if gaps else None,
        "not_verifiable": dict(+verifier.passed_over),
    }


class _Verifier:
    def __init__(self, trajectory: Trajectory, admitted: pipeline.Admitted) -> None:
        self.gaps: list[float] = []
        self.passed_over: Counter[str] = Counter()
        self._mode = trajectory.mode
        self._admitted = admitted
        self._read = 0

    async def check(self, ids: list[int], given: list[_Token]) -> None:
        """For tokens of one sample that one version of the weights has drawn."""
        admitted, reply = self._admitted, given[0].reply
        caller = replace(admitted.caller, identity=_adapter(reply), weights=None)
        model = await unverified.model_for_scoring(await admitted.models.watch(reply.model, caller), caller)
        plan_choices(model.profile, admitted.policy, caller, clause=Clause.J5, param="id")
        if reply.vocabulary != model.vocabulary.digest:
            self.passed_over["model_changed"] += len(given)
            return
        tokens = [token for token in given if self._has_scorable_mode(token.reply, model)]
        self.passed_over["mode"] += len(given) - len(tokens)
        if not tokens:
            return
        positions = [token.position for token in tokens]
        check_length(model, positions, Clause.J5)
        self._read += positions[-1]
        budget.check_totals(caller.calls, self._read, admitted.policy)
        async with caller.memory.using(cost_of_entries(positions[-1], 4)):
            entries = await model.driver.score(ids[: positions[-1] + 1], positions, 1, caller)
        if caller.weights != reply.weights:
            self.passed_over["weights_changed"] += len(tokens)
        else:
            work = (self._gap(*pair, ids, model, caller) for pair in zip(tokens, entries, strict=True))
            gaps = await all_of(work, lists.calls_at_once(model))
            self.gaps += [gap for gap in gaps if gap is not None]
            self.passed_over["no_value"] += gaps.count(None)
        caller.check_same_weights()
        admitted.caller.calls = caller.calls

    def _has_scorable_mode(self, reply: Reply, model: Model) -> bool:
        """Scores are raw, and only a temperature can be applied to them afterwards."""
        if self._mode == "sampling" and not reply.sampling.keys() <= _NO_DISTORTION:
            return False
        return self._mode == "raw" or reply.temperature == 1 or model.profile.can_temper

    async def _gap(self, token: _Token, entry: Entry, ids: list[int], model: Model, caller: Caller) -> float | None:
        value, temperature = entry.logprob, token.reply.temperature
        if value is not None and self._mode != "raw" and temperature != 1:
            (value,) = await lists.tempered([value], model, ids[: token.position], entry.top, temperature, caller)
        return None if value is None else abs(value - token.logprob)


def _tokens(reply: Reply) -> list[_Token]:
    values = array("d", reply.logprobs)
    return [_Token(position, value, reply) for position, value in enumerate(values, reply.length - len(values))]


def _adapter(reply: Reply) -> Json:
    return {name: reply.sampling[name] for name in ("lora_path", "lora") if name in reply.sampling}
