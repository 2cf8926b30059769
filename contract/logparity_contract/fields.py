"""What a field says, read from a body that nothing has validated."""

from collections.abc import Collection, Mapping
from typing import Any

from logparity_contract.sampling import NEUTRAL_SAMPLING

# A field that is not listed here asks for nothing when it is null, false, zero or empty.
_NEUTRAL: Mapping[str, Any] = {
    **NEUTRAL_SAMPLING,
    **dict.fromkeys(("skip_special_tokens", "add_special_tokens", "add_generation_prompt"), True),
    **dict.fromkeys(("n", "best_of"), 1),
    "modalities": ["text"],
    "tool_choice": "auto",
}
# Under these names servers give values of tokens. TGI's are among its `parameters`.
_VALUE_FIELDS = frozenset(
    {"logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "prompt_logprob_token_ids", "n_probs"}
    | {"return_logprob", "top_logprobs_num", "token_ids_logprob", "token_ids_logprob_rows", "return_entropy"}
    | {"return_sampling_mask", "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"}
    | {"details", "decoder_input_details", "top_n_tokens", "field_probabilities"}
)


def says_something(name: str, value: Any) -> bool:
    return value not in (None, []) and (value != _NEUTRAL[name] if name in _NEUTRAL else bool(value))


def first_set(fields: Mapping[str, Any], names: Collection[str]) -> str | None:
    """The first of the fields that is among `names`, and says something."""
    return next((name for name in fields if name in names and says_something(name, fields[name])), None)


def field_for_values(fields: Mapping[str, Any]) -> str | None:
    """The first that asks for any. A count of 0 alternatives still asks for the tokens' own, except in chat."""
    if _VALUE_FIELDS.isdisjoint(fields):
        return None
    counts = ("prompt_logprobs",) if "messages" in fields else ("prompt_logprobs", "logprobs")
    zero = next((name for name in counts if fields.get(name) == 0 and fields[name] is not False), None)
    return first_set(fields, _VALUE_FIELDS) or zero
