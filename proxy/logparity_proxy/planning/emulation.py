"""When the proxy may apply a bias or penalties in the server's place, and what it then applies."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logparity_contract.entries import Json
from logparity_contract.profile import Profile
from logparity_contract.sampling import PENALTY_FIELDS, TOOL_FIELDS, SamplingSetting, active_settings

_SAMPLED, _TRUNCATED = "at a temperature above 0", "together with top_p, top_k or min_p"
ONLY_WHEN_SAMPLING = (_SAMPLED, _TRUNCATED)  # obstacles that temperature 0 removes


@dataclass(frozen=True, slots=True)
class Adjustments:
    bias: Mapping[int, float]
    presence: float
    frequency: float

    def after(self, generated: Counter[int]) -> dict[int, float]:
        """What is added to the logits once these tokens have been generated."""
        added = dict(self.bias)
        if self.presence or self.frequency:
            for token, count in generated.items():
                added[token] = added.get(token, 0.0) - self.presence - self.frequency * count
        return added


def unsupported_fields(fields: Mapping[str, Any], profile: Profile) -> list[str]:
    """Those that are set, and that the server would ignore or misapply."""
    names: list[str] = []
    if not profile.sampler.applies_bias:
        names.append("logit_bias")
    if not profile.sampler.applies_penalties:
        names += PENALTY_FIELDS
    return [name for name in names if fields.get(name)]


def obstacle(fields: Json, profile: Profile) -> str | None:
    """Why the picks could not be proven the same, if there is a reason."""
    rest, adjustments = split_off(fields)
    # On the token route no grammar binds tools, and each run is told what is left of `min_tokens`.
    carried = TOOL_FIELDS | {"min_tokens"} if profile.sampler.applies_bias else TOOL_FIELDS
    active = active_settings({name: value for name, value in rest.items() if name not in carried}, {})
    if not (profile.tokens.knows_prompts and profile.routes.completes):
        return "without the backend's own ids"
    if active & (SamplingSetting.GRAMMAR | SamplingSetting.OTHER):
        return "together with a grammar or a vendor's field"
    if profile.sampler.applies_bias:
        return None
    if active & SamplingSetting.PENALTIES:
        return "together with repetition_penalty"
    if not (profile.logprobs.views and profile.logprobs.max_alternatives):
        return "without logprobs from the backend"
    if fields["temperature"] == 0:
        return None
    if adjustments.bias or min(adjustments.presence, adjustments.frequency) < 0:
        return _SAMPLED
    return _TRUNCATED if active & SamplingSetting.TRUNCATION else None


def split_off(fields: Json) -> tuple[Json, Adjustments]:
    """The fields that are left for the server, and what the proxy applies."""
    bias = {int(token): value for token, value in fields.get("logit_bias", {}).items()}
    rest = {name: value for name, value in fields.items() if name != "logit_bias"} | dict.fromkeys(PENALTY_FIELDS, 0.0)
    return rest, Adjustments(bias, *(fields.get(name, 0.0) for name in PENALTY_FIELDS))
