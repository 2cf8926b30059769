"""The mock vLLM with a chat template that drops earlier thoughts, and with replies that a test scripts.

Its tokenizer gives one id for each byte, so the words that it writes by default never come back as the same ids. Run as
a module it serves on the port given.
"""

import asyncio
import json
import sys
from collections import deque
from pathlib import Path

import jinja2
import orjson
import uvicorn
from starlette.responses import StreamingResponse

from tests.support import mock_vllm
from tests.support.mock_vllm import BEST, SIZE, MockVllm, answer, true_value
from tests.zoo.scripts import CHATML

END = SIZE - 1
TEMPLATE = CHATML.replace("<|im_end|>", "</s>")
_environment = jinja2.Environment()
_environment.filters["tojson"] = json.dumps


def save_tokenizer(folder):
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"}))
    return mock_vllm.save_tokenizer(folder)


def text_of(ids):
    return b"".join(mock_vllm.PIECES[token] for token in ids).decode(errors="replace")


class TalkingVllm(MockVllm):
    def __init__(self, **options):
        super().__init__(**options)
        self.script = deque()
        self.gate = None  # an event that a scripted reply's last token waits for
        self.use_template(TEMPLATE)

    def use_template(self, source):
        self._template = _environment.from_string(source)

    def will_say(self, *parts, ends=True):
        """Each part is text or an id. Returns the reply's ids."""
        ids = [token for part in parts for token in ([part] if isinstance(part, int) else part.encode())]
        self.script.append([*ids, END] if ends else ids)
        return self.script[-1]

    def _prompt(self, body):
        if "messages" not in body:
            return super()._prompt(body)
        messages = list(map(_for_template, body["messages"]))
        continues = body.get("continue_final_message")
        variables = {"tools": body.get("tools"), **body.get("chat_template_kwargs", {})}
        text = self._template.render(messages=messages, add_generation_prompt=not continues, **variables)
        return super()._prompt({"prompt": text.removesuffix("</s>\n") if continues else text})

    async def _respond(self, call):
        try:
            return await super()._respond(call)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as fault:
            return mock_vllm.error(400, f"The template refused the messages: {fault}")

    async def _generate(self, body):
        if not (self.script and body.get("max_tokens", 0) >= 50 and "prompt" in body):  # no probe asks for so many
            return await super()._generate(body)
        ids = self.script.popleft()
        finish = "stop" if ids[-1] == END else "length"
        usage = {"usage": {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(ids)}}

        def reply(tokens, finish):
            rows = [{f"token_id:{one}": true_value(one) for one in (token, BEST, BEST + 1)} for token in tokens]
            text = text_of(token for token in tokens if token != END)
            choice = {"index": 0, "finish_reason": finish, "token_ids": tokens, "text": text}
            return {"choices": [choice | {"logprobs": {"top_logprobs": rows}}]}

        async def events():
            for token in ids[:-1]:
                yield b"data: %s\n\n" % orjson.dumps(reply([token], None))
            await self._opened()
            yield b"data: %s\n\n" % orjson.dumps(reply(ids[-1:], finish))
            yield b"data: %s\n\ndata: [DONE]\n\n" % orjson.dumps({"choices": []} | usage)

        if body.get("stream"):
            return StreamingResponse(events())
        await self._opened()
        return answer(reply(ids, finish) | usage)

    async def _opened(self):
        if self.gate is not None:
            await asyncio.to_thread(self.gate.wait, 20)


def _for_template(message):
    calls = [
        {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls") or ()
    ]
    return message | {
        "tool_calls": calls,
        "reasoning_content": message.get("reasoning") or message.get("reasoning_content"),
    }


if __name__ == "__main__":
    server = TalkingVllm(remembers=False)
    uvicorn.run(server, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical", lifespan="off", ws="none")
