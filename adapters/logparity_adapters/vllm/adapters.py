"""Keeps the values of one model, or of one LoRA adapter, apart from those of another (V6, F6)."""

import secrets
from contextlib import aclosing, suppress

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, Unsupported

BASE_LIMIT = "the base model's values, once the server has had an adapter"
_LOADING = "/v1/load_lora_adapter"
_THIS_PROCESS = secrets.token_hex(8)


class Adapters:
    """Shared by a backend and its drivers."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self.names: set[str] = set()  # of all that were ever listed, since one that is unloaded keeps its slot
        self._are_fixed = False

    async def note(self, listings: list[Json], caller: Caller) -> None:
        listed = {listing["id"] for listing in listings if listing.get("parent")}
        self.names |= listed
        if listed:
            async with aclosing(await self._upstream.forward("GET", _LOADING, b"", caller)) as reply:
                is_missing = reply.status == 404  # where it has the route, it objects to the method
            self._are_fixed = is_missing and (self._are_fixed or await self._lists_no_loading(caller))

    async def _lists_no_loading(self, caller: Caller) -> bool:
        """A gateway can hide a route with a 404 too. vLLM's own schema is known by a field that only it has."""
        with suppress(ApiError):
            schema = await self._upstream.read("/openapi.json", None, caller)
            return b'"return_tokens_as_token_ids"' in schema and _LOADING.encode() not in schema
        return False

    def with_salt(self, body: Json, caller: Caller) -> Json:
        """The prefix cache goes by an adapter's name, so it outlives an update of the weights behind that name.

        Nothing shows that one was loaded anew past the proxy. Where that is possible, requests share no cache.
        """
        if caller.updates.count == 0 and caller.model not in self.names:
            return body
        own = caller.number if caller.model in self.names and not self._are_fixed else ""
        return body | {"cache_salt": f"{_THIS_PROCESS}.{caller.updates.count}.{own}.{body.get('cache_salt', '')}"}

    async def check_base(self, caller: Caller) -> None:
        """For the CPU build, whose index of -1 for "no adapter" picks the last one."""
        if caller.probing or caller.model in self.names:
            return
        if not self.names:
            listed = await self._upstream.get(paths.MODELS, caller)
            with expected_shape():
                await self.note(listed["data"], caller)
        if self.names and caller.model not in self.names:
            problem = "vLLM on a CPU may give its base model the values of an adapter"
            caller.miss(Unsupported(Clause.V6, problem, "Serve the base model apart from adapters", param="model"))
