"""Decides how a request is served, or why it is refused. A plan depends on the request, profile and policy alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from logparity_contract.backend import Detail
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.influences import NEUTRAL_SAMPLING, SHOWN_IN_MODE, Influence, Mode, View, active_influences
from logparity_contract.profile import Profile
from logparity_contract.requests import SMALLEST_TOP_P, ChatRequest, GenerationRequest
from logparity_proxy import emulation, refusals
from logparity_proxy.policy import Policy

# Below this, servers raise the temperature or go greedy, and do not say so.
_LOWEST_SHOWN_TEMPERATURE = 0.01


class Route(Enum):
    RELAY = auto()  # the server's reply, untouched
    TOKENS = auto()  # ids in, ids out
    CHAT = auto()  # the server's own message, beside our entries


@dataclass(slots=True, kw_only=True)
class Plan:
    fields: Json
    mode: Mode
    detail: Detail
    route: Route = Route.RELAY
    emulated: emulation.Adjustments | None = None  # what the proxy applies itself, token by token
    alternatives: int | None = None
    prompt_alternatives: int | None = None
    view: View | None = None  # the meaning asked of the generating pass; None where its values are of no use
    can_rescore: bool = False  # whether entries that arrive without all their values can be measured again
    full_lists: bool = True  # whether an entry must have all its alternatives
    scores_prompt_apart: bool = False
    streams: bool = False  # whether the upstream is asked for a stream
    repairs: list[str] = field(default_factory=list)
    misses: list[Unsupported] = field(default_factory=list)  # each refuses the request, unless inexact is accepted


def make_plan(
    request: GenerationRequest, bias: Mapping[int, float], profile: Profile, policy: Policy, *, may_relay: bool = True
) -> Plan:
    plan = Plan(fields=request.job_fields(), mode=request.logprobs_mode or policy.mode, detail=_detail(request))
    if policy.pins_sampling:
        plan.fields = {**NEUTRAL_SAMPLING, **plan.fields}
    refusals.check_request(request, profile)
    if not policy.allows_scoring:
        refusals.check_not_scoring(request, plan.fields)
    plan.misses += refusals.unmet_fields(request, profile) + refusals.drop_fields(
        plan.fields, profile.routes.ignored_fields
    )
    if bias:
        plan.fields["logit_bias"] = {str(token): value for token, value in bias.items()}
        if plan.fields["logit_bias"] != request.logit_bias:
            plan.repairs.append(Repair.REWRITE_BIAS)
    unsupported = emulation.unsupported_fields(plan.fields, profile)
    if may_relay and not unsupported and _can_relay(plan, request, profile):
        return plan

    asked, chat = plan.fields, isinstance(request, ChatRequest)
    plan.fields = {**(profile.sampler.chat_defaults if chat else profile.sampler.completion_defaults), **asked}
    plan.route = _chat_route(plan, request, profile) if isinstance(request, ChatRequest) else Route.TOKENS
    own_chat = profile.routes.chat if plan.route is Route.CHAT else None
    if own_chat is not None:
        plan.misses += refusals.drop_fields(plan.fields, own_chat.ignored_fields)
    plan.streams = request.stream and ((own_chat or profile.routes).streams_entries or plan.detail is Detail.TEXT)
    plan.repairs.append(Repair.REBUILD)
    if request.sequences > 1:
        plan.repairs.append(Repair.FAN_OUT)
    if request.stream and not plan.streams:
        plan.repairs.append(Repair.REPLAY_STREAM)
    if unsupported and request.max_tokens != 0:
        _plan_emulation(plan, asked, unsupported, profile)
    _plan_values(plan, request, profile)
    _plan_prompt_scores(plan, request, profile)
    scoring = profile.scoring
    if scoring and scoring.delegate and (plan.can_rescore or plan.scores_prompt_apart or plan.emulated):
        plan.repairs.append(scoring.delegate)
    return plan


def _detail(request: GenerationRequest) -> Detail:
    if request.return_token_ids or (request.alternatives is not None and not isinstance(request, ChatRequest)):
        return Detail.EVERY_TOKEN
    return Detail.TOKENS if request.asks_for_tokens else Detail.TEXT


def _can_relay(plan: Plan, request: GenerationRequest, profile: Profile) -> bool:
    if not profile.routes.relays or plan.misses or request.asks_for_tokens or request.echo or request.max_tokens == 0:
        return False
    if request.sequences > 1 and request.stream:  # servers open choices in any order (C4)
        return False
    return request.n == 1 or profile.routes.repeats_greedy or bool(request.temperature)


def _plan_emulation(plan: Plan, asked: Json, unsupported: list[str], profile: Profile) -> None:
    """For a bias that the server ignores, or penalties that it takes in another sense."""
    # What a server's own defaults do to a pick cannot be proven, so OpenAI's stand in for them.
    fields = plan.fields if profile.sampler.applies_bias else {**plan.fields, **NEUTRAL_SAMPLING, **asked}
    obstacle = emulation.obstacle(fields, profile) if plan.route is Route.TOKENS else "on its own chat route"
    if plan.mode == "sampling" and plan.detail is not Detail.TEXT:
        obstacle = "in the sampling mode"
    if obstacle is None:
        plan.fields, plan.emulated = emulation.split_off(fields)
        plan.repairs.append(Repair.EMULATE_BIAS if "logit_bias" in unsupported else Repair.EMULATE_PENALTIES)
        return
    plan.misses += [refusals.not_emulated(name, obstacle) for name in unsupported]
    if "logit_bias" in unsupported:
        del plan.fields["logit_bias"]


def _chat_route(plan: Plan, request: ChatRequest, profile: Profile) -> Route:
    plain = profile.routes.plain_chat
    if (
        plain is not None
        and not request.has_media
        and (request.is_simple or not plain.simple_only)
        and (plain.fields is None or plan.fields.keys() <= plain.fields)
        # The token route has other defaults, so it serves chat only where we know chat's.
        and NEUTRAL_SAMPLING.keys() <= plan.fields.keys()
    ):
        return Route.TOKENS
    if profile.routes.chat is None:
        raise refusals.no_chat_route(plan.fields, profile)
    if plan.detail is not Detail.TEXT and not profile.routes.chat.gives_tokens:
        problem = "The backend's chat route, which this request needs, loses tokens"
        raise Unsupported(Clause.C3, problem, "Send plain text without tools, or ask for no logprobs", param="logprobs")
    return Route.CHAT


def _plan_values(plan: Plan, request: GenerationRequest, profile: Profile) -> None:
    plan.alternatives = _capped(plan, request.alternatives, request, profile)
    if plan.alternatives is None or request.max_tokens == 0:
        return
    if plan.mode != "raw" and plan.fields.get("top_k") == 1:  # the same pick; some servers take top_k 1 as T = 0
        plan.fields |= {"top_k": -1, "top_p": SMALLEST_TOP_P}
    active, wanted = active_influences(plan.fields, {}), SHOWN_IN_MODE[plan.mode]
    if plan.emulated is not None and profile.sampler.applies_bias:
        active |= Influence.BIAS
    is_raw = not active & wanted
    plan.full_lists = is_raw
    plan.can_rescore = is_raw and profile.scoring is not None and profile.scoring.exact and not request.has_media

    views = profile.logprobs.views
    if plan.route is Route.CHAT and profile.routes.chat and not profile.routes.chat.gives_values:
        views = ()
    plan.view = next((view for view in views if not view.mismatch(active, wanted)), None)
    if (
        not is_raw
        and profile.logprobs.clamps_temperature
        and 0 < plan.fields.get("temperature", 1) < _LOWEST_SHOWN_TEMPERATURE
    ):
        problem = f"The backend's values are not exact at a temperature below {_LOWEST_SHOWN_TEMPERATURE}"
        plan.misses.append(Unsupported(Clause.V7, problem, "Raise it, or set it to 0", param="temperature"))
    if plan.view is not None:
        return
    if plan.can_rescore:
        plan.repairs.append(Repair.RESCORE)
        return
    distorted = views[0].mismatch(active, wanted) if views else Influence.NONE
    miss = refusals.no_values(plan.mode if not is_raw else "raw", distorted, request, profile)
    if not views:
        raise miss
    plan.misses.append(miss)
    plan.view, plan.full_lists = views[0], False


def _plan_prompt_scores(plan: Plan, request: GenerationRequest, profile: Profile) -> None:
    plan.prompt_alternatives = _capped(plan, request.prompt_alternatives, request, profile)
    if plan.prompt_alternatives is None:
        return
    clause, param = (Clause.L3, "echo") if request.prompt_logprobs is None else (Clause.C5, "prompt_logprobs")
    if profile.scoring is None:
        raise Unsupported(clause, "The backend cannot score a prompt", profile.remedy(clause), param=param)
    if not profile.scoring.exact:
        plan.misses.append(refusals.inexact_scorer(clause, param))
    in_one_pass = profile.scoring.while_generating and request.max_tokens != 0 and not (request.stream or plan.emulated)
    if plan.route is Route.CHAT:
        in_one_pass &= profile.routes.chat is not None and profile.routes.chat.scores_prompt
    plan.scores_prompt_apart = not (in_one_pass and (request.n == 1 or request.has_media))
    if plan.scores_prompt_apart:
        if request.has_media:
            raise Unsupported(clause, "A prompt with media cannot be scored from its ids", "Send text", param=param)
        plan.repairs.append(Repair.SCORE_PROMPT)


def _capped(plan: Plan, count: int | None, request: GenerationRequest, profile: Profile) -> int | None:
    if count is None or count <= profile.logprobs.max_alternatives:
        return count
    clause, param = (Clause.C1, "top_logprobs") if isinstance(request, ChatRequest) else (Clause.L1, "logprobs")
    if count != request.alternatives:
        clause, param = Clause.C5, "prompt_logprobs"
    problem = f"The backend lists at most {profile.logprobs.max_alternatives} alternatives"
    plan.misses.append(Unsupported(clause, problem, profile.remedy(clause), param=param))
    return profile.logprobs.max_alternatives
