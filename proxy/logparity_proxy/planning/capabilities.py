"""Says of each clause whether a backend meets it, or the proxy repairs it or refuses it.

A refusal is found by planning a request that needs the clause, so this report cannot drift from what is served.
"""

from dataclasses import dataclass, replace
from typing import Literal

from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.profile import USUAL_ALTERNATIVES, Profile
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.config import Policy
from logparity_proxy.planning.planner import make_plan, plan_choices

_CONVERSATION = [{"role": "user", "content": "Hi"}]
_CHAT = {"messages": _CONVERSATION, "logprobs": True, "temperature": 0.5, "max_tokens": 1}
_LEGACY = {"prompt": "Hi", "logprobs": 1, "temperature": 0.5, "top_p": 0.5, "max_tokens": 1}
_BIASED = {"prompt": "Hi", "temperature": 0, "logit_bias": {"0": -100}}
_TOOLS = [{"type": "function", "function": {"name": "f"}}]

# Each clause, with a request that needs it; None where every backend can be made to meet it.
_NEEDS: dict[Clause, Json | None] = {
    **dict.fromkeys((Clause.V1, Clause.V2, Clause.V3, Clause.V4), _LEGACY),
    Clause.V5: _LEGACY | {"stream": True},
    Clause.V6: None,
    Clause.V7: _LEGACY | {"logprobs_mode": "temperature", "top_p": 1},
    Clause.V8: _LEGACY | {"stream": True},
    Clause.V9: _LEGACY | {"logprob_token_ids": [0]},
    **dict.fromkeys((Clause.T1, Clause.T2), _LEGACY),
    Clause.T3: _LEGACY | {"return_token_ids": True},
    Clause.T4: None,
    Clause.C1: _CHAT | {"top_logprobs": USUAL_ALTERNATIVES},
    Clause.C2: _CHAT,
    Clause.C3: _CHAT | {"tools": _TOOLS},
    Clause.C4: _CHAT | {"n": 2},
    Clause.C5: _LEGACY | {"prompt_logprobs": 1},
    Clause.C6: _CHAT | {"messages": [*_CONVERSATION, {"role": "assistant", "content": "Hi"}]},
    Clause.C7: _CHAT,
    Clause.L1: _LEGACY | {"logprobs": USUAL_ALTERNATIVES},
    Clause.L2: _LEGACY,
    Clause.L3: _LEGACY | {"echo": True},
    Clause.L4: None,
    Clause.L5: _LEGACY,
    **dict.fromkeys((Clause.R1, Clause.R2), _CHAT),
    Clause.R3: _CHAT | {"stream": True},
    Clause.R4: None,
    **dict.fromkeys((Clause.B1, Clause.B2), _BIASED),
    Clause.B3: None,
    **dict.fromkeys((Clause.F1, Clause.F2, Clause.F3, Clause.F4, Clause.F5, Clause.F6, Clause.F7, Clause.F8)),
}

_PENALISED = _CHAT | {"presence_penalty": 1, "top_p": 0.5}
_JSON = {"response_format": {"type": "json_object"}}
# Harder requests. One that is refused is a limit of the clause that its refusal names.
_HARDER: dict[str, Json] = {
    "the temperature mode with truncation": _LEGACY | {"logprobs_mode": "temperature"},
    "the temperature mode with a bias": _BIASED | _LEGACY | {"logprobs_mode": "temperature", "top_p": 1},
    "the sampling mode with truncation": _LEGACY | {"logprobs_mode": "sampling"},
    "the temperature mode": _LEGACY | {"logprobs_mode": "temperature", "logprob_token_ids": [0]},
    "the sampling mode": _LEGACY | {"logprobs_mode": "sampling", "logprob_token_ids": [0]},
    "100 top_logprobs": _CHAT | {"top_logprobs": 100},
    "100 logprobs": _LEGACY | {"logprobs": 100},
    "100 prompt_logprobs": _LEGACY | {"prompt_logprobs": 100},
    "sampling several tokens": _LEGACY | {"max_tokens": 2},
    "a bias above temperature 0": _BIASED | {"temperature": 1},
    "a bias with a grammar": _BIASED | _JSON,
    "a bias with tools": _CHAT | {"logit_bias": {"0": -100}, "temperature": 0, "tools": _TOOLS},
    "penalties with truncation": _PENALISED,
    "penalties with a grammar": _PENALISED | _JSON,
    "tools": _CHAT | {"tools": _TOOLS},
    "a forced tool call": _CHAT | {"tools": _TOOLS, "tool_choice": "required"},
    "response_format": _CHAT | _JSON,
    "top_k": _LEGACY | {"top_k": 2},
    "min_p": _LEGACY | {"min_p": 0.1},
    "min_tokens": _LEGACY | {"min_tokens": 1},
    "ignore_eos": _LEGACY | {"ignore_eos": True},
}

# The repair for each clause at a cost in calls, if the plan has it.
_COSTLY_REPAIRS = dict.fromkeys((Clause.V1, Clause.V2, Clause.V3, Clause.V4), Repair.RESCORE) | {
    Clause.C5: Repair.SCORE_PROMPT,
    Clause.L3: Repair.SCORE_PROMPT,
    Clause.B1: Repair.EMULATE_BIAS,
    Clause.V7: Repair.TEMPER,
    Clause.V9: Repair.SCORE_TOKENS,
}
_ONE_CALL_PER_TOKEN = "up to 1 call for each token"
_COSTS = {
    Repair.RESCORE: "1 more call",
    Repair.SCORE_PROMPT: "1 more call",
    Repair.EMULATE_BIAS: "1 call for each changed pick",
    Repair.TEMPER: _ONE_CALL_PER_TOKEN,
    Repair.SCORE_TOKENS: _ONE_CALL_PER_TOKEN,
}
# What the proxy does in front of every server, and what it does wherever a plan has that repair.
_WRITTEN_BY_US = dict.fromkeys(
    (Clause.R1, Clause.R2, Clause.R3), "a response with logprobs is written from chat's entries"
) | {Clause.V8: "text waits for the entries that spell it"}
_WORKED_OUT = {
    Repair.TEMPER: "tempered values are worked out from raw ones",
    Repair.SCORE_TOKENS: "chosen tokens that are not listed are scored",
}


@dataclass(frozen=True, slots=True)
class Capability:
    status: Literal["native", "repaired", "refused"]
    detail: str | None = None
    cost: str | None = None  # in upstream calls, beyond the one that generates
    limit: str | None = None  # the cases that are still refused


def find_capabilities(profile: Profile, policy: Policy) -> dict[Clause, Capability]:
    policy = replace(policy, mode="raw")
    limits = _limits(profile, policy)
    found = {
        clause: _capability(clause, sample, limits.get(clause), profile, policy) for clause, sample in _NEEDS.items()
    }
    scored = (Clause.S1, Clause.S2, Clause.S3, Clause.S4, Clause.S5, Clause.S6, Clause.S7, Clause.S8)
    decided = (Clause.D1, Clause.D2, Clause.D3, Clause.D4, Clause.D5, Clause.D6)
    choices = _choices(profile, policy)
    found |= dict.fromkeys((Clause.C8, *scored, Clause.S9, *decided), choices)
    if choices.status != "refused" and profile.format.thought is None:
        found[Clause.S9] = replace(choices, limit="this model's template shows no thoughts")
    return found | _trajectories(profile, policy)


def _trajectories(profile: Profile, policy: Policy) -> dict[Clause, Capability]:
    clauses = (Clause.J1, Clause.J2, Clause.J3, Clause.J4, Clause.J5, Clause.J6, Clause.J7, Clause.J8)
    if refusals := _try(_CHAT | {"return_token_ids": True}, profile, policy)[1]:
        return dict.fromkeys(clauses, Capability("refused", refusals[0].message))
    kept = Capability("repaired", "the server keeps no trajectories") if profile.notes.faults else Capability("native")
    route, chat, limit = profile.routes.chat_after_ids, profile.routes.chat, None
    if route is None:
        limit = "any turn whose text would be tokenized otherwise opens a segment"
    elif not (route.binds_replies or (chat is not None and chat.takes_ids)):
        limit = "under a grammar, a turn whose text would be tokenized otherwise opens a segment"
    return dict.fromkeys(clauses, kept) | {Clause.J2: replace(kept, limit=limit)}


def _try(sample: Json, profile: Profile, policy: Policy) -> tuple[tuple[Repair, ...], tuple[Unsupported, ...]]:
    """The sample's repairs, and what refuses it."""
    request = (ChatRequest if "messages" in sample else CompletionRequest).from_json(sample)
    try:
        plan = make_plan(request, {0: -100.0} if request.logit_bias else {}, profile, policy)
    except Unsupported as refusal:
        return (), (refusal,)
    return plan.repairs, plan.misses


def _limits(profile: Profile, policy: Policy) -> dict[Clause, str]:
    """Those that plans show, and those that the adapter meets only while generating."""
    limits = {clause: [limit] for clause, limit in profile.notes.limits.items()}
    if profile.scoring is not None and profile.scoring.limit:
        limits[Clause.V9] = [profile.scoring.limit]
    for name, sample in _HARDER.items():
        for refusal in _try(sample, profile, policy)[1][:1]:
            limits.setdefault(refusal.clause, []).append(name)
    return {clause: "; ".join(names) for clause, names in limits.items()}


def _capability(clause: Clause, sample: Json | None, limit: str | None, profile: Profile, policy: Policy) -> Capability:
    repairs, refusals = ((), ()) if sample is None else _try(sample, profile, policy)
    if refusals:
        return Capability("refused", refusals[0].message)
    repair = _COSTLY_REPAIRS.get(clause)
    if repair in repairs and repair in _WORKED_OUT and profile.notes.faults:
        return Capability("repaired", _WORKED_OUT[repair], _COSTS[repair], limit)
    if clause in _WRITTEN_BY_US and profile.notes.faults:
        return Capability("repaired", _WRITTEN_BY_US[clause], limit=limit)
    if clause not in profile.notes.faults:
        return Capability("native", limit=limit)
    if repair is None or repair not in repairs:
        return Capability("repaired", profile.notes.faults[clause], limit=limit)
    steps = repair != Repair.EMULATE_BIAS and profile.scoring is not None and profile.scoring.steps
    return Capability("repaired", profile.notes.faults[clause], _ONE_CALL_PER_TOKEN if steps else _COSTS[repair], limit)


def _choices(profile: Profile, policy: Policy) -> Capability:
    try:
        plan_choices(profile, policy, Caller())
    except Unsupported as refusal:
        return Capability("refused", refusal.message)
    if not profile.notes.faults:
        return Capability("native")
    cost = _ONE_CALL_PER_TOKEN if profile.scoring and profile.scoring.steps else "1 call for each branch of the options"
    return Capability("repaired", "the server does not score options", cost, profile.notes.limits.get(Clause.S1))
