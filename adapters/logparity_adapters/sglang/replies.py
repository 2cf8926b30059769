"""Reads SGLang's `meta_info`, whose entries are `[logprob, id, text]`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Alternatives, Chunk, Entry, Json, clean_value, measured
from logparity_contract.errors import ApiError, Unsupported, UpstreamFault, other_prompt
from logparity_contract.vocabulary import Vocabulary

_ROUNDING = 0.02  # of a running sum over a whole batch, in float32


class OutputReader:
    """Takes the new tokens from each message, whether a stream repeats what it has sent or not."""

    def __init__(self, alternatives: int | None, is_end: Callable[[int, str], bool], *, shows_aborts: bool) -> None:
        self._shows_aborts = shows_aborts
        self._alternatives = alternatives
        self._is_end = is_end
        self._ids: list[int] = []

    def worth_parsing(self, batch: list[bytes]) -> list[bytes]:
        """An event of a cumulative stream holds all before it, except the times that only the first one states."""
        return batch[-1:] if self._ids else batch[:1] + batch[1:][-1:]

    def read(self, meta: Json) -> Chunk:
        # A busy server's lists have grown beyond this length by the time that it writes the event.
        meta = {"output_token_logprobs": []} | meta if _is_aborted(meta["finish_reason"]) else meta
        length = meta.get("output_token_logprobs_length", len(meta["output_token_logprobs"]))
        rows, tops = meta["output_token_logprobs"][:length], (meta.get("output_top_logprobs") or [])[:length]
        new = length - len(self._ids)
        if not 0 <= new <= len(rows):
            raise UpstreamFault("The upstream's stream skipped tokens.")
        chunk = Chunk(_last_entries(rows, tops, new, self._alternatives))
        self._ids += [entry.id for entry in chunk.entries]
        if self._shows_aborts and _is_aborted(meta["finish_reason"]):
            return replace(chunk, finish="abort")
        chunk.finish, matched = _ending(meta["finish_reason"])
        if chunk.finish:
            # Old releases jump through a grammar, and tokenize what came before anew.
            if len(self._ids) != meta["completion_tokens"] or self._ids[-len(rows) :] != [row[1] for row in rows]:
                raise Unsupported(
                    Clause.T3,
                    "The server changed tokens that it had sent",
                    "Launch SGLang with jump-forward decoding off",
                )
            # The length limit is checked first, so it hides an end token in the last place.
            chunk.end_token = isinstance(matched, int) or self._is_end(self._ids[-1], chunk.finish)
            chunk.finish = "stop" if chunk.end_token else chunk.finish
            chunk.choice_fields = {"matched_stop": matched}
            if meta.get("cached_tokens"):
                chunk.usage = {"prompt_tokens_details": {"cached_tokens": meta["cached_tokens"]}}
        return chunk


def input_entries(meta: Json, tokens: Sequence[int], alternatives: int, vocabulary_size: int) -> list[Entry]:
    """Entries for `tokens`, which end the input. What comes before them differs by release."""
    if not tokens:
        return []
    rows = list(meta["input_token_logprobs"])
    for at, token in enumerate(tokens, -len(tokens)):
        # The server takes the vocabulary's last id for an image's placeholder, and names it 0.
        if rows[at][1] == 0 and token == vocabulary_size - 1:
            rows[at] = [rows[at][0], token]
        if rows[at][1] != token:
            raise UpstreamFault("The upstream scored other tokens than it was given.")
    return _last_entries(rows, meta.get("input_top_logprobs"), len(tokens), alternatives)


def has_own_scores(meta: Json) -> bool:
    """Old releases cut a whole prompt's values from the wrong place in a batch, but state their mean rightly."""
    values = [row[0] for row in meta["input_token_logprobs"][1:]]
    if len(values) != meta["prompt_tokens"] - 1:
        return False
    mean = meta.get("normalized_prompt_logprob")
    return mean is None or math.isclose(math.fsum(values), mean * len(values), rel_tol=1e-5, abs_tol=_ROUNDING)


def chosen_in(row: Sequence[Any], chosen: Sequence[int]) -> Alternatives:
    values = {token: clean_value(value) for value, token, _ in row}
    return Alternatives.of([(token, value) for token in chosen if (value := values[token]) is not None])


def check_prompt(meta: Json, ids: Sequence[int]) -> None:
    """With `--allow-auto-truncate` only this count shows a cut."""
    if (read := meta.get("prompt_tokens", len(ids))) != len(ids) and not _is_aborted(meta.get("finish_reason")):
        _ending(meta.get("finish_reason"))  # a request that it rejects, as for its grammar, counts one token
        raise other_prompt(read, len(ids))


def note_weights(meta: Json, caller: Caller) -> None:
    caller.saw_weights(meta.get("weight_version"))
    for span in meta.get("weight_versions") or ():
        caller.saw_weights(span["version"])


def entries_by_spelling(content: Sequence[Json], vocabulary: Vocabulary) -> list[Entry]:
    """Ids for a chat reply that has only each token decoded alone, which loses fragments and dummy spaces."""
    entries = []
    for listed in content:
        token = vocabulary.find(listed["token"].encode())
        if token is None or "\ufffd" in listed["token"] or vocabulary.dummy_space:
            raise Unsupported(
                Clause.T1, "This release's chat route does not identify its tokens", "Use SGLang 0.5.16 or later"
            )
        entries.append(Entry(token))
    return entries


def _last_entries(rows: Sequence[Any], tops: Any, count: int, alternatives: int | None) -> list[Entry]:
    if not count:
        return []
    if alternatives is None:
        return [Entry(row[1]) for row in rows[-count:]]
    if alternatives and len(tops) != len(rows):
        raise ValueError("values and alternatives differ in number")
    lists = tops[-count:] if alternatives else [()] * count
    return [
        measured(row[1], row[0], ((other[1], other[0]) for other in top), alternatives)
        for row, top in zip(rows[-count:], lists, strict=True)
    ]


def _is_aborted(reason: Json | str | None) -> bool:
    """On request, as trainers do before a weight update. An abort with a status is an error."""
    return isinstance(reason, dict) and reason["type"] == "abort" and not reason.get("status_code")


def _ending(reason: Json | str | None) -> tuple[str | None, int | str | None]:
    """The finish reason, and the token or string that was matched. Old releases write both in one string."""
    if reason in (None, "None"):
        return None, None
    if isinstance(reason, str):
        kind, _, matched = reason.partition(": ")
        meanings: dict[str, Json] = {
            "FINISH_LENGTH": {"type": "length"},
            "FINISH_MATCHED_STR": {"type": "stop", "matched": matched},
            "FINISH_MATCHED_TOKEN": {"type": "stop", "matched": int(matched) if matched.isdigit() else None},
        }
        reason = meanings.get(kind, {"type": "abort"})
    assert reason is not None
    if reason["type"] in ("stop", "length", "tool_calls"):
        return reason["type"], reason.get("matched")
    message = str(reason.get("message") or "The upstream gave up on this request before it was complete.")
    raise ApiError(400, message) if reason.get("status_code") == 400 else UpstreamFault(message)
