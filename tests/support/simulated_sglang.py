"""A small server in SGLang's dialect, for counting calls and injecting faults. Adapters are proven on the real one."""

import asyncio
import json
from dataclasses import dataclass

import torch
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from tests.support.tiny import CONTEXT

NAME = "tiny"
ADAPTER = "pirate"


@dataclass
class Received:
    path: str
    body: dict | None
    headers: dict


def event(data):
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def stream_of(*items):
    return StreamingResponse(iter(map(event, items)), media_type="text/event-stream")


class SimulatedSglang:
    """Its generated values show temperature, bias and penalties, as the real one's do.

    `override(received)` may return an ASGI response in place of the usual one. `parse(text)` gives a chat's message.
    """

    def __init__(self, oracle, *, key=None, shows_top_p=False, **settings):
        self.oracle, self.key = oracle, key
        self._hidden = {"top_k": -1} if shows_top_p else {"top_p": 1, "top_k": -1}
        self.settings = {"version": "1.0.1", "tool_call_parser": "qwen", "sampling_defaults": "openai"} | settings
        self.running = 0  # never reset: a call that has been answered may still be about to count itself out
        self.reset()

    def reset(self):
        self.received, self.override = [], None
        self.weights, self.parse = "1", None
        self.pause, self.generated = 0, 0

    def bodies(self, path):
        return [call.body for call in self.received if call.path == path]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        call = Received(request.url.path, json.loads(await request.body() or "null"), dict(request.headers))
        if call.path != "/v1/models":  # asked now and then, to check a key
            self.received.append(call)
        self.running += 1
        work = asyncio.ensure_future(self._respond(call, scope, send))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            left.cancel()
            self.running -= 1

    async def _respond(self, call, scope, send):
        if self.key and call.headers.get("authorization") != f"Bearer {self.key}":
            response = JSONResponse({"error": "Unauthorized"}, 401)
        else:
            response = (call.body and self.override and self.override(call)) or await self._answer(call.path, call.body)
        await (JSONResponse(response) if isinstance(response, dict) else response)(scope, asyncio.Event().wait, send)

    async def _answer(self, path, body):
        match path:
            case "/v1/models":
                card = {"id": NAME, "object": "model", "owned_by": "sglang", "max_model_len": CONTEXT}
                return {"data": [card, card | {"id": ADAPTER, "root": "/adapters/pirate", "parent": NAME}]}
            case "/model_info" | "/get_model_info":
                return {"model_path": self.oracle.name}
            case "/server_info":
                return self.settings | {"incremental_streaming_output": True, "api_key": self.key}
            case "/tokenize":
                return {"tokens": self.oracle.encode(body["prompt"]) if "prompt" in body else self._prompt(body)}
            case "/generate":
                return await self._generate(body)
            case "/v1/chat/completions" | "/v1/completions":
                return await self._openai(body)
        return JSONResponse({"detail": "Not Found"}, 404)

    def _prompt(self, body):
        texts = [m | {"content": m["content"] if isinstance(m["content"], str) else "?"} for m in body["messages"]]
        return self.oracle.encode_chat(body | {"messages": texts})

    async def _generate(self, body):
        ids, sampling, count = body["input_ids"], body["sampling_params"], body.get("top_logprobs_num", 0)
        if "-1" in sampling.get("logit_bias", {}):
            return JSONResponse({"error": {"message": f"keys must be in [0, {len(self.oracle.pieces) - 1}]"}}, 400)
        steps = self._steps(ids, sampling, sampling["max_new_tokens"], count)
        if body.get("stream"):

            async def events():
                async for meta in steps:
                    yield event({"meta_info": meta})
                yield event("[DONE]")

            return StreamingResponse(events(), media_type="text/event-stream")
        meta = await self._joined(steps)
        if "token_ids_logprob" in body:
            row = self.oracle.logprobs(ids)[-1]
            meta["output_token_ids_logprobs"] = [[self._row(row, token, 0)[0] for token in body["token_ids_logprob"]]]
        if "logprob_start_len" in body:
            start, rows = body["logprob_start_len"], self.oracle.logprobs(ids)
            scored = [self._row(rows[i - 1], ids[i], count) for i in range(start + 1, len(ids))]
            meta["input_token_logprobs"] = [[None, ids[start], None], *(own for own, _ in scored)]
            meta["input_top_logprobs"] = [None, *(top for _, top in scored)]
        return {"meta_info": meta}

    async def _openai(self, body):
        ids = self._prompt(body) if "messages" in body else body["prompt"]
        ids = self.oracle.encode(ids) if isinstance(ids, str) else ids
        meta = await self._joined(self._steps(ids, body, body.get("max_tokens", 16), body.get("top_logprobs", 0)))
        text = self.oracle.tokenizer.decode([row[1] for row in meta["output_token_logprobs"]])
        message = self.parse(text) if self.parse else {"role": "assistant", "content": "from the server"}
        choice = {"index": 0, "message": message, "finish_reason": meta["finish_reason"]["type"]}
        if body.get("stream"):
            return stream_of({"choices": [choice]}, "[DONE]")
        if body.get("return_meta_info"):
            choice |= {"meta_info": meta, "prompt_token_ids": ids}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids)}, "system_fingerprint": "simulated"}

    async def _joined(self, steps):
        metas = [meta async for meta in steps]
        lists = ("output_token_logprobs", "output_top_logprobs")
        return (
            {"weight_version": self.weights}
            | (metas[-1] if metas else {})
            | {n: [m[n][0] for m in metas] for n in lists}
        )

    async def _steps(self, prompt, sampling, limit, count):
        generator, generated = torch.Generator().manual_seed(sampling.get("sampling_seed", 0) % 2**32), []
        limit = CONTEXT - len(prompt) if limit is None else limit
        temperature = sampling.get("temperature", 1)
        for number in range(1, limit + 1):
            await asyncio.sleep(self.pause)
            logits = self.oracle.logits(prompt + generated)[-1]
            kept = self.oracle.sampling_logits(logits, sampling, generated)
            token = int(torch.multinomial(kept.softmax(-1), 1, generator=generator) if temperature else kept.argmax())
            shown = self.oracle.sampling_logits(logits, sampling | self._hidden, generated)
            own, top = self._row(shown.log_softmax(-1).clamp(min=-3.4e38), token, count)
            generated.append(token)
            self.generated += 1
            finish = {"type": "length"} if number == limit else None
            if token == self.oracle.tokenizer.eos_token_id and not sampling.get("ignore_eos"):
                finish = {"type": "stop", "matched": token}
            counts = dict.fromkeys(("completion_tokens", "output_token_logprobs_length"), number)
            rows = {"output_token_logprobs": [own], "output_top_logprobs": [top]}
            yield {"finish_reason": finish, "weight_version": self.weights, **counts, **rows}
            if finish:
                return

    def _row(self, row, token, count):
        top = row.topk(count)
        listed = zip(top.values.tolist(), top.indices.tolist(), strict=True)
        return [float(row[token]), token, None], [[value, other, None] for value, other in listed]
