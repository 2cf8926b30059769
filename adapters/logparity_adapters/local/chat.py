"""A model's format in the engine's terms: how its messages are written, and what must be refused."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from logparity_adapters.formats import known, samples
from logparity_adapters.formats.calls import region_for
from logparity_adapters.formats.conversation import Renderer
from logparity_adapters.formats.finding import CallFormat, Evidence, Findings, call_format, find_format
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.profile import Demand, Obstacle, PlainChat
from logparity_contract.vocabulary import Vocabulary

_EFFORTS = ("none", "low", "high")
_DECLARE = "give the tokenizer a response_template that reads the calls which its chat template writes"
_FORCE = "set tool_choice to required"


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    renderer: Renderer
    findings: Findings
    reads_effort: bool
    hides_thought: bool  # whether the model thinks between delimiters that are unknown
    shows_tools: bool  # whether the template puts them in the prompt
    free_calls: CallFormat | None  # the model's own; None if it has none, or an unknown one
    forced_calls: CallFormat | None


def read_format(loaded: Any, tokenizer: Tokenizer, end_tokens: Collection[int]) -> Format | None:
    """`loaded` is the tokenizer as transformers has it."""
    if (template := tokenizer.template) is None:
        return None
    for_tools = loaded.chat_template.get("tool_use") if isinstance(loaded.chat_template, dict) else None
    renderer = Renderer(template=template, tool_template=template.with_source(for_tools) if for_tools else template)
    renderer = samples.fitted(renderer)
    evidence = Evidence(
        source=tokenizer.info["chat_template"],
        vocabulary=tokenizer.vocabulary,
        end_tokens=end_tokens,
        declared=getattr(loaded, "response_template", None),
    )
    findings = find_format(samples.from_template(renderer), evidence)
    prompts = {samples.rendered(renderer, samples.conversation(reasoning_effort=effort)) for effort in _EFFORTS}
    reads_effort = len(prompts - {""}) > 1
    hides_thought = findings.hides_thought or (findings.format.thought is None and reads_effort)
    shows_tools = samples.NAME in samples.rendered(renderer, samples.conversation(tools=samples.TOOLS))
    # A template may write calls and yet list no tools; the caller then describes them in a system message.
    own = None if hides_thought else findings.calls
    is_unknown = hides_thought or (shows_tools and own is None)
    return Format(
        renderer=renderer,
        findings=findings,
        reads_effort=reads_effort,
        hides_thought=hides_thought,
        shows_tools=shows_tools,
        free_calls=own,
        forced_calls=None if is_unknown else own if own and own.syntax else _plain_calls(),
    )


def _plain_calls() -> CallFormat:
    return call_format(region_for(known.PLAIN), known.PLAIN_SAMPLE % (samples.NAME, json.dumps(samples.ARGUMENTS)), "")


def describe(found: Format, name: str, vocabulary: Vocabulary) -> PlainChat:
    style = found.findings.style(vocabulary)
    return PlainChat(
        fields=None,
        style=style,
        words_are_thought=found.findings.words_are_thought,
        binds_replies=True,
        obstacles=_obstacles(found, name),
    )


def _obstacles(found: Format, name: str) -> dict[Demand, Obstacle]:
    if found.hides_thought:
        problem = f"The format of the reasoning of {name!r} is unknown"
        params = {Demand.FREE_CALLS: "tools", Demand.FORCED_CALLS: "tools", Demand.SCHEMA: "response_format"}
        return {demand: Obstacle(problem, "Leave it out", param) for demand, param in params.items()}
    if not found.shows_tools and found.free_calls is None:
        problem = f"The chat template of {name!r} has no place for tools, so the model cannot choose to call one"
        return {Demand.FREE_CALLS: Obstacle(problem, f"Leave it out, or {_FORCE}", "tools")}
    if found.free_calls is None:
        remedy = f"Leave it out, or {_DECLARE}" if found.findings.call_sample else "Leave it out"
        unknown = Obstacle(f"The format of the tool calls of {name!r} is unknown", remedy, "tools")
        return {Demand.FREE_CALLS: unknown, Demand.FORCED_CALLS: unknown}
    if found.free_calls.syntax is None:
        problem = f"The arguments that {name!r} writes are not JSON, so no grammar can bind a call that it chooses"
        remedy = f"Leave out strict, parallel_tool_calls and response_format, or {_FORCE}"
        return dict.fromkeys((Demand.BOUND_FREE_CALLS, Demand.CALLS_OR_SCHEMA), Obstacle(problem, remedy, "tools"))
    if found.free_calls.opening.startswith("{"):
        problem = f"A tool call of {name!r} cannot be told from an answer in JSON"
        return {Demand.CALLS_OR_SCHEMA: Obstacle(problem, f"Leave it out, or {_FORCE}", "response_format")}
    return {}
