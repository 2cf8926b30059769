"""What one reply may hold. The grammar and the reader both follow it, so they cannot disagree."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from logparity_adapters.formats.finding import CallFormat
from logparity_adapters.local.chat import Format
from logparity_adapters.local.tools import ToolUse, read_tool_use
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, quoted
from logparity_contract.formats import Place, Region, Thought, literal
from logparity_contract.requests import begun_text


@dataclass(frozen=True, slots=True, kw_only=True)
class Calls:
    format: CallFormat
    use: ToolUse
    is_bound: bool  # by a grammar
    stand_alone: bool  # whether they must be the whole answer

    @property
    def region(self) -> Region:
        """Under a grammar only the text that brings it into force may open a call."""
        own = self.format.region
        opening = literal(self.format.opening) if self.is_bound and own.leads else own.opening
        return replace(own, opening=opening, leads=self.stand_alone)


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    """A thought, then an answer, then calls. Any of them may be missing."""

    thought: Thought | None = None
    is_thinking: bool = False  # whether the prompt has opened the thought
    answer_opening: str = ""
    schema: Json | None = None  # of the answer
    calls: Calls | None = None


def outline_of(fields: Mapping[str, Any], prompt: str, found: Format | None) -> Outline:
    """What the format cannot give is left out: the planner has refused it, or the caller has accepted the miss."""
    schema = _schema(fields["response_format"]) if "response_format" in fields else None
    if found is None or "messages" not in fields:
        return Outline(schema=schema)
    own, begun = found.findings.format, begun_text(fields)
    place, opening = own.start(prompt, begun).place, (own.answer_opening or "").strip()
    has_opened = place is Place.ANSWER and (bool(begun) or prompt.rstrip().endswith(opening))
    return Outline(
        thought=None if place is Place.ANSWER else own.thought,
        is_thinking=place is Place.THOUGHT,
        answer_opening="" if has_opened else opening,
        schema=schema,
        calls=_calls(read_tool_use(fields), found, has_schema=schema is not None),
    )


def _calls(use: ToolUse | None, found: Format, *, has_schema: bool) -> Calls | None:
    if use is None or (written := found.forced_calls if use.is_forced else found.free_calls) is None:
        return None
    is_bound = written.syntax is not None and (use.is_bound or has_schema)
    has_headers = is_bound and bool((found.findings.format.answer_opening or "").strip())
    stand_alone = written.region.leads or use.is_forced or has_schema or has_headers
    return Calls(format=written, use=use, is_bound=is_bound, stand_alone=stand_alone)


def _schema(response_format: Json) -> Json:
    kind = response_format["type"]
    if kind not in ("json_object", "json_schema"):
        raise InvalidRequest("response_format", f"has the type {quoted(kind)}; use text, json_object or json_schema")
    return dict(response_format["json_schema"]["schema"]) if kind == "json_schema" else {"type": "object"}
