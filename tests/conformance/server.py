"""A server that meets the contract on the toy model, until `faults.py` breaks one step of it."""

import asyncio
import json
from dataclasses import dataclass

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from tests.conformance import toy
from tests.conformance.sampler import Sampler


class Rejected(Exception):
    def __init__(self, status, message):
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}


@dataclass
class Server(Sampler):
    start_token: bool = False
    chats: bool = True
    switch: str | None = "reasoning_effort"  # the field that stops it from thinking
    models: tuple = ("toy",)
    api_key: str | None = None

    def __post_init__(self):
        super().__post_init__()
        self.requests = []
        self.in_flight = []

    async def __call__(self, scope, receive, send):
        incoming = Request(scope, receive)
        request = json.loads(await incoming.body() or "{}")
        self.requests.append((scope["path"], request, incoming.headers.get("authorization")))
        self.in_flight.append(request)
        # Requests that were sent together get to see each other.
        for _ in range(10):
            await asyncio.sleep(0)
        try:
            if self.api_key and incoming.headers.get("authorization") != f"Bearer {self.api_key}":
                raise Rejected(401, f"{incoming.headers.get('authorization')} is not the key")
            status, answer = self.respond(scope["path"], request)
        except Rejected as rejection:
            status, answer = rejection.status, rejection.body
        await asyncio.sleep(0)
        self.in_flight.remove(request)
        await Response(self.serialise(answer), status)(scope, receive, send)

    def serialise(self, answer):
        if isinstance(answer, list):
            return "".join(f"data: {json.dumps(event)}\n\n" for event in answer) + "data: [DONE]\n\n"
        return json.dumps(answer)

    def respond(self, path, request):
        routes = {
            "/v1/models": lambda _: {"data": [{"id": name} for name in self.models]},
            "/v1/chat/completions": self.chat,
            "/v1/completions": self.complete,
            "/v1/responses": self.responses,
            "/v1/choices": self.choices,
            "/v1/decisions": self.decisions,
            "/v1/systemone": self.systemone,
            "/tokenize": self.tokenize,
            "/detokenize": lambda request: {"prompt": toy.decode(request["tokens"])},
            "/vocabulary": self.vocabulary,
        }
        try:
            if path not in routes:
                raise Rejected(404, "no such route")
            if request.get("model", self.models[0]) not in self.models:
                raise Rejected(404, "no such model")
            return 200, routes[path](request)
        except Rejected as rejection:
            return rejection.status, rejection.body

    def encode(self, prompt):
        if not isinstance(prompt, str):
            return prompt
        ids = toy.encode(prompt)
        return [toy.START, *ids] if self.start_token and ids[0] != toy.START else ids

    def tokenize(self, request):
        if "messages" in request:
            return {"tokens": self.render(request)}
        return {"tokens": (self.encode if request["add_special_tokens"] else toy.encode)(request["prompt"])}

    def render(self, request):
        return toy.render(request["messages"], closed=not request.get("continue_final_message"))

    def thinks(self, request):
        return self.switch not in request

    def message(self, text, request):
        if "tools" in request:
            return {"tool_calls": [{"function": {"name": text, "arguments": "{}"}}]}
        return {"reasoning" if self.thinks(request) else "content": text}

    def vocabulary(self, request):
        return {"tokens": [{"token": toy.spell(i), "special": i in toy.SPECIAL} for i in range(len(toy.PIECES))]}

    def choices(self, request):
        context = self.encode(request["prompt"])
        scored = (self.score(context + toy.encode(option), request, 0) for option in request["options"])
        sums = np.array([sum(step.value for step in steps[len(context) :]) for steps in scored])
        shares = np.exp(toy.log_softmax(sums))
        return {"options": [{"logprob": s, "probability": p} for s, p in zip(sums, shares, strict=True)]}

    def shares(self, options, request):
        """Of a question's options, by their names."""
        return {name: rank / (len(options) * (len(options) + 1) / 2) for rank, name in enumerate(sorted(options), 1)}

    def decisions(self, request):
        shares = self.shares([choice["value"] for choice in request["questions"][0]["choices"]], request)
        return {"answers": [{"probabilities": [{"value": name, "probability": p} for name, p in shares.items()]}]}

    def systemone(self, request):
        return {"answers": {name: self.answer(question, request) for name, question in request["questions"].items()}}

    def answer(self, question, request):
        shares = self.shares(list(question["criteria"]), request)
        if question["type"] == "choice":
            return {"probabilities": shares, "confidence": (len(shares) * max(shares.values()) - 1) / (len(shares) - 1)}
        levels = {str(level): shares[name] for level, name in enumerate(question["criteria"])}
        return {"probabilities": levels, "score": sum(int(level) * share for level, share in levels.items())}

    def chat(self, request):
        if not (self.chats and isinstance(request["messages"], list)):
            raise Rejected(400, "messages: must be a list, for a model with a chat template")
        if request.get("top_logprobs", 0) > 20 or ("top_logprobs" in request and not request.get("logprobs")):
            raise Rejected(400, "top_logprobs: must be at most 20, with logprobs")
        prompt, count = self.render(request), request.get("top_logprobs", 0)
        sequences = [self.generate(prompt, request, count, index) for index in range(request.get("n", 1))]

        def part(steps, text):
            logprobs = {"content": [self.chat_entry(step) for step in steps]} if request.get("logprobs") else None
            ids = {"token_ids": [step.token for step in steps]} if request.get("return_token_ids") else {}
            message = self.message(text, request)
            return {"delta" if request.get("stream") else "message": message, "logprobs": logprobs, **ids}

        return self.reply(request, sequences, [(self.chat_steps(s, request), s.text) for s in sequences], part)

    def chat_steps(self, sequence, request):
        if request.get("return_token_ids"):
            return sequence.steps
        ids = [step.token for step in sequence.steps]
        shown = [
            step for i, step in enumerate(sequence.steps) if len(toy.decode(ids[:i], final=False)) < len(sequence.text)
        ]
        return [step for step in (sequence.steps if self.thinks(request) else shown) if step.token != toy.END]

    def chat_entry(self, step):
        return self.chat_token(step.token, step.value) | {"top_logprobs": [self.chat_token(*pair) for pair in step.top]}

    def chat_token(self, token, value):
        data = None if token in toy.SPECIAL else list(toy.PIECES[token])
        return {"token": toy.spell(token), "logprob": value, "bytes": data}

    def complete(self, request):
        given, count = request["prompt"], request.get("logprobs") or 0
        prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        sequences = [self.generate(self.encode(prompt), request, count) for prompt in prompts]
        shown = [self.legacy_steps(sequence, request, count) for sequence in sequences]

        def part(placed, text):
            return {"text": text, "logprobs": self.arrays(placed) if "logprobs" in request else None}

        reply = self.reply(request, sequences, shown, part)
        if "prompt_logprobs" in request:
            maps = self.score(sequences[0].prompt, request, request["prompt_logprobs"])[1:]
            reply["choices"][0]["prompt_logprobs"] = [None, *map(self.prompt_map, maps)]
        if request.get("return_token_ids"):
            reply["choices"][0]["token_ids"] = [step.token for step in sequences[0].steps]
        return reply

    def legacy_steps(self, sequence, request, count):
        """Steps with their offsets, and the text."""
        ids = sequence.prompt + [step.token for step in sequence.steps]
        echoed = self.score(sequence.prompt, request, count) if request.get("echo") else []
        steps = echoed + sequence.steps
        offsets = [self.offset(ids, position) for position in range(len(ids) - len(steps), len(ids))]
        return list(zip(steps, offsets, strict=True)), toy.decode(sequence.prompt) * bool(echoed) + sequence.text

    def offset(self, ids, position):
        return len(toy.decode(ids[:position], final=False))

    def arrays(self, placed):
        return {
            "tokens": [self.legacy_name(step.token) for step, _ in placed],
            "token_logprobs": [step.value for step, _ in placed],
            "top_logprobs": [None if step.value is None else self.legacy_map(step) for step, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }

    def legacy_name(self, token):
        return toy.spell(token, "bytes:")

    def legacy_map(self, step):
        return {self.legacy_name(token): value for token, value in (*step.top, (step.token, step.value))}

    def prompt_map(self, step):
        return {str(token): {"logprob": value} for token, value in ((step.token, step.value), *step.top)}

    def reply(self, request, sequences, shown, part):
        prompts = sequences[:1] if "messages" in request else sequences
        usage = {
            "prompt_tokens": sum(len(sequence.prompt) for sequence in prompts),
            "completion_tokens": sum(len(sequence.steps) for sequence in sequences),
        }
        choices = []
        for index, (sequence, (items, text)) in enumerate(zip(sequences, shown, strict=True)):
            groups = self.chunks(items, request) if request.get("stream") else [items]
            *texts, rest = self.texts(groups, text)
            choices += [{"index": index, **part(group, own)} for group, own in zip(groups, texts, strict=False)]
            choices.append({"index": index, **part(groups[-1], rest), "finish_reason": sequence.finish})
        if request.get("stream"):
            return [{"choices": [choice]} for choice in choices]
        ids = {"prompt_token_ids": sequences[0].prompt} if request.get("return_token_ids") else {}
        return {"choices": choices, "usage": usage, **ids}

    def texts(self, groups, text):
        """Each chunk's own, and for the last what is left."""
        texts = []
        for group in groups[:-1]:
            own = toy.decode([(item[0] if isinstance(item, tuple) else item).token for item in group])
            texts.append(own if text.startswith(own) else "")
            text = text.removeprefix(texts[-1])
        return [*texts, text]

    def responses(self, request):
        if "previous_response_id" in request:
            raise Rejected(404, "no such response")
        reply = self.chat(self.as_chat(request))
        (choice,) = reply["choices"]
        kind = "reasoning" if "reasoning" in choice["message"] else "message"
        entries = [self.response_entry(entry) for entry in choice["logprobs"]["content"]]
        part = {"type": "output_text", "text": choice["message"].get("content", ""), "logprobs": entries}
        response = {
            "status": "incomplete" if choice["finish_reason"] == "length" else "completed",
            "output": [{"type": kind, "content": [part]}],
            "usage": {"input_tokens": reply["usage"]["prompt_tokens"]},
        }
        if not request.get("stream"):
            return response
        return [event | {"sequence_number": number} for number, event in enumerate(self.events(response, entries))]

    def as_chat(self, request):
        system = [{"role": "system", "content": request["instructions"]}] if "instructions" in request else []
        fields = {name: request.get(name, 0) for name in ("temperature", "top_logprobs")}
        fields |= {"reasoning_effort": request["reasoning"]["effort"]} if "reasoning" in request else {}
        fields |= {name: value for name, value in request.items() if name == "chat_template_kwargs"}
        return fields | {
            "messages": system + request["input"],
            "max_tokens": request["max_output_tokens"],
            "logprobs": True,
        }

    def response_entry(self, entry):
        others = [other | {"bytes": other["bytes"] or []} for other in entry["top_logprobs"]]
        return entry | {"bytes": entry["bytes"] or [], "top_logprobs": others}

    def events(self, response, entries):
        def named(*kinds):
            return [{"type": f"response.{kind}"} for kind in kinds]

        deltas = [named("output_text.delta")[0] | {"delta": entry["token"], "logprobs": [entry]} for entry in entries]
        return [
            *named("created", "output_item.added", "content_part.added"),
            *deltas,
            *named("output_text.done", "content_part.done", "output_item.done"),
            named(response["status"])[0] | {"response": response},
        ]

    def chunks(self, items, request):
        """With a stop string, tokens are held back and leave together."""
        size = 3 if "stop" in request else 1
        return [*(items[start : start + size] for start in range(0, len(items), size)), []]
