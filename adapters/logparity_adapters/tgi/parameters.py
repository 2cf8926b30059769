"""OpenAI's fields as TGI takes them. It refuses each neutral value, or reads it as a setting."""

import struct
from collections.abc import Mapping
from typing import Any

from logparity_adapters.common.server import json_schema_of
from logparity_contract.entries import Json
from logparity_contract.sampling import BOOKKEEPING_FIELDS, ENDING_FIELDS, NEUTRAL_SAMPLING, PENALTY_FIELDS

_TRANSLATED = {*NEUTRAL_SAMPLING, *ENDING_FIELDS, *BOOKKEEPING_FIELDS} | {
    "messages",
    "continue_final_message",
    "add_generation_prompt",
    "seed",
    "response_format",
    "add_special_tokens",
}
PLAIN_CHAT_FIELDS = frozenset(_TRANSLATED | {"logit_bias", "grammar", "typical_p", "cache_salt"})
# These would change the tokens that are read or listed, past our checks.
NATIVE_FIELDS = frozenset(
    {"truncate", "do_sample", "max_new_tokens", "top_n_tokens", "details", "decoder_input_details", "adapter_id"}
    | {"return_full_text"}
)


def generate_parameters(fields: Mapping[str, Any]) -> Json:
    """Stop strings stay with the proxy: the server misses one that ends inside a token, and takes only four."""
    parameters = {name: value for name, value in fields.items() if name not in _TRANSLATED} | _shared(fields)
    parameters["do_sample"] = fields.get("temperature") != 0
    if parameters["do_sample"]:
        parameters |= _set(fields, "temperature", "top_p", "top_k")
    if "response_format" in fields:
        parameters["grammar"] = _grammar(fields["response_format"])
    return parameters | _set(fields, "repetition_penalty")


def chat_body(fields: Mapping[str, Any]) -> Json:
    body = {name: value for name, value in fields.items() if name not in NEUTRAL_SAMPLING} | _shared(fields)
    body |= {"temperature": fields.get("temperature", 1.0)} | (
        _set(fields, "top_p") if fields.get("temperature") != 0 else {}
    )
    if "response_format" in fields:
        body["response_format"] = _grammar(fields["response_format"])
    return body


def _shared(fields: Mapping[str, Any]) -> Json:
    """Penalties come this far only in a reply that is flagged as inexact, and TGI has no presence penalty."""
    return _set(fields, PENALTY_FIELDS[1]) | ({"seed": fields["seed"] % 2**64} if "seed" in fields else {})


def _set(fields: Mapping[str, Any], *names: str) -> Json:
    """Those that are not neutral as the float32 that the server reads."""
    given = {name: fields[name] for name in names if name in fields}
    return {
        name: value
        for name, value in given.items()
        if struct.pack("f", value) != struct.pack("f", NEUTRAL_SAMPLING[name])
    }


def _grammar(response_format: Json) -> Json:
    schema = json_schema_of(response_format)
    if schema == {"type": "object"}:
        schema = schema | {"properties": {}, "additionalProperties": True}
    return {"type": "json", "value": schema}
