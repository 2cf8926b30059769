"""Reads vLLM's replies, asked for with `return_token_ids` and `return_tokens_as_token_ids`."""

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache

from logparity_adapters.server import finish_reason, withheld
from logparity_contract.backend import Job
from logparity_contract.entries import Entry, Json, Piece, measured


def completion_piece(choice: Json, job: Job, prompt: Sequence[int]) -> Piece:
    piece = _ending(choice)
    ids = choice["token_ids"] or []
    if job.alternatives is None or not ids:
        piece.entries = [Entry(token) for token in ids]
    else:
        rows = map(values_by_id, choice["logprobs"]["top_logprobs"])
        piece.entries = [
            measured(token, row[token], row.items(), job.alternatives) for token, row in zip(ids, rows, strict=True)
        ]
    if job.prompt_alternatives is not None:
        piece.prompt_entries = prompt_entries(choice["prompt_logprobs"], prompt, job.prompt_alternatives)
    return piece


def chat_piece(reply: Json, choice: Json, job: Job) -> Piece:
    piece = _ending(choice)
    piece.message = choice["message"] if "message" in choice else choice["delta"]
    piece.prompt_ids = reply.get("prompt_token_ids")
    ids = choice.get("token_ids")
    if ids is None and piece.finish:
        raise withheld()
    if job.alternatives is None or not ids:
        piece.entries = [Entry(token) for token in ids or ()]
    else:
        listed = zip(ids, choice["logprobs"]["content"], strict=True)
        piece.entries = [_chat_entry(token, entry, job.alternatives) for token, entry in listed]
    if job.prompt_alternatives is not None:
        piece.prompt_entries = prompt_entries(
            reply["prompt_logprobs"], reply["prompt_token_ids"], job.prompt_alternatives
        )
    return piece


def _ending(choice: Json) -> Piece:
    finish = finish_reason(choice)
    # `stop_reason` is the stop string, a stop token's id, or null for the model's own end token.
    by_token = finish in ("stop", "tool_calls") and not isinstance(choice.get("stop_reason"), str)
    return Piece(finish=finish, end_token=by_token)


def _chat_entry(token: int, entry: Json, alternatives: int) -> Entry:
    """Chat lists the picked token and then the best others.

    If the pick is the least of them, it may have displaced a better token, so only the others are certain.
    """
    values = {_id_of(other["token"]): other["logprob"] for other in entry["top_logprobs"]}
    if values and (own := values.pop(token)) >= min(values.values(), default=0.0):
        values[token] = own
    return measured(token, entry["logprob"], values.items(), alternatives)


def prompt_entries(rows: Sequence[Json | None], tokens: Sequence[int], alternatives: int) -> list[Entry]:
    entries = [Entry(tokens[0])]
    for token, row in zip(tokens[1:], rows[1:], strict=True):
        if row is None:
            raise ValueError("a prompt position has no values")
        own = row[str(token)]
        values = ((int(other), value["logprob"]) for other, value in row.items())
        entries.append(measured(token, own["logprob"], values, alternatives))
        entries[-1].rank = own.get("rank")
    return entries


def values_by_id(row: Json) -> dict[int, float]:
    return {_id_of(name): value for name, value in row.items()}


def entries_from_logits(tokens: Sequence[int], logits: dict[int, float], alternatives: int) -> list[Entry]:
    """`logits` must cover the whole vocabulary."""
    peak = max(logits.values())
    total = peak + math.log(math.fsum(math.exp(logit - peak) for logit in logits.values()))
    top = [(other, logits[other] - total) for other in heapq.nlargest(alternatives, logits, key=logits.__getitem__)]
    return [measured(token, logits[token] - total, top, alternatives) for token in tokens]


@lru_cache(2**16)
def _id_of(name: str) -> int:
    prefix, _, number = name.partition(":")
    if prefix != "token_id":
        raise ValueError("a token is not given by its id")
    return int(number)
