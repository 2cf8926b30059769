"""Reads a JSONL file of rollouts: token ids, with the logprobs that a sampler reported for them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from logparity._errors import CommandError
from logparity._files.reading import Row, bounded_lines, folded, json_rows, open_text, peek_at_json
from logparity_contract.entries import Json
from logparity_contract.requests import is_id_list

_LONGEST_LINE = 2**25
_SAMPLE_VERSION = 1
_ROUNDING = 1e-3  # by which a logprob may lie above 0
_LOWEST = -1e30  # so that sums stay finite
# Our name first, then those of trainers and servers.
_PROMPT = ("prompt_token_ids", "prompt_ids")
_TOKENS = ("token_ids", "completion_token_ids", "completion_ids", "output_ids", "response_ids")
_VALUES = ("logprobs", "token_logprobs", "rollout_log_probs")
# A 0 in one of these is a token that was not sampled, such as a tool's output; in the others it is padding.
_MASKS = ("loss_mask", "loss_masks", "response_mask", "completion_mask", "action_mask", "env_mask", "tool_mask", "mask")
_OF_A_SAMPLE = ("trajectory", "sample", "reason", "reward", "complete")
_PADDING_MASKS = ("attention_mask", "prompt_mask")


@dataclass(frozen=True, slots=True)
class Rollout:
    line: int
    ids: list[int]  # the prompt's, then those that were sampled
    values: list[float | None]  # for the sampled ones
    masked: int  # how many of those have none because of a mask
    unknown_masks: list[str]
    about: Json  # of a trajectory's sample, what the page says of it

    @property
    def first(self) -> int:
        return len(self.ids) - len(self.values)


def read_rollouts(path: Path, encoding: str | None) -> Iterator[Rollout]:
    with open_text(path, encoding) as file:
        _, lines = peek_at_json(bounded_lines(file, path, _LONGEST_LINE), path)
        yield from rollouts_in(json_rows(lines), str(path))


def rollouts_in(rows: Iterable[Row], source: str) -> Iterator[Rollout]:
    for row in rows:
        try:
            if row.fields is None or row.problem:
                raise ValueError(row.problem)
            found = [_rollout(row.line, _with_prompt_apart(fields)) for fields in _each_choice(row.fields)]
        except ValueError as error:
            raise CommandError(f"{source}, line {row.line}: {error}.") from None
        yield from found


def _each_choice(fields: Json) -> list[Json]:
    """A row may be a whole reply, as `return_token_ids` gives it."""
    choices = fields.get("choices")
    if not (choices and isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)):
        return [fields]
    return [fields | {name: value for name, value in choice.items() if value is not None} for choice in choices]


def _with_prompt_apart(fields: Json) -> Json:
    """A trajectory's sample has one list of ids, whose prompt ends where its mask first has a 1."""
    if "trajectory" not in fields or not set(map(folded, _PROMPT)).isdisjoint(map(folded, fields)):
        return fields
    if fields.get("version", _SAMPLE_VERSION) != _SAMPLE_VERSION:
        raise ValueError(f"it has another `version` than {_SAMPLE_VERSION}, which this release reads")
    ids, (_, mask), (name, values) = _ids(fields, ("token_ids",)), _field(fields, ("mask",)), _field(fields, _VALUES)
    if not (isinstance(mask, list) and isinstance(values, list) and len(ids) == len(mask) == len(values)):
        raise ValueError(f"its `token_ids`, `mask` and `{name}` are not lists of one length")
    first = mask.index(1) if 1 in mask else len(mask)
    return fields | {_PROMPT[0]: ids[:first], "token_ids": ids[first:], name: values[first:]}


def _rollout(line: int, fields: Json) -> Rollout:
    prompt, tokens = _ids(fields, _PROMPT), _ids(fields, _TOKENS)
    if not prompt:
        raise ValueError("its prompt has no token, so nothing predicts the first one that was sampled")
    name, values = _field(fields, _VALUES)
    if isinstance(values, dict):  # a reply's own shapes
        values = values.get("token_logprobs") or values.get("content") or []
    if not isinstance(values, list):
        raise ValueError(f"its `{name}` is not a list")
    if len(values) != len(tokens):
        raise ValueError(f"it has {len(tokens)} sampled tokens and {len(values)} logprobs")
    is_there = _all_masks(fields, _PADDING_MASKS, len(prompt), len(tokens))
    is_sampled = _all_masks(fields, _MASKS, len(prompt), len(tokens))[len(prompt) :]
    if not any(is_there[: len(prompt)]):
        raise ValueError("its whole prompt is masked as padding")
    places = list(compress(range(len(tokens)), is_there[len(prompt) :]))
    known = set(map(folded, (*_MASKS, *_PADDING_MASKS)))
    return Rollout(
        line,
        list(compress(prompt + tokens, is_there)),
        [_value(values[at], f"{name}[{at}]") if is_sampled[at] else None for at in places],
        masked=sum(not is_sampled[at] for at in places),
        unknown_masks=[key for key in fields if "mask" in folded(key) and folded(key) not in known],
        about={name: fields.get(name) for name in _OF_A_SAMPLE} if "trajectory" in fields else {},
    )


def _all_masks(fields: Json, names: tuple[str, ...], prompt_length: int, sampled: int) -> list[bool]:
    """For the prompt and the rest. A mask may cover both, or the one that its name says."""
    kept = [True] * (prompt_length + sampled)
    for name, mask in fields.items():
        if folded(name) not in map(folded, names) or mask is None:
            continue
        if not isinstance(mask, list) or not all(value in (0, 1) for value in mask):
            raise ValueError(f"its `{name}` is not a list of 0 and 1")
        start, own = (0, prompt_length) if folded(name) == "prompt mask" else (prompt_length, sampled)
        if len(mask) not in (own, len(kept)):
            raise ValueError(f"its `{name}` has {len(mask)} places, for {own} tokens or {len(kept)} in all")
        for at, value in enumerate(mask, start if len(mask) == own else 0):
            kept[at] &= bool(value)
    return kept


def _field(fields: Json, names: tuple[str, ...]) -> tuple[str, Any]:
    wanted = set(map(folded, names))
    found = [(name, value) for name, value in fields.items() if folded(name) in wanted and value is not None]
    if not found:
        raise ValueError(f"it has no `{names[0]}`")
    if any(value != found[0][1] for _, value in found):
        raise ValueError(f"it has {' and '.join(f'`{name}`' for name, _ in found)}, which differ; keep one")
    return found[0]


def _ids(fields: Json, names: tuple[str, ...]) -> list[int]:
    name, ids = _field(fields, names)
    if isinstance(ids, list):  # a data frame may have made floats of them
        ids = [int(token) if isinstance(token, float) and token.is_integer() else token for token in ids]
    if not is_id_list(ids) or min(ids, default=0) < 0:
        raise ValueError(f"its `{name}` is not a list of token ids")
    return list(ids)


def _value(given: Any, name: str) -> float | None:
    value = given.get("logprob", given) if isinstance(given, dict) else given
    if value is None:
        return None
    if type(value) not in (int, float):
        raise ValueError(f"its `{name}` is not a number")
    if value > _ROUNDING:
        raise ValueError(f"its `{name}` is {value:g}, and no logprob is above 0; it may be a logit or a loss")
    return max(float(value), _LOWEST)
