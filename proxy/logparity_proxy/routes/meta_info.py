"""SGLang's `meta_info`, whose entries are rows of `[logprob, id, text]`."""

from collections.abc import Callable, Sequence
from typing import Any

from logparity_contract.entries import Entry, Json
from logparity_proxy.web import pieces

_ENTRIES_AT_ONCE = 256


class Rows:
    """`spell` gives a token's text, or None where none was asked for."""

    def __init__(self, spell: Callable[[int], str | None]) -> None:
        self._spell = spell

    def of_side(self, side: str, entries: Sequence[Entry], *, has_alternatives: bool) -> Json:
        """`side` is input or output."""
        fields = {f"{side}_token_logprobs": pieces.array_of(entries, self._own, 16 * _ENTRIES_AT_ONCE)}
        if side == "output":
            fields["output_token_logprobs_length"] = len(entries)
        if has_alternatives:
            fields[f"{side}_top_logprobs"] = self.lists(entries)
        return fields

    def lists(self, entries: Sequence[Entry]) -> Any:
        return pieces.array_of(entries, self._alternatives, _ENTRIES_AT_ONCE)

    def _own(self, entries: Sequence[Entry]) -> list[Any]:
        return [[entry.logprob, entry.id, self._spell(entry.id)] for entry in entries]

    def _alternatives(self, entries: Sequence[Entry]) -> list[Any]:
        return [[[value, token, self._spell(token)] for token, value in entry.top] or None for entry in entries]
