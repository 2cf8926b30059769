"""A vLLM without a model, for faults and load: any length costs it little. Adapters are proven on the real server.

Whatever came before, the next token has the distribution `true_value`. Run as a module it serves on the port given,
and `POST /mock` changes its attributes.
"""

import asyncio
import math
import random
import sys
import time
from dataclasses import dataclass

import orjson
import tokenizers
import uvicorn
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from logparity_contract.vocabulary import byte_level_piece

NAME = "mock"
SIZE = 49152
BEST, LISTED = 300, 32  # the likely tokens, in order
_UNLIKELY = -31.415926535897931
_MASKED = -9999.0
_WORDS = ["=" * 80, *(f" w{token}" for token in range(257, SIZE - 1))]
PIECES = [*(bytes([byte]) for byte in range(256)), *map(str.encode, _WORDS), b"</s>"]


def save_tokenizer(folder):
    """One token for each byte of a text. The other ids are words that only the model writes."""
    vocabulary = {byte_level_piece(piece): token for token, piece in enumerate(PIECES[:-1])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    return str(folder)


def _row(steepness):
    logits = [-steepness * rank for rank in range(LISTED)]
    total = math.log(sum(map(math.exp, logits)))
    return {BEST + rank: logit - total for rank, logit in enumerate(logits)}


def true_value(token=BEST, steepness=0.5):
    return _row(steepness).get(token, _UNLIKELY)


def answer(document, status=200):
    return Response(document if isinstance(document, bytes) else orjson.dumps(document), status)


def error(status, message):
    return answer({"error": {"message": message}}, status)


@dataclass
class Received:
    path: str
    body: dict | None
    key: str | None


class MockVllm:
    """`await override(call)` may give a response in place of the usual one."""

    def __init__(self, *, processed=False, context=131072, weight_version=None, remembers=True):
        self.processed, self.context, self.weight_version = processed, context, weight_version
        self.steepness = 0.5  # stands for the weights
        self.distorts = 0.0  # taken from generated values, in a way that no canary sees
        self.distorts_past = 0  # tokens of the prompt
        self.spelling = 0  # added to an id to spell it, which stands for another vocabulary
        self.pieces = PIECES
        self.start, self.template = [], ""  # before each text, and before each conversation
        self.words = {}  # the ids of texts that are not split into bytes
        self.sheds = {}  # for each status, the share of calls that get it
        self.pause = 0.0  # for each token
        self.models_of = lambda key: [NAME]
        self.override = None
        self.received = [] if remembers else None
        self._chance = random.Random(0)

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        key = request.headers.get("authorization", "").removeprefix("Bearer ") or None
        call = Received(scope["path"], orjson.loads(await request.body() or "null"), key)
        if self.received is not None:
            self.received.append(call)
        response = (self.override and await self.override(call)) or await self._respond(call)
        await response(scope, receive, send)

    def forget_calls(self):
        """Waits first for the checks that earlier requests began, which go on in the background."""
        while self.received:
            self.received.clear()
            time.sleep(0.5)

    async def _respond(self, call):
        if call.path == "/mock":
            vars(self).update(call.body)
        if call.path in ("/mock", "/health"):
            return answer({})
        for status, share in self.sheds.items():
            if self._chance.random() < share:
                return error(429, "Slow down") if int(status) == 429 else answer(b"no healthy upstream", int(status))
        if (models := self.models_of(call.key)) is None:
            return error(401, "Unauthorized")
        if call.body and call.body.get("model") not in models:
            return error(404, "No such model")
        match call.path:
            case "/v1/models":
                listing = {"owned_by": "vllm", "max_model_len": self.context}
                return answer({"data": [listing | {"id": name} for name in models]})
            case "/weight_info" if self.weight_version:
                return answer({"weight_version": self.weight_version})
            case "/tokenize":
                return answer({"tokens": self._prompt(call.body)})
            case "/v1/completions" | "/v1/chat/completions":
                return await self._generate(call.body)
        return answer({"detail": "Not Found"}, 404)

    async def _generate(self, body):
        is_chat, prompt = "messages" in body, self._prompt(body)
        count = (body.get("top_logprobs", 0) if body.get("logprobs") else None) if is_chat else body.get("logprobs")
        bias = {int(token): value for token, value in body.get("logit_bias", {}).items()}
        if (count or 0) > 20 or max(bias, default=0) >= len(self.pieces):
            return error(400, f"Greater than max allowed: 20. Vocabulary size: {len(self.pieces)}")
        length = body.get("max_tokens") or 16
        if len(prompt) + length > self.context:
            return error(400, "This is past the context length.")
        pick = body.get("allowed_token_ids", [max(bias, key=bias.get, default=BEST)])[0]
        values = self._shown(body, pick)
        best = sorted(values, key=values.get, reverse=True)[: count or 0]
        listed = {f"token_id:{token}": values.get(token, _UNLIKELY) for token in (pick, *best)}

        def reply(tokens, finish):
            text = self.pieces[(pick + self.spelling) % len(self.pieces)].decode(errors="replace") * tokens
            choice = {"index": 0, "finish_reason": finish, "token_ids": [pick] * tokens}
            if not is_chat:
                choice |= {"text": text, "logprobs": {"top_logprobs": [listed] * tokens}}
                return {"choices": [choice]}
            top = [{"token": name, "logprob": value} for name, value in listed.items()][:count]
            entries = [{"logprob": values.get(pick, _UNLIKELY), "top_logprobs": top}] * tokens
            choice["logprobs"] = None if count is None else {"content": entries}
            choice["delta" if body.get("stream") else "message"] = {"role": "assistant", "content": text}
            return {"choices": [choice], "prompt_token_ids": prompt}

        usage = {"usage": {"prompt_tokens": len(prompt), "completion_tokens": length}}
        if body.get("stream"):
            return StreamingResponse(self._events(reply, length, usage))
        await asyncio.sleep(self.pause * length)
        document = reply(length, "length") | usage
        if (scored := body.get("prompt_logprobs")) is not None:
            (document if is_chat else document["choices"][0])["prompt_logprobs"] = self._scores(prompt, scored)
        return answer(document)

    def _prompt(self, body):
        added = self.template.encode() if "messages" in body else self.start * isinstance(body["prompt"], str)
        return [*added, *self.words.get(str(body.get("prompt")), _prompts(body)[0])]

    def _shown(self, body, pick):
        values, temperature = _row(self.steepness), body.get("temperature", 1)
        if self.processed and ("allowed_token_ids" in body or "logit_bias" in body):
            kept = {token: values.get(token, _UNLIKELY) for token in body.get("allowed_token_ids", [pick])}
            total = math.log(sum(map(math.exp, kept.values())))
            return dict.fromkeys(values, _MASKED) | {token: value - total for token, value in kept.items()}
        if self.processed and temperature and body.get("top_p", 1) < 0.1:
            return dict.fromkeys(values, _MASKED) | {pick: 0.0}
        if self.processed and temperature:
            return _row(self.steepness / temperature)
        distortion = self.distorts * (len(self._prompt(body)) > self.distorts_past)
        return {token: value - distortion for token, value in values.items()}

    def _scores(self, prompt, count):
        values = _row(self.steepness)

        def item(token, rank):
            described = {"logprob": values.get(token, _UNLIKELY), "rank": rank, "decoded_token": " word"}
            return b'"%d":%s' % (token, orjson.dumps(described))

        best = b"".join(b"," + item(BEST + rank, rank + 1) for rank in range(count))
        rows = {token: b",{%s%s}" % (item(token, 99), best) for token in set(prompt)}
        return orjson.Fragment(b"[null%s]" % b"".join(map(rows.get, prompt[1:])))

    async def _events(self, reply, length, usage):
        for number in range(1, length + 1):
            await asyncio.sleep(self.pause)
            event = reply(1, "length" if number == length else None)
            if number > 1:
                event.pop("prompt_token_ids", None)
            yield b"data: %s\n\n" % orjson.dumps(event)
        yield b"data: %s\n\ndata: [DONE]\n\n" % orjson.dumps({"choices": []} | usage)


def _prompts(body):
    given = body["prompt"] if "prompt" in body else " ".join(str(m.get("content"))[:64] for m in body["messages"][:64])
    if isinstance(given, str):
        first, *rest = (list(part.encode()) for part in given.split("</s>"))
        return [first + [token for part in rest for token in (SIZE - 1, *part)]]
    return given if isinstance(given[0], list) else [given]


if __name__ == "__main__":
    server = MockVllm(processed="processed" in sys.argv, remembers=False)
    uvicorn.run(server, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical", lifespan="off", ws="none")
