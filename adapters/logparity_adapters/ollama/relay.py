"""Ollama's OpenAI routes cut a long prompt without a word, and no field forbids it. So they are the last resort."""

from logparity_adapters.common.relay import TEXT_FIELDS, VLLM_FIELDS, ServerRelay
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, VENDOR_STEERING_FIELDS
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.fields import first_set
from logparity_contract.sampling import GRAMMAR_FIELDS


class OllamaRelay(ServerRelay):
    ignored_fields = frozenset(
        ServerRelay.ignored_fields
        | (UNIMPLEMENTED_FIELDS | VENDOR_STEERING_FIELDS | TEXT_FIELDS | VLLM_FIELDS | GRAMMAR_FIELDS)
        | {"n", "echo", "logit_bias", "top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos"}
        | {"max_completion_tokens", "tool_choice", "chat_template_kwargs"}
    ) - {"response_format", "suffix"}

    def misses(self, path: str, fields: Json) -> Clause | None:
        # Only these routes can serve a suffix, or render a prompt and generate nothing.
        return None if first_set(fields, {"suffix", "_debug_render_only"}) else Clause.C6

    def has_ended(self, choice: Json, reply: Json) -> bool:
        """A rendered prompt comes with a choice that never began."""
        return "_debug_info" in reply or super().has_ended(choice, reply)
