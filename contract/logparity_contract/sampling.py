"""The ways in which a request can distort the distribution, and which of them a server's values show (V1, V7)."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache
from typing import Any, Literal


class SamplingSetting(Flag):
    NONE = 0
    TEMPERATURE = auto()
    TOP_P = auto()
    TOP_K = auto()
    MIN_P = auto()
    PENALTIES = auto()
    BIAS = auto()
    GRAMMAR = auto()
    OTHER = auto()  # masks such as `min_tokens`, and any field that we do not know

    TRUNCATION = TOP_P | TOP_K | MIN_P
    ALL = TEMPERATURE | TRUNCATION | PENALTIES | BIAS | GRAMMAR | OTHER

    def describe(self) -> str:
        return ", ".join(str(member.name).lower() for member in self)


Mode = Literal["raw", "temperature", "sampling"]
SHOWN_IN_MODE: Mapping[Mode, SamplingSetting] = {
    "raw": SamplingSetting.NONE,
    "temperature": SamplingSetting.TEMPERATURE,
    "sampling": SamplingSetting.ALL,
}


@dataclass(frozen=True, slots=True)
class View:
    """One meaning that a server can give to the values of generated tokens."""

    shows: SamplingSetting = SamplingSetting.NONE
    unsure: SamplingSetting = SamplingSetting.NONE  # may or may not show

    def mismatch(self, active: SamplingSetting, wanted: SamplingSetting) -> SamplingSetting:
        """The active settings that keep these values from showing exactly `wanted`."""
        return active & ((self.shows ^ wanted) | self.unsure)

    @property
    def shows_temperature(self) -> bool:
        return not self.mismatch(SamplingSetting.TEMPERATURE, SamplingSetting.TEMPERATURE)


# Each sampling field, with its influence and the value at which it has none.
SAMPLING_FIELDS: Mapping[str, tuple[SamplingSetting, float]] = {
    "temperature": (SamplingSetting.TEMPERATURE, 1.0),
    "top_p": (SamplingSetting.TOP_P, 1.0),
    "top_k": (SamplingSetting.TOP_K, -1),
    "min_p": (SamplingSetting.MIN_P, 0.0),
    "presence_penalty": (SamplingSetting.PENALTIES, 0.0),
    "frequency_penalty": (SamplingSetting.PENALTIES, 0.0),
    "repetition_penalty": (SamplingSetting.PENALTIES, 1.0),
}
NEUTRAL_SAMPLING: Mapping[str, float] = {name: neutral for name, (_, neutral) in SAMPLING_FIELDS.items()}

PENALTY_FIELDS = ("presence_penalty", "frequency_penalty")
TOOL_FIELDS = frozenset({"tools", "tool_choice", "functions", "function_call"})
GRAMMAR_FIELDS = frozenset(
    {"response_format", "structured_outputs", "structural_tag", "json_schema", "regex", "ebnf", "grammar"}
    | {"guided_json", "guided_regex", "guided_choice", "guided_grammar"}
)
# OpenAI's fields for billing, storage and caching. They never change a reply.
BOOKKEEPING_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
# These say which weights and cache a call uses, so every extra call repeats them (F6).
IDENTITY_FIELDS = frozenset({"cache_salt", "extra_key", "lora_path", "lora", "priority"})
# These shape the prompt that messages become.
TEMPLATE_FIELDS = frozenset(
    {"messages", "tools", "tool_choice", "reasoning_effort", "chat_template", "chat_template_kwargs"}
    | {"add_generation_prompt", "continue_final_message", "add_special_tokens"}
    | {"mm_processor_kwargs", "media_io_kwargs"}
)
# These decide where generation ends and how its text is written.
ENDING_FIELDS = frozenset(
    {"max_tokens", "stop", "stop_token_ids", "ignore_eos"}
    | {"skip_special_tokens", "include_stop_str_in_output", "no_stop_trim"}
)
# Servers' own fields that name a request, or have its reply report more.
_REPORTING_FIELDS = frozenset(
    {"rid", "request_id", "return_meta_info", "return_prompt_token_ids", "return_prompt_text", "timings_per_token"}
    | {"return_routed_experts", "routed_experts_start_len", "return_cached_tokens_details", "return_progress"}
)
_HARMLESS = (
    _REPORTING_FIELDS
    | BOOKKEEPING_FIELDS
    | IDENTITY_FIELDS
    | TEMPLATE_FIELDS
    | ENDING_FIELDS
    | {"seed", "parallel_tool_calls", "reasoning"}
)


def active_settings(fields: Mapping[str, Any], defaults: Mapping[str, float]) -> SamplingSetting:
    """What may distort the distribution. A sampling field that is in neither mapping could have any value."""
    moved = tuple(name for name, neutral in NEUTRAL_SAMPLING.items() if fields.get(name, defaults.get(name)) != neutral)
    is_greedy = fields.get("temperature", defaults.get("temperature")) == 0
    active = _settings_named(moved, is_greedy)
    for name in fields.keys() - SAMPLING_FIELDS.keys():
        if name == "logit_bias":
            active |= SamplingSetting.BIAS
        elif name in GRAMMAR_FIELDS or name in TOOL_FIELDS:
            active |= SamplingSetting.GRAMMAR
        elif name not in _HARMLESS:
            active |= SamplingSetting.OTHER
    return active


@cache  # arithmetic on flags is slow
def _settings_named(names: tuple[str, ...], is_greedy: bool) -> SamplingSetting:
    active = SamplingSetting.NONE
    for name in names:
        active |= SAMPLING_FIELDS[name][0]
    return active & ~(SamplingSetting.TEMPERATURE | SamplingSetting.TRUNCATION) if is_greedy else active


def forces_call(fields: Mapping[str, Any]) -> bool:
    return fields.get("tool_choice", "auto") not in ("auto", "none")


def steers_picks(fields: Mapping[str, Any]) -> bool:
    """Whether a bias or a grammar can raise any token's value, which then says nothing of the model's liking for it."""
    return "logit_bias" in fields or not GRAMMAR_FIELDS.isdisjoint(fields) or asks_for_tool_grammar(fields)


def asks_for_tool_grammar(fields: Mapping[str, Any]) -> bool:
    """Otherwise the model is free to call its tools, and to write their arguments, as it likes."""
    functions = (tool.get("function") for tool in fields.get("tools", ()))
    is_strict = any(isinstance(function, dict) and function.get("strict") for function in functions)
    return forces_call(fields) or is_strict or fields.get("parallel_tool_calls") is False
