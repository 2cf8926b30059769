"""llama.cpp's own routes with `n_probs`. A reply leaves only if each token has an entry of its own."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson

from logparity_adapters.client.reading import cut_short, expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_contract import paths
from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.sampling import View
from logparity_contract.vocabulary import Vocabulary

ROUTES = frozenset({"/completion", paths.SHORT_COMPLETIONS, "/infill"})
_ENTRIES = "completion_probabilities"
_PARSED_SIZE = 8  # bytes of memory for each byte of JSON
_REMEDY = f"Use {paths.COMPLETIONS}, where the proxy can measure what is missing"


async def checked(
    upstream: Upstream, path: str, body: Json, model: Model, caller: Caller
) -> AsyncGenerator[bytes, None]:
    if model.profile.logprobs.views != (View(),):
        raise Unsupported(Clause.V1, "This build's values change with its samplers", _REMEDY, param="n_probs")
    if body.get("response_fields"):
        problem = "The entries cannot be checked without the rest of the reply"
        raise Unsupported(Clause.F1, problem, "Leave it out", param="response_fields")
    # Only a stream lists the tokens at a stop string.
    async with aclosing(_events(upstream, path, body | {"stream": True}, model.vocabulary, caller)) as events:
        if body.get("stream"):
            async for event in events:
                yield orjson.dumps(event)
            return
        sent = []
        async for event in events:
            await caller.memory.use(_PARSED_SIZE * len(orjson.dumps(event)))
            sent.append(event)
    yield await offload(size_of_entries(len(sent), 1), _joined, sent, bool(body.get("return_tokens")))


async def _events(
    upstream: Upstream, path: str, body: Json, vocabulary: Vocabulary, caller: Caller
) -> AsyncGenerator[Json, None]:
    listed: Counter[int] = Counter()
    unfinished = {0}
    async with aclosing(upstream.documents(path, body, caller)) as events:
        async for event in events:
            with expected_shape():
                index = event.get("index", 0)
                listed[index] += _respell(event.get(_ENTRIES) or [], vocabulary)
                if listed[index] != event["tokens_predicted"]:
                    raise _left_out()
                unfinished = unfinished - {index} if event["stop"] else unfinished | {index}
            yield event
    if unfinished:
        raise cut_short()


@expected_shape()
def _joined(events: list[Json], shows_ids: bool) -> bytes:
    results = []
    for last in sorted((event for event in events if event["stop"]), key=lambda event: event.get("index", 0)):
        own = [event for event in events if event.get("index") == last.get("index")]
        entries = [entry for event in own for entry in event.get(_ENTRIES) or ()]
        ids = [entry["id"] for entry in entries] if shows_ids else []
        results.append(last | {"content": "".join(event["content"] for event in own), "tokens": ids, _ENTRIES: entries})
    return orjson.dumps(results if len(results) > 1 else results[0])


def _respell(entries: list[Json], vocabulary: Vocabulary) -> int:
    """An entry has the text that was released with it, which need not be its token's (T1). Returns their number."""
    for entry in entries:
        if not (entry.get("top_logprobs") or entry.get("top_probs")):  # a draft has only a placeholder
            raise _left_out()
        own = vocabulary.own_bytes(entry["id"]) or b""
        entry |= {"token": own.decode(errors="ignore"), "bytes": list(own)}
    return len(entries)


def _left_out() -> Unsupported:
    problem = "The server gave no value for some tokens, as happens with pieces of a character and with drafts"
    return Unsupported(Clause.V3, problem, _REMEDY, param="n_probs")
