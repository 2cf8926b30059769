"""Adds up the usage of a reply's choices, and follows it while they are streamed."""

from collections import Counter

from logparity_contract.entries import Chunk, Json
from logparity_contract.requests import StreamOptions


class Usage:
    def __init__(self, choices_per_prompt: int) -> None:
        self.is_forced = False  # whether the server's launch has it counted in every stream
        self._choices_per_prompt = choices_per_prompt
        self._is_running = False
        self._total: Json = {}
        self._read: dict[int, int] = {}  # by prompt
        self._first_read = 0
        self._written: Counter[int] = Counter()  # by choice

    def open(self, first: Chunk, options: StreamOptions | None) -> None:
        is_asked = options is not None and bool(options.continuous_usage_stats)
        self.is_forced = not (is_asked or first.finish) and "prompt_tokens" in first.usage
        self._is_running = is_asked or self.is_forced
        self._first_read = first.usage.get("prompt_tokens") or len(first.prompt_ids or ())

    def add(self, index: int, chunk: Chunk) -> None:
        if self._is_running:
            self._follow(index, chunk)
        if chunk.finish:
            repeats_prompt = index % self._choices_per_prompt > 0
            _add(
                self._total, {k: v for k, v in chunk.usage.items() if not (repeats_prompt and k.startswith("prompt_"))}
            )

    def _follow(self, index: int, chunk: Chunk) -> None:
        if read := chunk.usage.get("prompt_tokens") or len(chunk.prompt_ids or ()):
            self._read[index // self._choices_per_prompt] = read
        if chunk.entries and not chunk.finish:
            self._written[index] += len(chunk.entries)
        elif chunk.finish or chunk.message:
            self._written[index] = chunk.usage.get("completion_tokens", self._written[index])

    def running(self, index: int) -> Json | None:
        """Of one choice so far, if the stream shows that."""
        if not self._is_running:
            return None
        read, written = self._read.get(index // self._choices_per_prompt, self._first_read), self._written[index]
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def total(self) -> Json:
        return self._total | {"total_tokens": self._total["prompt_tokens"] + self._total["completion_tokens"]}


def _add(total: Json, usage: Json) -> None:
    for name, value in usage.items():
        if isinstance(value, dict):
            total[name] = total[name] if isinstance(total.get(name), dict) else {}
            _add(total[name], value)
        elif type(value) is int:
            total[name] = value + (total[name] if type(total.get(name)) is int else 0)
        elif total.get(name) is None:
            total[name] = value
