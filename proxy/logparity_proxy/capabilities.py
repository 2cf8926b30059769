"""Says of each clause whether a backend meets it, or the proxy repairs it or refuses it.

A refusal is found by planning a request that needs the clause, so this report cannot drift from what is served.
"""

from dataclasses import dataclass, replace
from typing import Literal

from logparity_contract.backend import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.profile import MAX_ALTERNATIVES, Profile
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.choosing import plan_choices
from logparity_proxy.planning import make_plan
from logparity_proxy.policy import Policy

_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "temperature": 0.5}
_LEGACY = {"prompt": "Hi", "logprobs": 1, "temperature": 0.5, "top_p": 0.5}
_BIASED = {"prompt": "Hi", "temperature": 0, "logit_bias": {"0": -100}}
_TOOLS = [{"type": "function", "function": {"name": "f"}}]

# Each clause, with a request that needs it; None where every backend can be made to meet it.
_NEEDS: dict[str, Json | None] = {
    **dict.fromkeys(("V1", "V2", "V3", "V4"), _LEGACY),
    "V5": _LEGACY | {"stream": True},
    "V6": None,
    "V7": _LEGACY | {"logprobs_mode": "temperature", "top_p": 1},
    **dict.fromkeys(("T1", "T2"), _LEGACY),
    "T3": _LEGACY | {"return_token_ids": True},
    "T4": None,
    "C1": _CHAT | {"top_logprobs": MAX_ALTERNATIVES},
    "C2": _CHAT,
    "C3": _CHAT | {"tools": _TOOLS},
    "C4": _CHAT | {"n": 2},
    "C5": _LEGACY | {"prompt_logprobs": 1},
    "L1": _LEGACY | {"logprobs": MAX_ALTERNATIVES},
    "L2": _LEGACY,
    "L3": _LEGACY | {"echo": True},
    "L4": None,
    "L5": _LEGACY,
    **dict.fromkeys(("B1", "B2"), _BIASED),
    "B3": None,
    **dict.fromkeys(("F1", "F2", "F3", "F4", "F5", "F6")),
}


# The repair that mends each clause at a cost in calls, if the plan has it.
_COSTLY_REPAIRS = dict.fromkeys(("V1", "V2", "V3", "V4"), "rescore") | {
    "C5": "score-prompt",
    "L3": "score-prompt",
    "B1": "emulate-bias",
}
_COSTS = {
    "rescore": "1 more call",
    "score-prompt": "1 more call",
    "emulate-bias": "1 call for each changed pick",
}
_STEPPING = "up to 1 call for each token"


@dataclass(frozen=True, slots=True)
class Capability:
    status: Literal["native", "repaired", "refused"]
    detail: str | None = None
    cost: str | None = None  # in upstream calls, beyond the one that generates
    limit: str | None = None  # the cases that are still refused


def capabilities(profile: Profile, policy: Policy) -> dict[str, Capability]:
    policy = replace(policy, mode="raw")
    found = {clause: _capability(clause, sample, profile, policy) for clause, sample in _NEEDS.items()}
    return found | dict.fromkeys(("S1", "S2", "S3", "S4", "S5"), _choices(profile, policy))


def _capability(clause: str, sample: Json | None, profile: Profile, policy: Policy) -> Capability:
    repairs: list[str] = []
    if sample is not None:
        request = (ChatRequest if "messages" in sample else CompletionRequest).from_json(sample)
        try:
            plan = make_plan(request, {0: -100.0} if request.logit_bias else {}, profile, policy)
        except Unsupported as refusal:
            return Capability("refused", refusal.message)
        if plan.misses:
            return Capability("refused", plan.misses[0].message)
        repairs = plan.repairs
    limit = profile.limits.get(clause)
    if clause not in profile.faults:
        return Capability("native", limit=limit)
    repair = _COSTLY_REPAIRS.get(clause)
    if repair is None or repair not in repairs:
        return Capability("repaired", profile.faults[clause], limit=limit)
    steps = repair != "emulate-bias" and profile.scoring is not None and profile.scoring.steps
    return Capability("repaired", profile.faults[clause], _STEPPING if steps else _COSTS[repair], limit)


def _choices(profile: Profile, policy: Policy) -> Capability:
    try:
        plan_choices(profile, policy, Caller())
    except Unsupported as refusal:
        return Capability("refused", refusal.message)
    if not profile.faults:
        return Capability("native")
    cost = _STEPPING if profile.scoring and profile.scoring.steps else "1 call for each fork and chain of the options"
    return Capability("repaired", "the server does not score options", cost, profile.limits.get("S1"))
