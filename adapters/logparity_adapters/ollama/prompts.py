"""Has Ollama render a conversation. Its templates treat a final assistant message as they please, so we end it (C6)."""

from collections.abc import Mapping
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common.probes import QUESTION
from logparity_adapters.ollama import parameters
from logparity_adapters.ollama.native import Native
from logparity_adapters.tokenizing.endings import before_final_turn, render_ending, unknown_ending
from logparity_adapters.tokenizing.template import END_MARK, ChatTemplate, up_to_end_mark, with_end_mark
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.prompt import shared_length
from logparity_contract.requests import has_usual_ending

_SHORTEST_END_OF_TURN = 4  # characters


class Renderer:
    def __init__(self, native: Native, fields: Mapping[str, Any], caller: Caller) -> None:
        self._native = native
        self._fields = fields
        self._caller = caller

    async def prompt(self, template: ChatTemplate | None, *, thinks: bool) -> str:
        """`template` is the model's own, where llama-server renders that. It rewrites a final assistant message."""
        messages = self._fields["messages"]
        if has_usual_ending(self._fields):
            return await self._render(messages)
        if template is not None:
            effort = parameters.effort_of(self._fields)
            fields = {**self._fields, "reasoning_effort": effort or None}
            return await render_ending(fields, template, lambda usual: self._render(usual["messages"]))
        marked = await self._render(with_end_mark(messages))
        text = up_to_end_mark(marked)
        if not self._fields.get("continue_final_message"):
            return text + (marked.rpartition(END_MARK)[2] or await self._new_turn())
        return await self._after_empty_thought(text) if thinks else text

    async def _new_turn(self) -> str:
        """What follows a user's message, where the template ends an assistant's in the same way."""
        answer = with_end_mark([*QUESTION, {"role": "assistant", "content": ""}])
        after_answer = (await self._render([*answer, *QUESTION])).rpartition(END_MARK)[2]
        after_question = (await self._render(with_end_mark(QUESTION))).rpartition(END_MARK)[2]
        if shared_length(after_answer, after_question) < _SHORTEST_END_OF_TURN:
            raise unknown_ending()
        return after_question

    async def _after_empty_thought(self, text: str) -> str:
        """A thinking model's answer never starts its turn, but follows a block that may be empty."""
        messages = self._fields["messages"]
        if len(earlier := before_final_turn(messages)) != len(messages) - 1 or not earlier:
            return text
        opened = up_to_end_mark(await self._render(with_end_mark([*earlier, messages[-1] | {"content": ""}])))
        thoughtless = await self._render(earlier, think=False)
        return thoughtless + text.removeprefix(opened) if thoughtless.startswith(opened) else text

    async def _render(self, messages: list[Json], **options: bool) -> str:
        body = parameters.conversation({**self._fields, "messages": messages}) | options
        body |= self._native.runner.whole_context
        body |= {"model": self._caller.model, "stream": False, "_debug_render_only": True}
        reply = await self._native.upstream.post("/api/chat", body, self._caller)
        with expected_shape():
            return str(reply["_debug_info"]["rendered_template"])
