"""What adapters for servers with OpenAI's routes share."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, ClassVar

from logparity_adapters.client.large import parse_any_size
from logparity_adapters.client.reading import expected_shape, is_objection
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.relay import UnknownRelay
from logparity_adapters.options import ServerOptions
from logparity_contract import paths
from logparity_contract.backend import Backend, ModelInfo
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, InvalidRequest
from logparity_contract.sampling import BOOKKEEPING_FIELDS, PENALTY_FIELDS

# OpenAI's fields that change a reply, and that none of these servers acts on.
UNIMPLEMENTED_FIELDS = frozenset(
    {"audio", "modalities", "web_search_options", "verbosity", "functions", "function_call", "suffix"}
)
# vLLM's and SGLang's additions that steer generation, where a server has nothing like them.
VENDOR_STEERING_FIELDS = frozenset({"allowed_token_ids", "bad_words", "stop_regex", "lora_path", "chat_template"})
# A chat request with only these is read alike by every release, under any flags.
PLAIN_CHAT_FIELDS = BOOKKEEPING_FIELDS | {
    *("messages", "max_tokens", "temperature", "top_p", "stop", "seed", *PENALTY_FIELDS),
    *("tools", "parallel_tool_calls", "response_format", "reasoning_effort", "chat_template_kwargs"),
}


class ServerBackend(Backend):
    own_route: ClassVar[str | None] = None  # one of those that the adapter cannot do without

    def __init__(self, upstream: Upstream, options: ServerOptions) -> None:
        self.upstream = upstream
        self.options = options
        self.relay = UnknownRelay(upstream)

    async def obstacle(self, caller: Caller) -> str | None:
        """Why this adapter cannot drive the server, as behind a router or an ingress. The generic one then does."""
        if self.own_route is not None and await self.optional(self.own_route, None, caller) is None:
            return f"The upstream does not expose {self.own_route}."
        return None

    async def optional(self, path: str, body: Json | None, caller: Caller) -> Any:
        """The reply of a route outside `/v1`, or None where something in between bars it."""
        try:
            return await (self.upstream.get(path, caller) if body is None else self.upstream.post(path, body, caller))
        except ApiError as error:
            if error.status == 403 or (is_objection(error) and not error.is_suspicious):
                return None
            raise

    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        """llama.cpp lists a model's further names, also where the generic adapter drives it."""
        return next((info for info in served if name in (info.name, *(info.listing.get("aliases") or ()))), None)

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        listed = await self.upstream.get(paths.MODELS, caller)
        with expected_shape():
            first_name_of_root: dict[str, str] = {}
            bases = {
                listing["id"]: first_name_of_root.setdefault(listing.get("root") or listing["id"], listing["id"])
                for listing in listed["data"]
            }
            return [
                ModelInfo(listing["id"], bases.get(listing.get("parent"), bases[listing["id"]]), listing)
                for listing in listed["data"]
            ]

    async def forward(self, path: str, body: bytes, caller: Caller) -> bytes | bytearray:
        reply = await self.upstream.read(path, body, caller)
        await parse_any_size(reply, caller)
        return reply

    def forward_stream(self, path: str, body: bytes, caller: Caller) -> AsyncGenerator[list[bytes], None]:
        return self.upstream.events(path, body, caller, ends_with_done=False)

    def tokenizer_sources(self, *reported: str | None) -> list[str]:
        return [self.options.tokenizer] if self.options.tokenizer else [source for source in reported if source]


def json_schema_of(response_format: Json) -> Json:
    if response_format["type"] not in ("json_schema", "json_object"):
        raise InvalidRequest("response_format", "`type` must be text, json_object or json_schema")
    schema: Json = response_format["json_schema"]["schema"] if response_format["type"] == "json_schema" else {}
    return schema or {"type": "object"}
