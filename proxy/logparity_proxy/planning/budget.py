"""Estimates a request's upstream work before any is done. Calls are also counted as they are made."""

from collections.abc import Sequence

from logparity_contract.clauses import Repair
from logparity_contract.errors import over_budget
from logparity_contract.profile import Profile
from logparity_contract.prompt import Prompt
from logparity_contract.requests import GenerationRequest
from logparity_proxy.config import Policy
from logparity_proxy.planning.plan import Plan

_SPARE_SHARE = 4  # a call that scores can bring others, which check the weights


def check(request: GenerationRequest, plan: Plan, prompts: Sequence[Prompt], profile: Profile, policy: Policy) -> int:
    """Counts what is certain to be needed, and gives the calls to spare. Generation is taken to run to `max_tokens`."""
    prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
    longest = min(request.max_tokens or 0, profile.context_length)
    calls = 0 if request.max_tokens == 0 else request.sequences
    tokens = (prompt_tokens * request.n + request.sequences * longest) if calls else 0
    if Repair.RESCORE in plan.repairs:
        calls, tokens = 2 * calls, 2 * tokens
    if plan.scores_prompt_apart:
        calls += prompt_tokens if profile.scoring and profile.scoring.steps else len(prompts)
        tokens += prompt_tokens
    check_totals(calls, tokens, policy)
    return (policy.max_calls - calls) // _SPARE_SHARE


def check_totals(calls: int, tokens: int, policy: Policy) -> None:
    if calls > policy.max_calls:
        raise over_budget("calls", policy.max_calls)
    if tokens > policy.max_tokens:
        raise over_budget("tokens", policy.max_tokens)
