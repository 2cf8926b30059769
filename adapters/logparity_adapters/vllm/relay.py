"""What vLLM's own routes can be left to answer, which is nearly all."""

from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.relay import ServerRelay
from logparity_adapters.common.server import UNIMPLEMENTED_FIELDS
from logparity_adapters.tokenizing.endings import continuable
from logparity_adapters.vllm.device import Device
from logparity_adapters.vllm.parts import Garbled
from logparity_contract import paths
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.fields import first_set

IGNORED_FIELDS = (UNIMPLEMENTED_FIELDS - {"suffix"}) | {"lora_path", "stop_regex"}


class VllmRelay(ServerRelay):
    ignored_fields = IGNORED_FIELDS | {"no_stop_trim"}
    checked_ids = frozenset({"prompt", "allowed_token_ids"})

    def __init__(self, upstream: Upstream) -> None:
        super().__init__(upstream)
        self.device = Device()
        # Until a probe shows otherwise
        self.reads_endings = False
        self.garbled = Garbled()

    def ignores(self, path: str, fields: Json) -> bool:
        repeats_greedy = (
            fields.get("temperature") == 0 and first_set(fields, {"n"}) and not fields.get("use_beam_search")
        )
        is_fatal = self.device.garbles_drafts and first_set(fields, {"top_k"})
        return bool(repeats_greedy or is_fatal) or super().ignores(path, fields)

    def misses(self, path: str, fields: Json) -> Clause | None:
        if path == paths.CHAT and self.garbled.refusal(fields["messages"]):
            return Clause.C6
        # Only the server can echo a message.
        return None if self.reads_endings or fields.get("echo") else super().misses(path, fields)

    def defuse(self, path: str, fields: Json) -> Json:
        if isinstance(sampling := fields.get("sampling_params"), dict):
            return fields | {"sampling_params": self.device.defuse(sampling)}
        fields = self.device.defuse(continuable(super().defuse(path, fields)))
        # An echo would also bring the prompt's values, which nobody has asked for.
        return fields | {"top_logprobs": None} if "messages" in fields and fields.get("echo") else fields
