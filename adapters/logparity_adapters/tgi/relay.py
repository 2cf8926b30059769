"""What TGI's own OpenAI routes can be left to answer."""

from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.relay import TEXT_FIELDS, VLLM_FIELDS, ServerRelay
from logparity_adapters.tgi import parameters
from logparity_contract import paths
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.fields import first_set
from logparity_contract.sampling import NEUTRAL_SAMPLING, PENALTY_FIELDS

_ONLY_IN_CHAT = frozenset({"response_format"})


class TgiRelay(ServerRelay):
    ends_streams_with_done = False  # 2.0.4 does not

    def __init__(self, upstream: Upstream, ignored: frozenset[str]) -> None:
        super().__init__(upstream)
        self.ignored_fields |= ignored | TEXT_FIELDS | VLLM_FIELDS | {"n", "echo", "logit_bias"}
        self.ends_streamed_completions = False  # whether their last event has a finish reason

    def ignores(self, path: str, fields: Json) -> bool:
        if super().ignores(path, fields) or not _is_translatable(fields):
            return True
        if path == paths.CHAT:
            return False
        has_ids = isinstance(fields.get("prompt"), list) and not all(isinstance(item, str) for item in fields["prompt"])
        is_endless = bool(fields.get("stream")) and not self.ends_streamed_completions
        return has_ids or is_endless or first_set(fields, _ONLY_IN_CHAT) is not None

    def misses(self, path: str, fields: Json) -> Clause | None:
        """It has no presence penalty, and takes the field for another."""
        return super().misses(path, fields) or (Clause.F5 if first_set(fields, PENALTY_FIELDS) else None)

    def defuse(self, path: str, fields: Json) -> Json:
        if path not in self.routes:
            return fields
        given = {name: value for name, value in super().defuse(path, fields).items() if value is not None}
        return parameters.chat_body(given)


def _is_translatable(fields: Json) -> bool:
    numbers = (fields.get(name) for name in (*NEUTRAL_SAMPLING, "seed"))
    if not all(number is None or (type(number) in (int, float) and abs(number) < 2**64) for number in numbers):
        return False
    match fields.get("response_format"):
        case None | {"type": "json_object"} | {"type": "json_schema", "json_schema": {"schema": dict()}}:
            return True
    return False
