"""Plans for a model whose profile is unverified. Only a request that rests on the unverified facts waits."""

from collections.abc import Callable

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Repair
from logparity_contract.errors import ApiError, ErrorCode, Unsupported
from logparity_contract.profile import Profile
from logparity_proxy.models.source import Observer
from logparity_proxy.models.watch import Watch
from logparity_proxy.planning.plan import Plan

# A canary usually answers sooner than safety could be paid for. A request that cannot pay waits for a whole probe.
_BRIEF_WAIT, _LONG_WAIT = 2, 15


async def plan_safely(
    watch: Watch, plan_for: Callable[[Profile], Plan], caller: Caller, observer: Observer
) -> tuple[Model, Plan]:
    usual = plan_for(watch.model.profile)
    if not usual.reads_values or watch.is_trusted():
        return watch.model, usual
    safe = _safe_plan(watch, plan_for, usual)
    if safe is not None and safe.repairs == usual.repairs and Repair.TEMPER not in safe.repairs and not safe.misses:
        return watch.cautious, safe  # safety costs it no further call

    await watch.wait_for_trust(_LONG_WAIT if safe is None else _BRIEF_WAIT)
    watch.use(caller)
    usual = plan_for(watch.model.profile)
    if watch.is_trusted():
        return watch.model, usual
    if (safe := _safe_plan(watch, plan_for, usual)) is None:
        raise _unverified(watch)
    observer.served_unverified()
    return watch.cautious, safe


async def model_for_scoring(watch: Watch, caller: Caller) -> Model:
    await caller.wait_for_weights()
    if watch.model.profile.scoring is not None and not watch.is_trusted():
        await watch.wait_for_trust(_BRIEF_WAIT if watch.cautious.profile.scoring else _LONG_WAIT)
        watch.use(caller)
        if not watch.is_trusted():
            if watch.cautious.profile.scoring is None:
                raise _unverified(watch)
            return watch.cautious
    return watch.model


def _safe_plan(watch: Watch, plan_for: Callable[[Profile], Plan], usual: Plan) -> Plan | None:
    try:
        plan = plan_for(watch.cautious.profile)
    except Unsupported:
        return None
    return plan if len(plan.misses) <= len(usual.misses) else None


def _unverified(watch: Watch) -> ApiError:
    cause = "Its replicas disagree on that" if watch.is_split else "It is being probed again"
    problem = f"This request rests on what the upstream's values mean. {cause}. Send it again later."
    return ApiError(503, problem, code=ErrorCode.NOT_READY)
