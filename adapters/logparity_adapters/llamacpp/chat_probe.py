"""Finds out whether chat can take the token route, and how its text then becomes the message that the server writes.

A grammar makes the model say sample texts, whatever it would say itself, and the server's parser reads them.
"""

import re
from dataclasses import replace

import orjson

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common.probes import QUESTION, ordinary_tokens, unless_objected
from logparity_adapters.formats import samples
from logparity_adapters.formats.finding import Findings
from logparity_adapters.llamacpp.driver import LlamacppDriver
from logparity_adapters.llamacpp.parameters import CHAT_ROUTE_FIELDS
from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.entries import Json, Kind
from logparity_contract.formats import ANY_SPACE, MessageStyle, Place, Region, ReplyFormat, Thought, literal
from logparity_contract.profile import PlainChat
from logparity_contract.sampling import TOOL_FIELDS

_FIELD = "reasoning_content"
_THINKING = {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": True}}
_SPACE = "\n\n\n "
_THOUGHT = "\u16f0"  # a rune that no template holds
_ANY_TEXT = "root ::= .*"  # in place of a default grammar
_MAY_REASON = re.compile(r"think|reason|<\|channel", re.IGNORECASE)


async def has_reasoning_budget(driver: LlamacppDriver, template: str, caller: Caller) -> bool:
    probe = _Probe(driver, caller)
    if not (_MAY_REASON.search(template) and await probe.may_reason()):
        return False
    return await probe.has_default_budget() or await probe.has_fixed_budget()


async def probe_plain_chat(driver: LlamacppDriver, template: str, found: Findings, caller: Caller) -> PlainChat | None:
    """None where the server parses replies in a way that we cannot follow."""
    probe = _Probe(driver, caller)
    # A budget binds only the chat route, and it ends the server where it meets a probe's grammar.
    if driver.launch.has_budget is not False:
        return None
    if found.format.thought is not None:
        style = await unless_objected(probe.thinking_style(found.format, found.format.thought))
    elif found.format.regions or (_MAY_REASON.search(template) and await probe.may_reason()):
        style = None
    else:
        style = MessageStyle(format=ReplyFormat(), shows_lone_delimiters=True)
    if style is None:
        return None
    style = replace(style, special_tokens=found.special_tokens(driver.vocabulary), server_reads_calls=True)
    # On the chat route, tools take a grammar's place.
    if driver.launch.grammar or found.call_tag is None or not await probe.reads_call(found.call_sample.strip()):
        return PlainChat(fields=None, foreign_fields=CHAT_ROUTE_FIELDS | TOOL_FIELDS, style=style)
    calls = found.format.calls or (Region(Kind.CALL, literal(found.call_tag)),)
    style = replace(style, format=replace(style.format, calls=calls))
    return PlainChat(fields=None, foreign_fields=CHAT_ROUTE_FIELDS, style=style)


def chat_after_ids(driver: LlamacppDriver, found: Findings) -> PlainChat | None:
    """The token route knows no reasoning budget, and would hold a call to the launch's grammar."""
    if driver.launch.has_budget is not False or driver.launch.grammar:
        return None
    return found.chat_after_ids(PlainChat(fields=None, foreign_fields=CHAT_ROUTE_FIELDS), driver.vocabulary)


class _Probe:
    def __init__(self, driver: LlamacppDriver, caller: Caller) -> None:
        self._driver = driver
        self._caller = caller

    async def may_reason(self) -> bool:
        """Whether the server has marks of its own for the model's thoughts."""
        begun = [*QUESTION, {"role": "assistant", "content": "a", _FIELD: _THOUGHT}]
        text = await unless_objected(self._driver.render(_THINKING | {"messages": begun}, self._caller))
        return text is None or _THOUGHT in text

    async def thinking_style(self, found: ReplyFormat, thought: Thought) -> MessageStyle | None:
        start = found.start(await self._driver.render(_THINKING, self._caller))
        is_open = start.place is Place.THOUGHT
        opening, answer_opening = "" if is_open else thought.opening, (found.answer_opening or "").strip()
        sample = f"{opening}{_SPACE}a\n{thought.closing}{answer_opening}{_SPACE}b"
        message = await self._said(sample)
        if message == {"content": sample}:  # --reasoning-format none
            return MessageStyle(format=ReplyFormat())
        if {name: str(text).strip() for name, text in message.items()} != {_FIELD: "a", "content": "b"}:
            return None
        is_bare = not (is_open or answer_opening)  # whether a reply may begin with its answer
        lone = opening or thought.closing
        return MessageStyle(
            format=replace(found, calls=()),
            before_thought=_dropped_before(message[_FIELD], (start.space or "") * is_open + _SPACE),
            before_answer=_dropped_before(message["content"], _SPACE),
            trims_thought=message[_FIELD].endswith("a"),
            drops_leading_space=is_bare and await self._said(" b") == {"content": "b"},
            shows_lone_delimiters=await self._said(lone) == {"content": lone},
        )

    async def reads_call(self, sample: str) -> bool:
        asking = {"messages": QUESTION, "tools": samples.TOOLS}
        read = await self._driver.read_calls(asking, sample, self._caller, is_whole=True)
        with expected_shape():
            return [found["function"]["name"] for found in read or ()] == [samples.NAME]

    async def has_default_budget(self) -> bool:
        """In newer builds `--reasoning-budget` shows only in that its sampler turns `backend_sampling` off."""
        stated = "generation_settings/backend_sampling"
        body = {"model": self._caller.model, "prompt": "a", "n_predict": 1, "response_fields": [stated]}
        body |= {"backend_sampling": True, "reasoning_budget_start_tag": "a", "reasoning_budget_end_tag": "."}
        said = []
        for budget in ({}, {"reasoning_budget_tokens": -1}):
            reply = await self._driver.upstream.try_post("/completion", body | budget, self._caller)
            with expected_shape():
                said.append(reply and reply.get(stated))
        return said == [False, True]

    async def has_fixed_budget(self) -> bool:
        """In older ones it shows in that a request's own budget is ignored."""
        forced, _ = await ordinary_tokens(self._driver, self._caller)
        begun = [*QUESTION, {"role": "assistant", "content": "", _FIELD: "a"}]
        thinking = {"messages": begun, "continue_final_message": True, "add_generation_prompt": False}
        thinking |= {"max_tokens": 8, "logit_bias": [[forced, 1000]], "grammar": _ANY_TEXT}
        thought = await self._message(thinking)
        # For a format without tags the server has no budget, and lets a request state all of one.
        tags = {"reasoning_budget_start_tag": self._driver.vocabulary.spell(forced), "reasoning_budget_end_tag": "."}
        budget = {"thinking_budget_tokens": 4, "reasoning_budget_tokens": 4}
        return thought == await self._message(thinking | tags | budget)

    async def _said(self, text: str) -> Json:
        return await self._message({"grammar": f"root ::= {orjson.dumps(text).decode()}", "max_tokens": len(text) + 1})

    async def _message(self, fields: Json) -> Json:
        body = _THINKING | {"model": self._caller.model, "temperature": 0} | fields
        reply = await self._driver.upstream.post(paths.CHAT, self._driver.launch.for_chat(body), self._caller)
        with expected_shape():
            return {name: text for name, text in reply["choices"][0]["message"].items() if text and name != "role"}


def _dropped_before(text: str, written: str) -> str:
    """A pattern for the part of the written white space that the text lacks."""
    kept = len(text) - len(text.lstrip())
    return "".join(f"{re.escape(space)}?" for space in written[:-kept]) if kept else ANY_SPACE
