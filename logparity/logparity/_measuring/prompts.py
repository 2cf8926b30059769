"""Reads a file of prompts: JSONL, CSV with a `prompt` column, or plain text with one on each line."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from logparity._errors import CommandError
from logparity._files.dialects import Header, TextFormat
from logparity._files.reading import (
    NOT_PLAIN_TEXT,
    NOT_UTF8,
    Row,
    bounded_lines,
    filled_lines,
    folded,
    json_rows,
    open_text,
    peek_at_json,
    suffix_of,
)
from logparity._files.tables import TextRows
from logparity._measuring.conversations import conversation_of
from logparity_contract.entries import Json
from logparity_proxy.routes.tokenizer import MAX_TEXT_CHARACTERS

DEFAULT_PROMPTS = Path(__file__).with_name("default_prompts.jsonl")


@dataclass(frozen=True, slots=True)
class Prompt:
    line: int
    given: Json  # as /tokenize takes it

    @property
    def is_chat(self) -> bool:
        return "messages" in self.given

    @property
    def is_answered(self) -> bool:
        return self.is_chat and self.given["messages"][-1]["role"] == "assistant"


def read_prompts(path: Path, encoding: str | None) -> Iterator[Prompt]:
    return prompts_in(_rows(path, encoding), str(path))


def prompts_in(rows: Iterable[Row], source: str) -> Iterator[Prompt]:
    """A bad row stops the run, since leaving it out would change the figures."""
    for row in rows:
        try:
            if row.fields is None or row.problem:
                raise ValueError(row.problem)
            given = _given(row.fields)
        except ValueError as error:
            raise CommandError(f"{source}, line {row.line}: {error}.") from None
        yield Prompt(row.line, given)


def _rows(path: Path, encoding: str | None) -> Iterator[Row]:
    if suffix_of(path) in (".csv", ".tsv"):
        yield from TextRows(path, str(path), Header(["prompt"], can_be_named=False), TextFormat(encoding))
        return
    with open_text(path, encoding) as file:
        is_json, lines = peek_at_json(bounded_lines(file, path, MAX_TEXT_CHARACTERS), path)
        if is_json:
            yield from json_rows(lines)
            return
        for number, line in filled_lines(lines):
            if NOT_PLAIN_TEXT.search(line):
                yield Row(number, problem=NOT_UTF8)
            elif line.startswith(('{"prompt"', '{"messages"', '[{"')):
                yield Row(number, problem="it looks like JSON, in a file of plain text; name a JSONL file *.jsonl")
            else:
                yield Row(number, {"prompt": line})


def _given(fields: Json) -> Json:
    named = {folded(name).replace(" ", "_"): value for name, value in fields.items()}
    prompt, messages = named.get("prompt"), named.get("messages")
    if (prompt is None) == (messages is None):
        raise ValueError("it needs either `prompt` or `messages`" + ("" if prompt is None else ", and has both"))
    if messages is not None:
        return conversation_of(named)
    if isinstance(prompt, list) and all(isinstance(item, dict) for item in prompt):  # as trainers' data sets have it
        return conversation_of(named | {"messages": prompt})
    if not isinstance(prompt, str):
        raise ValueError("its `prompt` is not text")
    if not prompt.strip():
        raise ValueError("its `prompt` is empty")
    return {"prompt": prompt}
