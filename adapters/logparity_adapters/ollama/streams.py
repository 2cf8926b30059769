"""Reads Ollama's replies to their end, whether or not anyone still wants them.

Its own engine can hang for good, for every client, when one leaves in mid-reply and another request is waiting.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from logparity_adapters.client.reading import cut_short, expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_contract.backend import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported

# A longer reply is given up after all, or a caller who has left could hold the server for minutes.
_LINGER_SECONDS = 10
REPEAT_LIMIT = 30
_readers: set[asyncio.Task[None]] = set()


async def documents(upstream: Upstream, path: str, body: Json, caller: Caller) -> AsyncGenerator[Json, None]:
    arrivals: asyncio.Queue[Json | Exception | None] = asyncio.Queue()

    async def read() -> None:
        try:
            async with aclosing(_checked(upstream, path, body, caller)) as stream:
                async for document in stream:
                    arrivals.put_nowait(document)
        except Exception as error:
            arrivals.put_nowait(error)
        arrivals.put_nowait(None)

    reader = asyncio.create_task(read())
    _readers.add(reader)
    reader.add_done_callback(_readers.discard)
    try:
        while (arrival := await arrivals.get()) is not None:
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival
    finally:
        if not reader.done():
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, reader.cancel)


async def _checked(upstream: Upstream, path: str, body: Json, caller: Caller) -> AsyncGenerator[Json, None]:
    """At its limit on repeats the server ends a reply in good order, but without a last document."""
    body, count = body | {"model": caller.model}, 0
    document: Json = {}
    if body.get("stream") is False:
        document, count = await upstream.post(path, body, caller), REPEAT_LIMIT
        with expected_shape():
            if document["done"]:
                yield document
    else:
        async with aclosing(upstream.documents(path, body, caller, by_line=True)) as stream:
            async for document in stream:
                count += 1
                yield document
    with expected_shape():
        if not document.get("done") and count >= REPEAT_LIMIT:
            problem = f"The backend gave up at its repeat limit, of {REPEAT_LIMIT} equal tokens in a row"
            raise Unsupported(Clause.F1, problem, "Lower max_tokens, or add a penalty or a stop string")
        if not document.get("done") or document["done_reason"] not in ("stop", "length"):
            raise cut_short()
