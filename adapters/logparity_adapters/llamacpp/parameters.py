"""OpenAI's fields under llama.cpp's names and meanings."""

from collections.abc import Mapping, Sequence
from typing import Any

from logparity_adapters.common.server import json_schema_of
from logparity_adapters.tokenizing.endings import template_variables
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest

TEMPLATE_FIELDS = frozenset(
    {"messages", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs"}
    | {"add_generation_prompt", "continue_final_message"}
)
BUDGET_FIELDS = frozenset({"thinking_budget_tokens", "reasoning_budget_tokens"})
# Only the chat route acts on these, or sets them itself. It hands every other field to the token route.
CHAT_ROUTE_FIELDS = frozenset(
    {
        "reasoning_format",
        "reasoning_budget_message",
        "reasoning_control",
        "grammar_lazy",
        "grammar_triggers",
        *BUDGET_FIELDS,
    }
)
# Reuse of shifted cache entries gives a prompt the values of another. Older builds take the field for drafts.
EXACT = {"n_cache_reuse": 0, "backend_sampling": False, "speculative.n_max": 0}
# These would change what entries mean or which tokens are read, past our checks.
UNFOLLOWED_FIELDS = frozenset(
    {"post_sampling_probs", "response_fields", "chat_parser", "backend_sampling", "n_cache_reuse", "verbose"}
    | {"t_max_predict_ms", "n_indent"}
)
_RANDOM_SEED = 2**32 - 1
_COMMON_NAMES = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
}
_NO_LIMIT, _AS_MANY_AS_FIT, _BAN = -1, 2**31 - 1, -100
_TRUNCATING = ("top_k", "typ_p", "top_p", "min_p")


def in_common_terms(fields: Json) -> Json:
    """The server's own name wins where a request has both, as it does on the server."""
    common = {name: value for name, value in fields.items() if name not in (*_COMMON_NAMES, "n_probs", "return_tokens")}
    common |= {_COMMON_NAMES[name]: fields[name] for name in _COMMON_NAMES if fields.get(name) is not None}
    if common.get("max_tokens") == _NO_LIMIT:
        common["max_tokens"] = None if "messages" in fields else _AS_MANY_AS_FIT
    if count := fields.get("n_probs"):
        asked = {"logprobs": True, "top_logprobs": count} if "messages" in fields else {"logprobs": count}
        common = asked | common if fields.get("logprobs") else common | asked
    if common.get("seed") == _NO_LIMIT:
        del common["seed"]
    return common | _common_bias(fields.get("logit_bias")) | _common_format(fields.get("response_format"))


def _common_bias(bias: Any) -> Json:
    """It may be a list of pairs, and `false` bans a token."""
    if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
        bias = {str(token): value for token, value in bias}
    if not isinstance(bias, dict):
        return {}
    return {"logit_bias": {token: _BAN if value is False else value for token, value in bias.items()}}


def _common_format(response_format: Any) -> Json:
    match response_format:
        case {"type": "json_object" | "json_schema", "schema": schema} if "json_schema" not in response_format:
            return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}
    return {}


def sampling_body(fields: Mapping[str, Any], samplers: Sequence[str]) -> Json:
    body = {"samplers": _temperature_first(samplers), **EXACT, **fields}
    body = {name: value for name, value in body.items() if name not in ("min_tokens", "stop_token_ids")}
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    if body.get("top_k") == -1:
        body["top_k"] = 0
    if "seed" in body:
        body["seed"] %= _RANDOM_SEED
    if "logit_bias" in body:
        body["logit_bias"] = [[int(token), value] for token, value in body["logit_bias"].items()]
    return body


def completion_body(fields: Mapping[str, Any], samplers: Sequence[str]) -> Json:
    body = sampling_body({name: value for name, value in fields.items() if name not in TEMPLATE_FIELDS}, samplers)
    if "response_format" in body:
        body["json_schema"] = json_schema_of(body.pop("response_format"))
    return body


def chat_body(fields: Mapping[str, Any]) -> Json:
    """The server reads a named tool choice as `auto`, and ignores `reasoning_effort`."""
    body = {name: value for name, value in fields.items() if name != "continue_final_message"}
    if variables := template_variables(fields):
        body["chat_template_kwargs"] = variables
    if isinstance(choice := body.get("tool_choice"), dict):
        name = _function_name(choice)
        body |= {"tools": [tool for tool in body["tools"] if _function_name(tool) == name], "tool_choice": "required"}
        if name is None or not body["tools"]:
            raise InvalidRequest("tool_choice", "must name a function in `tools`")
    return body


def _function_name(holder: Json) -> Any:
    return holder["function"].get("name") if isinstance(holder.get("function"), dict) else None


def _temperature_first(samplers: Sequence[str]) -> list[str]:
    """By default the server cuts the distribution first, and tempers what is left."""
    rest = [name for name in samplers if name != "temperature"]
    at = next((index for index, name in enumerate(rest) if name in _TRUNCATING), len(rest))
    return [*rest[:at], "temperature", *rest[at:]]
