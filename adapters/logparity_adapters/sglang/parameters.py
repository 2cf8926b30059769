"""OpenAI's fields, and SGLang's additions to them, as a `/generate` request."""

from collections.abc import Mapping
from typing import Any

import orjson

from logparity_adapters.common.server import json_schema_of
from logparity_contract.entries import Json
from logparity_contract.sampling import BOOKKEEPING_FIELDS, ENDING_FIELDS, IDENTITY_FIELDS, SAMPLING_FIELDS

_SAMPLING_NAMES = {
    **{name: name for name in SAMPLING_FIELDS},
    **{name: name for name in ("stop", "stop_token_ids", "ignore_eos", "logit_bias", "custom_params", "watermark")},
    **{name: name for name in ("json_schema", "regex", "ebnf", "structural_tag", "stream_interval")},
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}
_TEMPLATE_FIELDS = frozenset({"messages", "chat_template_kwargs", "continue_final_message", "add_generation_prompt"})
_PROMPT_FIELDS = _TEMPLATE_FIELDS | {"tools", "tool_choice", "reasoning_effort"}
_TRANSLATED = _SAMPLING_NAMES.keys() | ENDING_FIELDS | BOOKKEEPING_FIELDS | {"response_format", "add_special_tokens"}

# What a chat request may hold and still mean the same on `/generate`.
PLAIN_CHAT_FIELDS = frozenset(_TRANSLATED | IDENTITY_FIELDS | _TEMPLATE_FIELDS) - {"add_special_tokens"}
# And where the proxy reads the calls itself.
TOOL_CHAT_FIELDS = PLAIN_CHAT_FIELDS | _PROMPT_FIELDS | {"parallel_tool_calls"}
# Only `/generate` has these, and would act on them past our checks; some end the server.
GENERATE_FIELDS = frozenset(
    {"text", "input_embeds", "sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"}
    | {"token_ids_logprob"}
)
# These change the prompt or cut the text out of our sight, or list values in other forms.
UNFOLLOWED_FIELDS = frozenset(
    {"image_data", "video_data", "audio_data", "session_params", "positional_embed_overrides", "stop_regex"}
    | {"return_flat_raw_output_top_logprobs", "sampling_logprobs_mode", "return_sampling_mask", "beam_width"}
    | {"return_flat_raw_sampling_mask", "return_spec_tokens_details", "bidir_prefix_len", "decision_layout"}
    | {"multi_item_delimiter_indices", "token_indices_to_pool", "background"}
    | {"token_ids_logprob_rows", "return_entropy", "return_flat_raw_top_logprobs"}
)


def generate_body(fields: Mapping[str, Any], *, seeds: bool) -> Json:
    sampling = {"max_new_tokens": None} | {_SAMPLING_NAMES[n]: v for n, v in fields.items() if n in _SAMPLING_NAMES}
    if not seeds:
        sampling.pop("sampling_seed", None)
    if "response_format" in fields:
        sampling |= _grammar(fields["response_format"])
    unknown = {name: value for name, value in fields.items() if name not in _TRANSLATED | _PROMPT_FIELDS}
    return unknown | {"sampling_params": sampling}


def template_fields(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if name in _PROMPT_FIELDS}


def _grammar(response_format: Json) -> Json:
    if response_format["type"] == "structural_tag":
        return {"structural_tag": orjson.dumps(response_format).decode()}
    return {"json_schema": orjson.dumps(json_schema_of(response_format)).decode()}
