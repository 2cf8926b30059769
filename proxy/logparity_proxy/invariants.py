"""What holds in every reply and costs little to check, so that a server that has changed is caught."""

from collections.abc import Iterable, Sequence
from math import exp

from logparity_contract.clauses import Clause
from logparity_contract.entries import NOISE, Chunk, Entry
from logparity_contract.errors import Drift, UpstreamFault, stray_token

_CONTENT = (str, list, type(None))
_MOST_MASS = 1.1  # 16-bit arithmetic passes 1
_NEGLIGIBLE = -6  # twenty such values add up to 0.05


def check_entries(entries: Iterable[Entry]) -> None:
    """V2 and V3. A value above 0, which breaks V4, is raised where it is read."""
    for entry in entries:
        top, own = entry.top, entry.logprob
        if not top or own is None:
            continue
        mass = 0.0
        for _, value in top:
            if value < _NEGLIGIBLE:
                break
            mass += exp(value)
        if mass > _MOST_MASS:
            raise Drift(Clause.V2, "The probabilities of the upstream's alternatives add up to more than 1")
        listed = top[0][1] if top[0][0] == entry.id else dict(top).get(entry.id)
        if listed is None and own > top[-1][1] + NOISE:
            raise Drift(Clause.V2, "The upstream's alternatives leave out a more likely token")
        if listed is not None and listed != own:
            raise Drift(Clause.V3, "The upstream gave one token two values")


def check_chunk(chunk: Chunk, vocabulary_size: int) -> None:
    """Adapters copy these fields from a reply without reading them, and what follows relies on their types."""
    if chunk.prompt_ids is not None and not isinstance(chunk.prompt_ids, Sequence):
        raise _misshapen("prompt")
    for token in [entry.id for entry in chunk.entries] + list(chunk.prompt_ids or ()):
        if type(token) is not int or not 0 <= token < vocabulary_size:
            raise stray_token()
    if chunk.finish is not None and not isinstance(chunk.finish, str):
        raise _misshapen("finish reason")
    if chunk.message is not None:
        calls = chunk.message.get("tool_calls") or [] if isinstance(chunk.message, dict) else None
        if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            raise _misshapen("message")
        if not isinstance(chunk.message.get("content"), _CONTENT):
            raise _misshapen("message")
    if chunk.usage and not all(
        type(chunk.usage.get(name, 0)) is int for name in ("prompt_tokens", "completion_tokens")
    ):
        raise _misshapen("usage")


def _misshapen(part: str) -> UpstreamFault:
    return UpstreamFault(f"The upstream's {part} has an unexpected shape.", is_suspicious=True)
