"""Writes the grammar of a reply, in llguidance's Lark.

Its lexer never goes back, so each stretch of free text is one lexeme that runs up to the end of the next mark.
"""

import json

from logparity_adapters.local.outline import Calls, Outline
from logparity_adapters.local.tools import Function
from logparity_engine.grammar import Schema, Source

SPACES = r"[ \t\r\n]*"  # that may come before a mark
_TERMINALS = {"ANY": "/(?s:.*)/", "SPACES": f"/{SPACES}/", "GAP": r"/[ \n]{1,4}/"}


def source_for(outline: Outline) -> Source | None:
    """None where the reply is free."""
    calls = outline.calls if outline.calls and outline.calls.is_bound else None
    if calls is None and outline.schema is None:
        return None
    rules, answers = dict(_TERMINALS), []
    schemas: dict[str, Schema] = {}
    if calls is not None:
        rules |= _call_rules(calls, outline)
        schemas |= {f"arguments{at}": _arguments(function, calls) for at, function in enumerate(calls.use.functions)}
        answers.append("calls")
    if calls is None or not calls.use.is_forced:
        if outline.schema is None:
            answers.append("TEXT")
            rules["TEXT"] = f"({_literal(outline.answer_opening)} ANY){_unless_thought(outline)}"
        else:
            answers.append(f"{_gap(outline)}{_literal(outline.answer_opening)} @answer")
            schemas["answer"] = Schema(outline.schema)
    rules["start"] = " | ".join(answers)
    if outline.thought is not None:
        opening = "" if outline.is_thinking else f"SPACES {_literal(outline.thought.opening)}"
        rules["thought[lazy]"] = f"{opening} ANY {_literal(outline.thought.closing)}"
        rules["start"] = f"thought{'' if outline.is_thinking else '?'} ({rules['start']})"
    text = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
    return Source(
        text,
        schemas,
        "response_format" if calls is None else "tools",
        has_delimiters=bool(calls or outline.thought or outline.answer_opening),
    )


def _call_rules(calls: Calls, outline: Outline) -> dict[str, str]:
    syntax, mark = calls.format.syntax, calls.format.opening
    assert syntax is not None
    if calls.use.is_forced or outline.schema is not None:
        lead = _gap(outline) + _literal(mark)
    else:
        lead = f"({'SPACES' if calls.stand_alone else 'ANY'} {_literal(mark)}){_unless_thought(outline)}"
    more = "" if calls.use.is_single or syntax.between is None else f"({_literal(syntax.between)} call)*"
    return {
        "LEAD": lead,
        "lead[lazy]": "LEAD",
        "calls": f"lead {_literal(syntax.before.removeprefix(mark))} call {more} {_literal(syntax.after)}",
        "call": " | ".join(
            f"{_literal(function.name + syntax.middle)} @arguments{at}"
            for at, function in enumerate(calls.use.functions)
        ),
    }


def _arguments(function: Function, calls: Calls) -> Schema:
    """A call that the model chooses to make is held only to a strict schema."""
    if function.is_strict or calls.use.is_forced:
        return Schema(function.parameters, is_exact=function.is_strict)
    return Schema({"type": "object"})


def _gap(outline: Outline) -> str:
    """Only beside a thought's marks may white space go without an entry in a response (R2)."""
    return "GAP? " if outline.thought else ""


def _unless_thought(outline: Outline) -> str:
    if outline.thought is None or outline.is_thinking:
        return ""
    return f" & ~(SPACES {_literal(outline.thought.opening)} ANY)"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
