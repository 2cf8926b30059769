"""Reads vLLM's replies, asked for with `return_token_ids` and `return_tokens_as_token_ids`."""

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from logparity_adapters.common.openai_replies import finish_reason, withheld
from logparity_adapters.vllm.chat_parser import ChatEntry, ChatLogprobs
from logparity_contract.backend import Job
from logparity_contract.entries import Chunk, Entry, Json, clean_value, measured, measured_from_columns


def completion_chunk(choice: Json, job: Job, prompt: Sequence[int], end_tokens: Collection[int]) -> Chunk:
    chunk = _ending(choice, job, end_tokens)
    ids = choice["token_ids"] or []
    if job.alternatives is None or not ids:
        chunk.entries = [Entry(token) for token in ids]
    elif job.alternatives == 0:
        listed = zip(ids, choice["logprobs"]["top_logprobs"], strict=True)
        chunk.entries = [Entry(token, clean_value(row[f"token_id:{token}"])) for token, row in listed]
    else:
        rows = map(values_by_id, choice["logprobs"]["top_logprobs"])
        chunk.entries = [
            measured(token, row[token], row.items(), job.alternatives) for token, row in zip(ids, rows, strict=True)
        ]
    if job.prompt_alternatives is not None:
        chunk.prompt_entries = prompt_entries(choice["prompt_logprobs"], prompt, job.prompt_alternatives)
    return chunk


def chat_chunk(reply: Json, choice: Json, job: Job, end_tokens: Collection[int]) -> Chunk:
    chunk = _ending(choice, job, end_tokens)
    chunk.message = choice["message"] if "message" in choice else choice["delta"]
    chunk.prompt_ids = reply.get("prompt_token_ids")
    ids = choice.get("token_ids")
    if ids is None and chunk.finish:
        raise withheld()
    if job.alternatives is None or not ids:
        chunk.entries = [Entry(token) for token in ids or ()]
    else:
        listed = zip(ids, _chat_entries(choice["logprobs"]), strict=True)
        chunk.entries = [_chat_entry(token, entry, job.alternatives) for token, entry in listed]
    if job.prompt_alternatives is not None:
        chunk.prompt_entries = prompt_entries(
            reply["prompt_logprobs"], reply["prompt_token_ids"], job.prompt_alternatives
        )
    return chunk


def _chat_entries(logprobs: ChatLogprobs | Json) -> Iterable[ChatEntry]:
    if isinstance(logprobs, ChatLogprobs):
        return logprobs.content
    if isinstance(logprobs["content"], list):
        return msgspec.convert(logprobs, ChatLogprobs).content
    return (msgspec.convert(row, ChatEntry) for row in logprobs["content"])


def _ending(choice: Json, job: Job, end_tokens: Collection[int]) -> Chunk:
    """`stop_reason` is the stop string, a stop token's id, or null. `tool_calls` may stand for the token limit too."""
    finish, reason = finish_reason(choice), choice.get("stop_reason")
    if finish is None or not (ids := choice.get("token_ids")):
        return Chunk(finish=finish)
    is_own_end = (finish == "stop" and reason is None) or ids[-1] in job.ending_tokens(end_tokens)
    return Chunk(finish=finish, end_token=is_own_end or ids[-1] == reason)


def _chat_entry(token: int, entry: ChatEntry, alternatives: int) -> Entry:
    """Chat lists the picked token and then the best others.

    If the pick is the least of them, it may have displaced a better token, so only the others are certain.
    """
    ids = [_ID_OF[other.token] for other in entry.top_logprobs]
    values: list[Any] = [other.logprob for other in entry.top_logprobs]
    if ids and ids[0] != token:
        raise ValueError("the picked token does not lead the list")
    is_best = not ids or values[0] >= (values[1] if len(values) > 1 else 0)
    if is_best:
        return measured_from_columns(token, entry.logprob, ids, values, alternatives)
    listed = sorted(zip(ids, values, strict=True), key=itemgetter(1), reverse=True)
    if listed[-1][0] == token:  # the sort is stable, so the pick ends last only if it is the least
        listed.pop()
    return measured(token, entry.logprob, listed, alternatives)


def prompt_entries(rows: Sequence[Json], tokens: Sequence[int], alternatives: int) -> list[Entry]:
    return [Entry(tokens[0]), *entries_at(range(1, len(tokens)), rows, tokens, alternatives)]


def entries_at(positions: Iterable[int], rows: Sequence[Json], tokens: Sequence[int], alternatives: int) -> list[Entry]:
    if len(rows) != len(tokens):
        raise ValueError("the prompt's values and tokens differ in number")
    entries = []
    for position in positions:
        row, token = rows[position], tokens[position]
        own = row[str(token)]
        values = ((int(other), value["logprob"]) for other, value in row.items())
        entries.append(measured(token, own["logprob"], values, alternatives))
        entries[-1].rank = own.get("rank")
    return entries


def values_by_id(row: Json) -> dict[int, float]:
    return {_ID_OF[name]: value for name, value in row.items()}


def entries_from_logits(tokens: Sequence[int], logits: dict[int, float], alternatives: int) -> list[Entry]:
    """`logits` must cover the whole vocabulary."""
    peak = max(logits.values())
    total = peak + math.log(math.fsum(math.exp(logit - peak) for logit in logits.values()))
    top = [(other, logits[other] - total) for other in heapq.nlargest(alternatives, logits, key=logits.__getitem__)]
    return [measured(token, logits[token] - total, top, alternatives) for token in tokens]


class _Ids(dict[str, int]):
    """Kept, because a long reply names thousands of tokens."""

    def __missing__(self, name: str) -> int:
        prefix, _, number = name.partition(":")
        if prefix != "token_id":
            raise ValueError("a token is not given by its id")
        if len(self) >= _MOST_IDS_KEPT:
            self.clear()
        token = self[name] = int(number)
        return token


_MOST_IDS_KEPT = 2**16
_ID_OF = _Ids()
