"""Finds out whether chat can take the token route, and how its text then becomes the message that the server writes.

A grammar makes the model say sample texts, whatever it would say itself, and the server's parser reads them.
"""

import re
from dataclasses import replace

import orjson

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common import marks
from logparity_adapters.common.probes import QUESTION, ordinary_tokens, unless_objected
from logparity_adapters.llamacpp.driver import LlamacppDriver
from logparity_adapters.llamacpp.parameters import CHAT_ROUTE_FIELDS
from logparity_contract import paths
from logparity_contract.backend import Caller
from logparity_contract.entries import Json
from logparity_contract.influences import TOOL_FIELDS
from logparity_contract.markup import ANY_SPACE, Markup, MessageReader, ReasoningBlock
from logparity_contract.profile import PlainChat

_FIELD = "reasoning_content"
_THINKING = {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": True}}
_SPACE = "\n\n\n "
_THOUGHT = "\u16f0"  # a rune that no template holds
_ANY_TEXT = "root ::= .*"  # in place of a default grammar
_MAY_REASON = re.compile(r"think|reason|<\|channel", re.IGNORECASE)


async def has_reasoning_budget(driver: LlamacppDriver, template: str, caller: Caller) -> bool:
    probe = _Probe(driver, caller)
    return bool(_MAY_REASON.search(template)) and await probe.may_reason() and await probe.has_budget()


async def probe_plain_chat(driver: LlamacppDriver, template: str, caller: Caller) -> PlainChat | None:
    """None where the server parses replies in a way that we cannot follow."""
    probe = _Probe(driver, caller)
    block = marks.reasoning_marks(template)
    # A budget binds only the chat route, and it ends the server where it meets a probe's grammar.
    if driver.launch.has_budget is not False:
        return None
    if block is not None:
        markup = await unless_objected(probe.reasoning_markup(*block))
    else:
        markup = None if _MAY_REASON.search(template) and await probe.may_reason() else Markup(reasoning=None)
    if markup is None:
        return None
    call = None if driver.launch.grammar else await probe.call()  # on the chat route, tools take a grammar's place
    if call is None:
        return PlainChat(fields=None, foreign_fields=CHAT_ROUTE_FIELDS | TOOL_FIELDS, markup=markup)
    markup = replace(markup, call=call.mark, special_tokens=markup.special_tokens | call.special_tokens)
    return PlainChat(fields=None, foreign_fields=CHAT_ROUTE_FIELDS, markup=markup)


class _Probe:
    def __init__(self, driver: LlamacppDriver, caller: Caller) -> None:
        self._driver = driver
        self._caller = caller

    async def may_reason(self) -> bool:
        """Whether the server has marks of its own for the model's thoughts."""
        begun = [*QUESTION, {"role": "assistant", "content": "a", _FIELD: _THOUGHT}]
        text = await unless_objected(self._driver.render(_THINKING | {"messages": begun}, self._caller))
        return text is None or _THOUGHT in text

    async def reasoning_markup(self, opening: str, closing: str) -> Markup | None:
        prompt = await self._driver.render(_THINKING, self._caller)
        is_open = prompt.rstrip().endswith(opening)
        sample = f"{'' if is_open else opening}{_SPACE}a\n{closing}{_SPACE}b"
        message = await self._said(sample)
        if message == {"content": sample}:  # --reasoning-format none
            return Markup(reasoning=None)
        thought, content = message.get(_FIELD, ""), message.get("content", "")
        tokens = [token for part in await self._driver.split([opening, closing], self._caller) for token in part]
        markup = Markup(
            reasoning=ReasoningBlock(
                opening=opening,
                closing=closing,
                field=_FIELD,
                after_opening=_dropped_before(thought),
                after_closing=_dropped_before(content),
                trims_end=thought == thought.rstrip(),
            ),
            special_tokens=self._driver.vocabulary.special_among(tokens),
            drops_leading_space=not is_open and await self._said(" b") == {"content": "b"},
            shows_lone_marks=not is_open and await self._said(opening) == {"content": opening},
        )
        reads_alike = MessageReader(markup, prompt=prompt).feed(sample, final=True) == message
        return markup if reads_alike else None

    async def call(self) -> marks.SampleCall | None:
        driver, asking = self._driver, {"messages": QUESTION, "tools": marks.TOOLS}
        call = await marks.sample_call(driver, driver.vocabulary, driver.end_tokens, self._caller)
        if call is None:
            return None
        read = await driver.read_calls(asking, call.text, self._caller, is_whole=True)
        with expected_shape():
            return call if [found["function"]["name"] for found in read or ()] == [marks.TOOL_NAME] else None

    async def has_budget(self) -> bool:
        """`--reasoning-budget` shows in that a request's own budget is then ignored."""
        forced, _ = await ordinary_tokens(self._driver, self._caller)
        begun = [*QUESTION, {"role": "assistant", "content": "", _FIELD: "a"}]
        thinking = {"messages": begun, "continue_final_message": True, "add_generation_prompt": False}
        thinking |= {"max_tokens": 8, "logit_bias": [[forced, 1000]], "grammar": _ANY_TEXT}
        thought = await self._message(thinking)
        return thought == await self._message(thinking | {"thinking_budget_tokens": 4})

    async def _said(self, text: str) -> Json:
        return await self._message({"grammar": f"root ::= {orjson.dumps(text).decode()}", "max_tokens": len(text) + 1})

    async def _message(self, fields: Json) -> Json:
        body = _THINKING | {"model": self._caller.model, "temperature": 0} | fields
        reply = await self._driver.upstream.post(paths.CHAT, self._driver.launch.for_chat(body), self._caller)
        with expected_shape():
            return {name: text for name, text in reply["choices"][0]["message"].items() if text and name != "role"}


def _dropped_before(text: str) -> str:
    """A pattern for the part of the sample's white space that the text lacks."""
    kept = len(text) - len(text.lstrip())
    return "".join(f"{re.escape(space)}?" for space in _SPACE[:-kept]) if kept else ANY_SPACE
