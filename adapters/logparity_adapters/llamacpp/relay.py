"""What llama.cpp's own routes can be left to answer."""

from collections.abc import AsyncGenerator

from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.relay import TEXT_FIELDS, VLLM_FIELDS, ServerRelay
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS, VENDOR_STEERING_FIELDS
from logparity_adapters.llamacpp import native, parameters
from logparity_adapters.llamacpp.launch import Launch
from logparity_contract import paths
from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.sampling import GRAMMAR_FIELDS, TOOL_FIELDS, Mode

_IGNORED_FIELDS = (
    UNIMPLEMENTED_FIELDS | VENDOR_STEERING_FIELDS | (GRAMMAR_FIELDS - {"response_format", "json_schema", "grammar"})
)
_REPAIRED_FIELDS = ServerRelay.ignored_fields | TEXT_FIELDS | VLLM_FIELDS | {"min_tokens", "reasoning_effort"}


def ignored_fields(props: Json) -> frozenset[str]:
    has_tools = props.get("chat_template_caps", {}).get("supports_tool_calls") is not False
    return _IGNORED_FIELDS if has_tools else _IGNORED_FIELDS | TOOL_FIELDS


class LlamacppRelay(ServerRelay):
    routes = ServerRelay.routes | {paths.SHORT_COMPLETIONS, paths.SHORT_EMBEDDINGS}
    checked_ids = frozenset({"prompt"})

    def __init__(self, upstream: Upstream) -> None:
        super().__init__(upstream)
        self.launch = Launch()
        self._slots = 1

    def note_props(self, props: Json) -> None:
        self.ignored_fields = ignored_fields(props) | _REPAIRED_FIELDS
        self._slots = int(props.get("total_slots", 1))

    def ignores(self, path: str, fields: Json) -> bool:
        if isinstance(fields.get("n"), int) and fields["n"] > self._slots:
            return True
        if path == paths.COMPLETIONS and fields.get("echo"):
            return True
        if fields.get("tools") and fields.get("ignore_eos", self.launch.ignores_ends):
            return True  # its grammar for calls would end the reply after one
        return isinstance(fields.get("tool_choice"), dict) or super().ignores(path, fields)

    def defuse(self, path: str, fields: Json) -> Json:
        if fields.get("n_cache_reuse"):
            problem = "n_cache_reuse leaves shifted entries in the cache, which would give other requests wrong values"
            raise Unsupported(Clause.V6, problem, "Leave it out", param="n_cache_reuse")
        fields = super().defuse(path, fields) | {"n_cache_reuse": 0}
        self.launch.check_grammar(self.launch.said_in(fields), on_chat_route=path == paths.CHAT)
        fields = fields if self.launch.guards_grammars else self.launch.let_grammar_end(fields)
        if fields.get("repetition_penalty") is not None:
            fields = {"repeat_penalty": fields.pop("repetition_penalty")} | fields
        return fields | {"top_k": 0} if fields.get("top_k") == -1 else fields

    def in_common_terms(self, path: str, fields: Json) -> Json:
        return parameters.in_common_terms(fields)

    def mode_on(self, path: str, fields: Json) -> Mode | None:
        if path not in native.ROUTES:
            return None
        return "sampling" if fields.get("post_sampling_probs") else "raw"

    def with_values(self, path: str, fields: Json, model: Model, caller: Caller) -> AsyncGenerator[bytes, None]:
        body = self.defuse(path, fields) | parameters.EXACT | self.launch.uncached
        return native.checked(self.upstream, path, body, model, caller)
