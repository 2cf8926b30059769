"""A model's format in the profile's terms: the marks that the proxy must keep in the text, and what it must refuse."""

from collections.abc import Collection
from typing import Any

from logparity_adapters.local.conversation import Renderer
from logparity_adapters.local.formats import Format, find_format
from logparity_adapters.local.reader import THOUGHT_FIELD
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.markup import ANY_SPACE, Markup, ReasoningBlock
from logparity_contract.profile import Demand, Obstacle, PlainChat
from logparity_contract.vocabulary import Vocabulary

_DECLARE = "give the tokenizer a response_template that reads the calls which its chat template writes"
_FORCE = "set tool_choice to required"


def read_format(loaded: Any, tokenizer: Tokenizer, end_tokens: Collection[int]) -> Format | None:
    """`loaded` is the tokenizer as transformers has it."""
    if (template := tokenizer.template) is None:
        return None
    for_tools = loaded.chat_template.get("tool_use") if isinstance(loaded.chat_template, dict) else None
    renderer = Renderer(template=template, tool_template=template.with_source(for_tools) if for_tools else template)
    ends = [tokenizer.vocabulary.spell(token) for token in end_tokens]
    return find_format(renderer, tokenizer.info["chat_template"], getattr(loaded, "response_template", None), ends)


def describe(found: Format, name: str, vocabulary: Vocabulary) -> PlainChat:
    calls = found.free_calls
    block, written = None, calls.sample if calls else ""
    if (thought := found.thought) is not None:
        written += thought.opening + thought.closing
        block = ReasoningBlock(
            opening=thought.opening,
            closing=thought.closing,
            field=THOUGHT_FIELD,
            after_opening=ANY_SPACE,
            after_closing=ANY_SPACE,
            trims_end=True,
        )
    special = frozenset(token for token in vocabulary.special if vocabulary.literal(token).decode() in written)
    markup = Markup(reasoning=block, call=calls.mark if calls else None, special_tokens=special)
    return PlainChat(fields=None, markup=markup, binds_replies=True, obstacles=_obstacles(found, name))


def _obstacles(found: Format, name: str) -> dict[Demand, Obstacle]:
    if found.hides_thought:
        problem = f"The format of the reasoning of {name!r} is unknown"
        params = {Demand.FREE_CALLS: "tools", Demand.FORCED_CALLS: "tools", Demand.SCHEMA: "response_format"}
        return {demand: Obstacle(problem, "Leave it out", param) for demand, param in params.items()}
    if not found.shows_tools:
        problem = f"The chat template of {name!r} has no place for tools, so the model cannot choose to call one"
        return {Demand.FREE_CALLS: Obstacle(problem, f"Leave it out, or {_FORCE}", "tools")}
    if found.free_calls is None:
        remedy = f"Leave it out, or {_DECLARE}" if found.writes_calls else "Leave it out"
        unknown = Obstacle(f"The format of the tool calls of {name!r} is unknown", remedy, "tools")
        return {Demand.FREE_CALLS: unknown, Demand.FORCED_CALLS: unknown}
    if found.free_calls.syntax is None:
        problem = f"The arguments that {name!r} writes are not JSON, so no grammar can bind a call that it chooses"
        remedy = f"Leave out strict, parallel_tool_calls and response_format, or {_FORCE}"
        return dict.fromkeys((Demand.BOUND_FREE_CALLS, Demand.CALLS_OR_SCHEMA), Obstacle(problem, remedy, "tools"))
    if found.free_calls.mark.startswith("{"):
        problem = f"A tool call of {name!r} cannot be told from an answer in JSON"
        return {Demand.CALLS_OR_SCHEMA: Obstacle(problem, f"Leave it out, or {_FORCE}", "response_format")}
    return {}
