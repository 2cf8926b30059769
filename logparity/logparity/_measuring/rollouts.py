"""Reads a JSONL file of rollouts: token ids, with the logprobs that a sampler reported for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logparity._reading import CommandError, bounded_lines, folded, json_rows, open_text, peek_at_json
from logparity_contract.entries import Json
from logparity_contract.requests import is_id_list

_LONGEST_LINE = 2**25
_ROUNDING = 1e-3  # by which a logprob may lie above 0
_LOWEST = -1e30  # so that sums stay finite
# Our name first, then those of trainers and servers.
_PROMPT = ("prompt_token_ids", "prompt_ids")
_TOKENS = ("token_ids", "completion_token_ids", "completion_ids", "output_ids", "response_ids")
_VALUES = ("logprobs", "token_logprobs", "rollout_log_probs")


@dataclass(frozen=True, slots=True)
class Rollout:
    line: int
    ids: list[int]  # the prompt's, then those that were sampled
    values: list[float | None]  # for the sampled ones

    @property
    def first(self) -> int:
        return len(self.ids) - len(self.values)


def read_rollouts(path: Path, encoding: str | None) -> Iterator[Rollout]:
    with open_text(path, encoding) as file:
        _, lines = peek_at_json(bounded_lines(file, path, _LONGEST_LINE), path)
        for row in json_rows(lines):
            try:
                if row.fields is None or row.problem:
                    raise ValueError(row.problem)
                found = [_rollout(row.line, fields) for fields in _each_choice(row.fields)]
            except ValueError as error:
                raise CommandError(f"{path}, line {row.line}: {error}.") from None
            yield from found


def _each_choice(fields: Json) -> list[Json]:
    """A row may be a whole reply, as `return_token_ids` gives it."""
    choices = fields.get("choices")
    if not (choices and isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)):
        return [fields]
    return [fields | {name: value for name, value in choice.items() if value is not None} for choice in choices]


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
    return Rollout(line, prompt + tokens, [_value(value, f"{name}[{at}]") for at, value in enumerate(values)])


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
