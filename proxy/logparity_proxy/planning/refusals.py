"""Requests that cannot be served as asked, each with the clause at stake and what would cure it (F1, F2, F5)."""

from collections.abc import Callable

from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported, quoted
from logparity_contract.fields import says_something
from logparity_contract.profile import Demand, Profile
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest
from logparity_contract.sampling import (
    NEUTRAL_SAMPLING,
    Mode,
    SamplingSetting,
    active_settings,
    asks_for_tool_grammar,
    forces_call,
)
from logparity_proxy.config import Policy
from logparity_proxy.planning.emulation import ONLY_WHEN_SAMPLING

# Server fields that change which tokens are read or listed, behind the entries' back.
_TOKEN_CHANGING_FIELDS = {
    "truncate_prompt_tokens": "Shorten the prompt; POST /tokenize gives its ids",
    "use_beam_search": "Leave it out",
    "prompt_embeds": "Send text or token ids",
}
_SEEING_BACKENDS = "use a backend that can score with images, such as the engine"
_FORCING = SamplingSetting.BIAS | SamplingSetting.GRAMMAR | SamplingSetting.OTHER
_OTHER_WEIGHTS = "The scorer's values differ from the upstream's by more than its noise, as with quantized weights"


def check_request(request: GenerationRequest, profile: Profile) -> None:
    """Raise where no reply would be near what was asked for."""
    extra = request.model_extra or {}
    for name, remedy in _TOKEN_CHANGING_FIELDS.items():
        if extra.get(name):
            raise Unsupported(Clause.F5, f"{name} would change the tokens or their logprobs", remedy, param=name)
    if request.has_media:
        check_takes_media(profile)
    if isinstance(request, CompletionRequest):
        if not profile.routes.completes:
            raise Unsupported(Clause.L4, "The backend cannot continue plain text", "Use chat", param="prompt")
        if not (profile.tokens.knows_prompts or isinstance(request.prompt[0], str)):
            raise unknown_split(Clause.L4, "prompt")
    if isinstance(request, ChatRequest) and request.echo:
        raise Unsupported(
            Clause.F5, "An echo in chat has no entries", "Use prompt_logprobs, or /v1/completions", param="echo"
        )
    needs_tokens = request.alternatives is not None or request.return_token_ids or request.field_probabilities
    if extra.get("include_reasoning") is False and needs_tokens:
        remedy = "Leave out include_reasoning, or ask for no logprobs or ids"
        raise Unsupported(Clause.C3, "Entries would reveal the withheld reasoning", remedy, param="include_reasoning")


def check_takes_media(profile: Profile) -> None:
    if profile.routes.takes_media is False:
        remedy = ", or ".join(filter(None, ("Leave out the other parts", profile.notes.more_media)))
        raise Unsupported(Clause.F1, "This model takes only text", remedy, param="messages")


def is_blind(request: GenerationRequest, profile: Profile) -> bool:
    """Whether a call that scores this request's prompt or reply would lack its media."""
    return request.has_media and not (profile.scores_after_media and profile.media.has_ids)


def unmet_fields(request: GenerationRequest, profile: Profile) -> list[Unsupported]:
    misses = [] if request.best_of in (None, request.n) else [not_honoured("best_of")]
    if request.return_token_ids and not profile.tokens.gives_ids:
        problem = "The backend does not say which ids it sampled"
        misses.append(Unsupported(Clause.T3, problem, profile.remedy(Clause.T3), param="return_token_ids"))
    is_forced = isinstance(request, ChatRequest) and request.tool_choice not in (None, "auto", "none")
    if is_forced and profile.routes.forces_calls is False:
        problem = "The backend cannot force a tool call"
        misses.append(Unsupported(Clause.F1, problem, profile.remedy(Clause.F1), param="tool_choice"))
    if isinstance(request, ChatRequest) and (plain := profile.routes.plain_chat) and plain.obstacles:
        for obstacle in filter(None, map(plain.obstacles.get, _demands(request.job_fields()))):
            misses.append(Unsupported(Clause.F1, obstacle.problem, obstacle.remedy, param=obstacle.param))
    return misses


def _demands(fields: Json) -> list[Demand]:
    is_free = "tools" in fields and fields.get("tool_choice", "auto") == "auto"
    has_schema = "response_format" in fields
    made = {
        Demand.FREE_CALLS: is_free,
        Demand.FORCED_CALLS: forces_call(fields),
        Demand.BOUND_FREE_CALLS: is_free and asks_for_tool_grammar(fields),
        Demand.CALLS_OR_SCHEMA: is_free and has_schema,
        Demand.SCHEMA: has_schema,
    }
    return [demand for demand, is_made in made.items() if is_made]


def unsound_sampling(request: GenerationRequest, profile: Profile) -> list[Unsupported]:
    """A first token is never a draft. Without logprobs, a reply is left as the bare server would give it."""
    may_draft = request.temperature != 0 and request.max_tokens not in (0, 1)
    if not (profile.sampler.garbles_drafts and may_draft and request.asks_for_tokens):
        return []
    problem = "The backend may not apply temperature and top_p to the tokens that it drafts"
    remedy = "Use temperature 0, or launch it without speculation, or use --on-inexact mark"
    return [Unsupported(Clause.F5, problem, remedy, param="temperature")]


def not_honoured(name: str) -> Unsupported:
    return Unsupported(Clause.F1, f"The backend does not honour {name}", "Leave it out", param=name)


def fatal(name: str) -> Unsupported:
    return Unsupported(Clause.F1, f"{name} could end the backend, as it is launched", "Leave it out", param=name)


def unfollowed(name: str) -> Unsupported:
    problem = f"The proxy cannot follow what the backend does with {name}, so it cannot give right entries"
    return Unsupported(Clause.F1, problem, "Leave it out, or ask for no logprobs and no repair", param=name)


def drop_fields(
    fields: Json, names: frozenset[str], refusal: Callable[[str], Unsupported] = not_honoured
) -> list[Unsupported]:
    """Each that would have had an effect is a miss."""
    dropped = {name: fields.pop(name) for name in sorted(fields.keys() & names)}
    return [refusal(name) for name, value in dropped.items() if says_something(name, value)]


def not_emulated(name: str, obstacle: str) -> Unsupported:
    clause, fault = (Clause.B1, "ignores") if name == "logit_bias" else (Clause.F5, "has another formula for")
    problem = f"The backend {fault} {name}, and it cannot be emulated {obstacle}"
    remedy = "Leave it out, or use temperature 0" if obstacle in ONLY_WHEN_SAMPLING else "Leave it out"
    return Unsupported(clause, problem, remedy, param=name)


def inexact_scorer(clause: Clause, param: str) -> Unsupported:
    return Unsupported(clause, _OTHER_WEIGHTS, "Give --scorer the same weights, or use --on-inexact mark", param=param)


def check_not_scoring(request: GenerationRequest) -> None:
    if request.prompt_alternatives is not None:
        raise scoring_is_off(*prompt_clause(request))
    if request.logprob_token_ids:
        raise scoring_is_off(Clause.V9, "logprob_token_ids")


def check_not_steering(request: GenerationRequest, fields: Json) -> None:
    """Whatever moves one token against the others shows its value, by the point at which the pick changes."""
    if request.logit_bias:
        raise steering_is_off("logit_bias")
    for name, value in fields.items():
        if active_settings({name: value}, NEUTRAL_SAMPLING) & (_FORCING | SamplingSetting.PENALTIES):
            raise steering_is_off(name)


def check_passed_fields(fields: Json, harmless: frozenset[str], policy: Policy) -> None:
    """For a body that is passed on unread. A server may take any field there, such as a bias or `n_probs`."""
    for name in (name for name, value in fields.items() if value is not None and name not in harmless):
        if not policy.allows_scoring:
            raise steering_is_off(name)


def steering_is_off(param: str) -> Unsupported:
    problem = f"This proxy takes no field that could steer the model to a chosen token, such as {quoted(param)}"
    return Unsupported(
        Clause.F2, problem, "Leave it out, or start the proxy without --no-scoring and --no-steering", param=param
    )


def prompt_clause(request: GenerationRequest) -> tuple[Clause, str]:
    """The clause and the field by which a request asks for its prompt's values."""
    return (Clause.L3, "echo") if request.prompt_logprobs is None else (Clause.C5, "prompt_logprobs")


def too_many_alternatives(count: int, request: GenerationRequest, profile: Profile) -> Unsupported:
    clause, param = (Clause.C1, "top_logprobs") if isinstance(request, ChatRequest) else (Clause.L1, "logprobs")
    if count != request.alternatives:
        clause, param = Clause.C5, "prompt_logprobs"
    most, launch = profile.logprobs.max_alternatives, profile.notes.longer_lists
    remedy = f"Ask for {most} or fewer" + (f", or {launch.format(count=count)}" if launch else "")
    return Unsupported(clause, f"The backend lists at most {most} alternatives", remedy, param=param)


def scoring_is_off(clause: Clause, param: str) -> Unsupported:
    problem = "This proxy gives no values for tokens that the caller chooses or forces"
    return Unsupported(clause, problem, "Start it without --no-scoring and --no-steering", param=param)


def no_chat_route(fields: Json, profile: Profile) -> Unsupported:
    if profile.routes.plain_chat is None:
        return Unsupported(Clause.C1, "This model has no chat template", "Use /v1/completions", param="messages")
    foreign = sorted(fields.keys() - (profile.routes.plain_chat.fields or fields.keys()))
    if foreign:
        return not_honoured(foreign[0])
    return Unsupported(
        Clause.F1, "The backend's prompt for such messages is unknown", "Send plain text", param="messages"
    )


def cannot_score(clause: Clause, param: str, profile: Profile, has_media: bool) -> Unsupported:
    if has_media:
        return Unsupported(clause, _blindness(profile), _remedy_for_blindness(profile), param=param)
    if profile.scoring is None:
        return Unsupported(clause, "The backend cannot score given tokens", profile.remedy(Clause.S1), param=param)
    return Unsupported(clause, _OTHER_WEIGHTS, "Give --scorer the same weights", param=param)


def _blindness(profile: Profile) -> str:
    if profile.scores_after_media:
        return "The backend does not give the ids of a prompt with media"
    if profile.media.scores and profile.scoring is not None:
        return "The model of --scorer is not shown a prompt's media"
    return "This backend's adapter cannot score given tokens after media"


def _remedy_for_blindness(profile: Profile) -> str:
    if profile.media.scores and profile.scoring is not None and not profile.scores_after_media:
        return "Start the proxy without --scorer"
    return f"Send text, or {_SEEING_BACKENDS}"


def no_ids_for_media() -> Unsupported:
    problem = "The backend does not give the ids of a prompt with media"
    return Unsupported(Clause.B3, problem, f"Send text, or {_SEEING_BACKENDS}", param="messages")


def no_values_in(
    mode: Mode, distorted: SamplingSetting, temperature: float | None, request: GenerationRequest, profile: Profile
) -> Unsupported:
    problem = f"The backend cannot give {mode} values" + (f" under {distorted.describe()}" if distorted else "")
    shows_temperature = any(view.shows_temperature for view in profile.logprobs.views)
    is_at_hand = shows_temperature or (profile.can_temper and not is_blind(request, profile))
    if mode == "sampling" and profile.sampler.own_samplers:
        problem = (
            f"The backend was launched with {', '.join(profile.sampler.own_samplers)}, which its values do not show"
        )
        remedy = "Set logprobs_mode to raw"
    elif temperature is None and is_at_hand:
        remedy = "Set temperature, or start the proxy with --sampling-defaults openai"
    elif distorted & ~SamplingSetting.TEMPERATURE and is_at_hand:
        remedy = f"Use no {(distorted & ~SamplingSetting.TEMPERATURE).describe()}, not by the server's defaults either"
    elif Clause.V7 in profile.notes.remedies and not is_blind(request, profile):
        remedy = profile.remedy(Clause.V7)
    else:
        remedy = "Set logprobs_mode to raw"
    return Unsupported(Clause.V7, problem, remedy, param="logprobs_mode")


def no_raw_values(distorted: SamplingSetting, request: GenerationRequest, profile: Profile) -> Unsupported:
    problem = (
        f"The backend's values change with {distorted.describe()}" if distorted else "The backend gives no raw logprobs"
    )
    if distorted and is_blind(request, profile):
        remedy = f"Use temperature 0 with no bias, penalty or grammar, or {_SEEING_BACKENDS}"
        return Unsupported(Clause.V1, f"{problem}. {_blindness(profile)}", remedy, param="logprobs")
    return Unsupported(Clause.V1, problem, profile.remedy(Clause.V1), param="logprobs")


def unknown_split(clause: Clause, param: str) -> Unsupported:
    return Unsupported(clause, "How the backend splits text into ids is unknown", "Pass --tokenizer", param=param)
