"""What one reply may hold. The grammar and the reader both follow it, so they cannot disagree."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logparity_adapters.local.formats import CallFormat, Format, Thought
from logparity_adapters.local.tools import ToolUse, read_tool_use
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, quoted


@dataclass(frozen=True, slots=True, kw_only=True)
class Calls:
    format: CallFormat
    use: ToolUse
    is_bound: bool  # by a grammar
    stand_alone: bool  # whether they must be the whole answer


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    """A thought, then an answer, then calls. Any of them may be missing."""

    thought: Thought | None = None
    is_thinking: bool = False  # whether the prompt has opened the thought
    follows_mark: bool = False  # and holds none of its text
    schema: Json | None = None  # of the answer
    calls: Calls | None = None


def outline_of(fields: Mapping[str, Any], prompt: str, found: Format | None) -> Outline:
    """What the format cannot give is left out: the planner has refused it, or the caller has accepted the miss."""
    schema = _schema(fields["response_format"]) if "response_format" in fields else None
    if found is None or "messages" not in fields:
        return Outline(schema=schema)
    calls = _calls(read_tool_use(fields), found, has_schema=schema is not None)
    if (thought := found.thought) is None:
        return Outline(schema=schema, calls=calls)

    # Only the assistant's own turn counts: a user may well write about these marks.
    begun = _begun(fields)
    before = prompt.rstrip().removesuffix(begun).rstrip()
    turn = (thought.opening if before.endswith(thought.opening) else "") + begun
    is_thinking = turn.rfind(thought.opening) > turn.rfind(thought.closing)
    is_past = not is_thinking and (bool(begun) or before.endswith(thought.closing))
    return Outline(
        thought=None if is_past else thought,
        is_thinking=is_thinking,
        follows_mark=turn.endswith(thought.opening),
        schema=schema,
        calls=calls,
    )


def _calls(use: ToolUse | None, found: Format, *, has_schema: bool) -> Calls | None:
    if use is None or (written := found.forced_calls if use.is_forced else found.free_calls) is None:
        return None
    is_bound = written.syntax is not None and (use.is_bound or has_schema)
    stand_alone = written.stands_alone or use.is_forced or has_schema
    return Calls(format=written, use=use, is_bound=is_bound, stand_alone=stand_alone)


def _begun(fields: Mapping[str, Any]) -> str:
    content = fields["messages"][-1].get("content") or "" if fields.get("continue_final_message") else ""
    return (content if isinstance(content, str) else "\n".join(part["text"] for part in content)).strip()


def _schema(response_format: Json) -> Json:
    kind = response_format["type"]
    if kind not in ("json_object", "json_schema"):
        raise InvalidRequest("response_format", f"has the type {quoted(kind)}; use text, json_object or json_schema")
    return dict(response_format["json_schema"]["schema"]) if kind == "json_schema" else {"type": "object"}
