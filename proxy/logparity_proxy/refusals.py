"""Requests that cannot be served as asked, each with the clause at stake and what would mend it (F1, F2, F5)."""

from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.influences import Influence, Mode, active_influences
from logparity_contract.profile import Profile
from logparity_contract.requests import ChatRequest, GenerationRequest

# Server fields that change which tokens are read or listed, behind the entries' back.
_TOKEN_CHANGING_FIELDS = {
    "logprob_token_ids": "Use POST /v1/choices to score given tokens",
    "truncate_prompt_tokens": "Shorten the prompt; POST /tokenize gives its ids",
    "use_beam_search": "Leave it out",
    "prompt_embeds": "Send text or token ids",
}
_FORCING = Influence.BIAS | Influence.GRAMMAR | Influence.OTHER


def check_request(request: GenerationRequest, profile: Profile) -> None:
    """Raise where no reply would be near what was asked for."""
    extra = request.model_extra or {}
    for name, remedy in _TOKEN_CHANGING_FIELDS.items():
        if extra.get(name):
            raise Unsupported("F5", f"{name} would change the tokens or their logprobs", remedy, param=name)
    if request.has_media and not profile.takes_media:
        raise Unsupported("F1", "This model takes only text", "Leave out the other parts", param="messages")
    if isinstance(request, ChatRequest) and request.echo:
        raise Unsupported("F5", "Chat has no echo", "Use prompt_logprobs, or /v1/completions", param="echo")
    if extra.get("include_reasoning") is False and (request.alternatives is not None or request.return_token_ids):
        remedy = "Leave out include_reasoning, or ask for no logprobs or ids"
        raise Unsupported("C3", "Entries would reveal the withheld reasoning", remedy, param="include_reasoning")


def drop_unsupported_fields(fields: Json, request: GenerationRequest, profile: Profile) -> list[Unsupported]:
    """Remove what the backend would ignore or be harmed by. Each removal is a miss."""
    names = sorted(fields.keys() & profile.ignored_fields)
    for name in names:
        del fields[name]
    if request.best_of not in (None, request.n):
        names.append("best_of")
    return [Unsupported("F1", f"The backend does not honour {name}", "Leave it out", param=name) for name in names]


def check_not_scoring(request: GenerationRequest, fields: Json) -> None:
    """Forcing a token and reading its value is scoring too."""
    if request.prompt_alternatives is not None:
        raise scoring_is_off(*(("L3", "echo") if request.prompt_logprobs is None else ("C5", "prompt_logprobs")))
    if request.alternatives is not None and (request.logit_bias or active_influences(fields, {}) & _FORCING):
        raise scoring_is_off("V3", "logprobs")


def scoring_is_off(clause: str, param: str) -> Unsupported:
    problem = "This proxy gives no values for tokens that the caller chooses or forces"
    return Unsupported(clause, problem, "Start it without --no-scoring", param=param)


def no_chat_route(fields: Json, profile: Profile) -> Unsupported:
    if profile.plain_chat is None:
        return Unsupported("C1", "This model has no chat template", "Use /v1/completions", param="messages")
    foreign = sorted(fields.keys() - (profile.plain_chat.fields or fields.keys()))
    if foreign:
        return Unsupported("F1", f"The backend does not honour {foreign[0]}", "Leave it out", param=foreign[0])
    return Unsupported("F1", "The backend's prompt for such messages is unknown", "Send plain text", param="messages")


def no_values(mode: Mode, bent: Influence, request: GenerationRequest, profile: Profile) -> Unsupported:
    if mode != "raw":
        problem = f"The backend cannot give {mode} values" + (f" under {bent.describe()}" if bent else "")
        return Unsupported("V7", problem, profile.remedy("V7"), param="logprobs_mode")
    problem = f"The backend's values change with {bent.describe()}" if bent else "The backend gives no raw logprobs"
    if request.has_media:
        remedy = "Use temperature 0 or 1 with no bias, penalty or grammar"
        return Unsupported("V1", f"{problem}, and a prompt with media cannot be rescored", remedy, param="logprobs")
    return Unsupported("V1", problem, profile.remedy("V1"), param="logprobs")
