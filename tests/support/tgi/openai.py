"""The OpenAI-style routes, which TGI builds on its own (server.rs, lib.rs, chat.rs)."""

import asyncio
import time

from starlette.responses import JSONResponse

from . import template
from .errors import NotSimulated, Refused
from .native import headers
from .settings import MAX_CLIENT_BATCH_SIZE


def usage(prompt, completion):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def logprobs(tokens, rows):
    """Ids are dropped, and EOS keeps its entry."""

    def entry(token):
        return {"token": token["text"], "logprob": token["logprob"]}

    pairs = zip(tokens, rows or [[]] * len(tokens), strict=True)
    return {"content": [entry(token) | {"top_logprobs": [entry(other) for other in row]} for token, row in pairs]}


class OpenAI:
    def __init__(self, native):
        self._native = native
        self._old = native.settings.old
        self._model_id = native.settings.model_id

    async def models(self, body):
        model = {"id": self._model_id, "object": "model", "created": 0, "owned_by": self._model_id}
        return JSONResponse({"object": "list", "data": [model]})

    async def chat_tokenize(self, body):
        text = self._prompt(self._native.schema.chat(body))
        tokens = self._native.tokens(text, add_special_tokens=False)
        return JSONResponse({"tokenize_response": tokens, "templated_text": text})

    async def chat(self, body):
        request = self._native.schema.chat(body)
        inputs, presence = self._prompt(request), request["presence_penalty"]
        p = self._parameters(request) | {
            "repetition_penalty": None if presence is None else presence + 2,  # so an explicit 0 is a heavy penalty
            "top_n_tokens": request["top_logprobs"],
            "grammar": request.get("response_format"),
            "adapter_id": request["model"],
            "decoder_input_details": self._old and not request["stream"],
        }
        model = self._model_id if self._old or request["model"] in (None, "tgi") else request["model"]
        if request["stream"]:
            events = self._native.stream(inputs, p, add_special_tokens=self._old)
            return self._merge([self._chat_chunks(events, request, model)])
        length, steps = self._native.start(inputs, p, add_special_tokens=self._old)
        text, details = await self._native.collect(steps)
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": text},
            "logprobs": logprobs(details["tokens"], details.get("top_tokens")) if request["logprobs"] else None,
            "finish_reason": self._reason(details),
        }
        counts = usage(self._prompt_tokens(length, details), details["generated_tokens"])
        reply = self._envelope("chat.completion", model, [choice], usage=counts)
        return JSONResponse(reply, headers=headers(len(inputs), length, details["generated_tokens"]))

    async def completions(self, body):
        request = self._native.schema.completion(body)
        prompts = request["prompt"]
        if request["suffix"] is not None:
            message = "Suffix is not supported and can be achieved by preprocessing the prompt."
            raise Refused(message, "suffix not supported")
        if len(prompts) > MAX_CLIENT_BATCH_SIZE:
            message = f"Number of prompts exceeds the maximum allowed batch size of {MAX_CLIENT_BATCH_SIZE}"
            raise Refused(message, "batch size exceeded")
        p = self._parameters(request) | {"repetition_penalty": request["repetition_penalty"]}
        if request["stream"]:
            streams = [self._native.stream(prompt, p) for prompt in prompts]
            return self._merge([self._text_chunks(events, index) for index, events in enumerate(streams)])

        # 3.3.7 scores the prompt here as well, but nothing of that reaches the reply.
        runs = [self._native.start(prompt, p | {"decoder_input_details": self._old}) for prompt in prompts]
        choices = []  # in the order in which they finish

        async def complete(index, length, steps):
            text, details = await self._native.collect(steps)
            choices.append({"index": index, "text": text, "logprobs": None, "finish_reason": self._reason(details)})
            return length, self._prompt_tokens(length, details), details["generated_tokens"]

        counts = await asyncio.gather(*(complete(index, *run) for index, run in enumerate(runs)))
        length, prompt_tokens, generated = map(sum, zip(*counts, strict=True))
        reply = self._envelope("text_completion", self._model_id, choices, usage=usage(prompt_tokens, generated))
        return JSONResponse(reply, headers=headers(sum(map(len, prompts)), length, generated))

    async def _chat_chunks(self, events, request, model):
        async for event in events:
            if "error" in event:
                yield event
                return
            token, details = event["token"], event["details"]
            choice = {
                "index": 0,
                "delta": {"role": "assistant", "content": "" if token["special"] else token["text"]},
                "logprobs": logprobs([token], [event.get("top_tokens", [])]) if request["logprobs"] else None,
                "finish_reason": details and self._reason(details),
            }
            yield self._envelope("chat.completion.chunk", model, [choice], **({} if self._old else {"usage": None}))
            if details and request.get("stream_options", {}).get("include_usage"):
                counts = usage(details["input_length"], details["generated_tokens"])
                yield self._envelope("chat.completion.chunk", model, [], usage=counts)

    async def _text_chunks(self, events, index):
        async for event in events:
            if "error" in event:
                yield event
                return
            choice, last = {"index": index, "text": event["token"]["text"], "logprobs": None, "finish_reason": ""}, {}
            if (details := event["details"]) and not self._old:
                choice["finish_reason"] = details["finish_reason"]  # here `eos_token` does not become `stop`
                last["usage"] = usage(details["input_length"], details["generated_tokens"])
            yield self._envelope("text_completion", self._model_id, [choice], **last)

    async def _merge(self, streams):
        """Prompts take turns, and one that fails does not end the others."""
        while streams:
            stream = streams.pop(0)
            if event := await anext(stream, None):
                streams.append(stream)
                reworded = "error" in event and not self._old
                yield {"error": {"message": event["error"], "http_status_code": 422}} if reworded else event
        if not self._old:
            yield "[DONE]"

    def _prompt(self, request):
        if request.get("response_format") and request["tools"] is not None:
            raise Refused("Tool error: Grammar and tools are mutually exclusive", "tool_error")
        if request["tools"] is not None and request["tool_choice"] != "none":
            raise NotSimulated("tools")
        return template.render(self._native.tokenizer, request["messages"], self._old)

    def _parameters(self, request):
        given = {name: request[name] for name in ("top_p", "frequency_penalty", "seed", "stop")}
        given |= {"max_new_tokens": request["max_tokens"], "temperature": request["temperature"] or None}
        given |= {"do_sample": request["temperature"] != 0, "details": True}
        return self._native.schema.parameters({name: value for name, value in given.items() if value is not None})

    def _prompt_tokens(self, length, details):
        return len(details["prefill"]) if self._old else length

    def _reason(self, details):
        return "stop" if details["finish_reason"] == "eos_token" and not self._old else details["finish_reason"]

    def _envelope(self, kind, model, choices, **rest):
        return {
            "object": "text_completion" if self._old else kind,
            "id": "",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": self._native.settings.info()["version"] + "-native",
            "choices": choices,
            **rest,
        }
