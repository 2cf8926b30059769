"""What SGLang says beside the entries: its `meta_info`, or the fields that its OpenAI routes make of that."""

from logparity_adapters.common.openai_replies import extra_fields
from logparity_contract.backend import Job
from logparity_contract.entries import Chunk, Json

# The proxy writes these anew.
_OUTPUT_VALUES = ("output_token_logprobs", "output_token_logprobs_length", "output_top_logprobs")
_INPUT_VALUES = ("input_token_logprobs", "input_top_logprobs")
_PROMPT_MEAN = "normalized_prompt_logprob"  # of old releases; the renderer fills it in
_VERSIONS = ("weight_version", "weight_versions", "prefill_weight_versions")


def without_values(meta: Json, job: Job) -> Json:
    """The prompt's values are raw in every release."""
    given = {name: value for name, value in meta.items() if name not in (*_OUTPUT_VALUES, *_INPUT_VALUES)}
    if _PROMPT_MEAN in given:
        given[_PROMPT_MEAN] = None
    kept = {name: meta[name] for name in _INPUT_VALUES if name in meta and job.prompt_alternatives is None}
    return given | extra_fields(given) | kept


def add_native_fields(chunk: Chunk, reply: Json, job: Job) -> None:
    """For a reply of `/generate`."""
    meta = reply["meta_info"]
    if job.fields.get("return_meta_info"):
        chunk.choice_fields["meta_info"] = without_values(meta, job)
        chunk.reply_fields = {name: reply[name] for name in reply.keys() - {"text", "output_ids", "meta_info"}}
        return
    chunk.reply_fields = {"id": meta["id"]} if "id" in meta else {}
    if not chunk.finish:
        return
    if versions := {name: meta[name] for name in _VERSIONS if name in meta}:
        chunk.reply_fields["metadata"] = versions
    if extensions := {name: meta[name] for name in _extensions(job) if meta.get(name)}:
        chunk.reply_fields["sglext"] = extensions
    if (states := meta.get("hidden_states")) is not None:
        is_last = job.fields.get("return_hidden_states") == "last"
        chunk.choice_fields["hidden_states"] = states if is_last else states[-1] if len(states) > 1 else []
    if "reasoning_tokens" in meta:
        counted = {"reasoning_tokens": meta["reasoning_tokens"], "prompt_tokens_details": None}
        chunk.usage = (
            counted | {"completion_tokens_details": {"reasoning_tokens": meta["reasoning_tokens"]}} | chunk.usage
        )


def _extensions(job: Job) -> list[str]:
    return [name for name in ("routed_experts", "cached_tokens_details") if job.fields.get(f"return_{name}")]
