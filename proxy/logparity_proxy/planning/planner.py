"""Makes a plan. It depends on the request, the profile and the policy alone."""

from collections.abc import Mapping

from logparity_contract.backend import Detail
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause, Repair
from logparity_contract.errors import Unsupported
from logparity_contract.profile import ChatRoute, Profile
from logparity_contract.requests import SMALLEST_TOP_P, ChatRequest, GenerationRequest, Timing
from logparity_contract.sampling import (
    NEUTRAL_SAMPLING,
    PENALTY_FIELDS,
    TOOL_FIELDS,
    SamplingSetting,
    active_settings,
    asks_for_tool_grammar,
)
from logparity_proxy.config import Policy
from logparity_proxy.planning import emulation, refusals, routing
from logparity_proxy.planning.plan import GeneratedValues, Plan, Strategy
from logparity_proxy.planning.values import ValuePlanner


def make_plan(request: GenerationRequest, bias: Mapping[int, float], profile: Profile, policy: Policy) -> Plan:
    """Raises `Unsupported` where no reply would be near what was asked for. `bias` is the request's, by token id."""
    planner = _Planner(request, profile, policy)
    planner.read_fields(bias)
    return planner.rebuild()


def plan_choices(
    profile: Profile,
    policy: Policy,
    caller: Caller,
    *,
    clause: Clause = Clause.S1,
    param: str = "options",
    has_media: bool = False,
) -> tuple[Repair, ...]:
    """The repairs for scoring options, or the refusal."""
    scoring = profile.scoring
    if not policy.allows_scoring:
        raise refusals.scoring_is_off(clause, param)
    if has_media:
        refusals.check_takes_media(profile)
    if scoring is None or (has_media and not profile.scores_after_media):
        raise refusals.cannot_score(clause, "messages" if has_media else param, profile, has_media)
    if not scoring.exact:
        caller.miss(refusals.inexact_scorer(Clause.S3 if clause is Clause.S1 else clause, param))
    return (Repair.SCORE_OPTIONS, scoring.delegate) if scoring.delegate else (Repair.SCORE_OPTIONS,)


class _Planner:
    """Each step decides one part of the plan, and may change the fields or add a repair or a miss."""

    def __init__(self, request: GenerationRequest, profile: Profile, policy: Policy) -> None:
        self._request = request
        self._profile = profile
        self._policy = policy
        self._mode = request.logprobs_mode or policy.mode
        self._detail = _detail_needed(request)
        self._fields = request.job_fields()
        self._repairs: list[Repair] = []
        self._misses: list[Unsupported] = []
        self._marks: list[Clause] = []

    def read_fields(self, bias: Mapping[int, float]) -> None:
        request, profile = self._request, self._profile
        if self._policy.pins_sampling:
            self._fields = {**NEUTRAL_SAMPLING, **self._fields}
        refusals.check_request(request, profile)
        if not self._policy.allows_scoring:
            refusals.check_not_scoring(request)
            refusals.check_not_steering(request, self._fields)
        self._misses += refusals.unmet_fields(request, profile)
        self._misses += refusals.drop_fields(self._fields, profile.routes.ignored_fields)
        self._misses += refusals.drop_fields(self._fields, profile.routes.fatal_fields, refusals.fatal)
        self._misses += refusals.drop_fields(self._fields, profile.routes.unfollowed_fields, refusals.unfollowed)
        if not isinstance(request, ChatRequest):
            self._misses += refusals.drop_fields(self._fields, profile.routes.chat_only_fields)
        if bias:
            self._fields["logit_bias"] = {str(token): value for token, value in bias.items()}
            if self._fields["logit_bias"] != request.logit_bias:
                self._repairs.append(Repair.REWRITE_BIAS)

    def rebuild(self) -> Plan:
        asked = self._fields
        self._repairs.append(Repair.REBUILD)
        self._add_server_defaults()
        self._misses += refusals.unsound_sampling(self._request, self._profile)
        chat_route = self._choose_chat_route(asked)
        own_stops = self._plan_stops(chat_route)
        streams = self._plan_streaming(chat_route, own_stops)
        emulated = self._plan_emulation(asked, chat_route)
        sources = ValuePlanner(self._request, self._profile, chat_route, self._repairs, self._misses)
        values = None
        if self._request.alternatives is not None:
            active = self._active_settings(chat_route, emulated)
            values = sources.for_generated(self._mode, active, self._fields)
        if streams and self._waits_for_an_idle_server(values):
            streams = False
            self._repairs += [Repair.REPLAY_STREAM] if self._request.stream else []
        prompt_values = sources.for_prompt(self._policy, is_piecemeal=emulated is not None or streams)
        reads_text = chat_route is None and isinstance(self._request, ChatRequest)

        scoring = self._profile.scoring
        may_score = emulated or (values and values.can_rescore) or (prompt_values and prompt_values.apart)
        if may_score and scoring and scoring.delegate:
            self._repairs.append(scoring.delegate)
        return Plan(
            strategy=Strategy.TOKENS if chat_route is None else Strategy.CHAT,
            fields=self._fields,
            mode=self._mode,
            detail=self._detail,
            streams=streams,
            sends_media_with_ids=self._request.has_media and not refusals.is_blind(self._request, self._profile),
            own_stops=own_stops,
            style=routing.style_in_play(self._fields, self._profile) if reads_text else None,
            emulated=emulated,
            values=values,
            prompt_values=prompt_values,
            timing=self._plan_timing(values, streams),
            repairs=tuple(self._repairs),
            misses=tuple(self._misses),
            marks=tuple(self._marks),
        )

    def _add_server_defaults(self) -> None:
        sampler = self._profile.sampler
        defaults = sampler.chat_defaults if isinstance(self._request, ChatRequest) else sampler.completion_defaults
        self._fields = {**defaults, **self._fields}
        if not self._request.ignore_eos and "ignore_eos" in self._request.model_fields_set:
            self._fields.pop("ignore_eos", None)

    def _choose_chat_route(self, asked: Mapping[str, object]) -> ChatRoute | None:
        """The server's own chat route, or None where its token route serves."""
        if not isinstance(self._request, ChatRequest) or self._takes_token_route(self._request, asked):
            return None
        route = self._profile.routes.chat
        if route is None:
            raise refusals.no_chat_route(self._fields, self._profile)
        if self._detail is not Detail.TEXT and not route.gives_tokens:
            problem = "The backend's chat route, which this request needs, loses tokens"
            has_other = self._profile.routes.plain_chat is not None
            remedy = "Send plain text without tools, or ask for no logprobs" if has_other else "Ask for no logprobs"
            raise Unsupported(Clause.C3, problem, remedy, param="logprobs")
        self._misses += refusals.drop_fields(self._fields, route.ignored_fields)
        return route

    def _takes_token_route(self, request: ChatRequest, asked: Mapping[str, object]) -> bool:
        fields, profile = self._fields, self._profile
        if not routing.fits_token_route(request, fields, profile):
            return False
        if routing.style_in_play(fields, profile) is None or (route := profile.routes.chat) is None:
            return True
        # The server's own parser reads the reply, unless the request needs something that its chat route lacks.
        return (
            request.asks_for_tokens
            or not request.has_usual_ending
            or bool(emulation.unsupported_fields(asked, profile))
            or routing.server_misses_stops(fields, profile.sampler)
            or not route.ignored_fields.isdisjoint(fields)
            or {"tools", "ignore_eos"} <= fields.keys()  # its grammar for calls would end the reply after one
        )

    def _plan_stops(self, chat_route: ChatRoute | None) -> bool:
        """Whether the proxy ends the text, for which it needs the tokens."""
        if routing.server_misses_stops(self._fields, self._profile.sampler):
            self._detail = max(self._detail, Detail.TOKENS)
            return True
        is_spoiled = routing.stops_spoil_reply(self._fields, chat_route, self._profile, stream=self._request.stream)
        return is_spoiled and self._detail is not Detail.TEXT

    def _plan_streaming(self, chat_route: ChatRoute | None, own_stops: bool) -> bool:
        """A stream can be closed at a stop that the server does not know of."""
        can_stream = (chat_route or self._profile.routes).streams_entries or self._detail is Detail.TEXT
        if self._request.sequences > 1:
            self._repairs.append(Repair.FAN_OUT)
        if self._request.stream and not can_stream:
            self._repairs.append(Repair.REPLAY_STREAM)
        return can_stream and (self._request.stream or (own_stops and chat_route is None))

    def _plan_emulation(
        self, asked: Mapping[str, object], chat_route: ChatRoute | None
    ) -> emulation.Adjustments | None:
        """For a bias that the server ignores, or penalties that it takes in another sense."""
        profile = self._profile
        unsupported = emulation.unsupported_fields(asked, profile)
        if not unsupported or self._request.max_tokens == 0:
            return None
        # What a server's own defaults do to a pick cannot be proven, so OpenAI's stand in for them.
        fields = self._fields if profile.sampler.applies_bias else {**self._fields, **NEUTRAL_SAMPLING, **asked}
        obstacle = emulation.obstacle(fields, profile) if chat_route is None else "on its own chat route"
        if self._mode == "sampling" and self._detail is not Detail.TEXT:
            obstacle = "in the sampling mode"
        if obstacle is not None:
            for name in unsupported:
                if name in PENALTY_FIELDS and not self._request.asks_for_tokens:
                    self._marks.append(Clause.F5)
                else:
                    self._misses.append(refusals.not_emulated(name, obstacle))
            if "logit_bias" in unsupported:
                del self._fields["logit_bias"]
            return None
        self._repairs.append(Repair.EMULATE_BIAS if "logit_bias" in unsupported else Repair.EMULATE_PENALTIES)
        self._fields, adjustments = emulation.split_off(fields)
        return adjustments

    def _active_settings(self, chat_route: ChatRoute | None, emulated: emulation.Adjustments | None) -> SamplingSetting:
        if self._mode != "raw" and self._fields.get("top_k") == 1:  # the same pick; some servers take it as T = 0
            self._fields |= {"top_k": -1, "top_p": SMALLEST_TOP_P}
        fields = self._fields
        if chat_route is None:
            plain = self._profile.routes.plain_chat
            is_bound = plain is not None and plain.binds_replies and asks_for_tool_grammar(fields)
        else:
            is_bound = not chat_route.leaves_tools_free or asks_for_tool_grammar(fields)
        if not is_bound:
            fields = {name: value for name, value in fields.items() if name not in TOOL_FIELDS}
        active = active_settings(fields, {})
        if emulated is not None and self._profile.sampler.applies_bias:  # the penalties go in as a bias
            active |= SamplingSetting.BIAS
        sampler = self._profile.sampler
        if self._mode == "sampling" and (sampler.own_samplers or (sampler.bans_ends and fields.get("ignore_eos"))):
            active |= SamplingSetting.OTHER
        return active

    def _waits_for_an_idle_server(self, values: GeneratedValues | None) -> bool:
        """Its own open stream would then keep it waiting for ever."""
        scoring = self._profile.scoring
        needs_calls = values is not None and (values.refinement is not None or Repair.RESCORE in self._repairs)
        return needs_calls and scoring is not None and scoring.alone

    def _plan_timing(self, values: GeneratedValues | None, streams: bool) -> Timing:
        scoring, asked = self._profile.scoring, self._request.logprobs_timing or self._policy.timing
        if not (streams and values and values.can_rescore and scoring):
            return "with-text"
        return "with-text" if asked == "auto" and scoring.reuses_prefix else asked


def _detail_needed(request: GenerationRequest) -> Detail:
    lists_all = not isinstance(request, ChatRequest) or (request.model_extra or {}).get("return_meta_info")
    if request.return_token_ids or (request.alternatives is not None and lists_all):
        return Detail.EVERY_TOKEN
    return Detail.TOKENS if request.asks_for_tokens else Detail.TEXT
