"""A stand-in for the proxy's `/v1/choices` that answers at once, with values that depend only on the prompt."""

import json
import zlib

from starlette.requests import Request
from starlette.responses import JSONResponse


class InstantChoices:
    def __init__(self):
        self.reset()

    def reset(self):
        self.prompts, self.bodies, self.keys = [], [], set()
        self.failures = []  # statuses to answer with first
        self.checks = []  # the prompts that were asked again, to see whether the model is the same
        self.model, self.shift, self.context = "instant", 0, 1000
        self.before = None  # awaited with each body; it may give the response

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        body = json.loads(await request.body())
        self.keys.add(request.headers.get("authorization"))
        response = _aside(body) or (self.before and await self.before(body))
        if not response and not scope["path"].endswith("/v1/choices"):
            response = refusal(404)
        await (response or self._answer(body))(scope, receive, send)

    def _answer(self, body):
        prompt, options = body.get("prompt") or body["messages"], body["options"]
        if "user" in body:
            self.checks.append(prompt)
        else:
            self.prompts.append(prompt)
            self.bodies.append(body)
        if self.failures:
            return refusal(self.failures.pop())
        if len(prompt) > self.context:
            error = {"message": "prompt: too long", "code": "context_length_exceeded", "param": "prompt"}
            return JSONResponse({"error": error}, 400)
        best = zlib.crc32(str(prompt).encode()) % len(options)
        probabilities = [float(index == best) for index in range(len(options))]
        logprobs = [-len(prompt) - index - self.shift for index in range(len(options))]
        return reply(options, probabilities, logprobs, self.model)


def _aside(body):
    """For a client that asks whether this is a proxy, or what the model expects in place of the options."""
    if not body:
        return JSONResponse({"error": {"message": "required", "code": "invalid_value", "param": "options"}}, 400)
    if "top_logprobs" in body:
        return reply(["a"], [1], [-9], top_logprobs=[{"id": 1, "token": " the", "logprob": -0.5}])
    return None


def refusal(status, headers=None):
    return JSONResponse({"error": {"message": "away", "code": None, "param": None}}, status, headers)


def reply(options, probabilities, logprobs, model="instant", **further):
    fixed = {"healed_logprob": 0.0, "greedy": False, "tokens": [], "uncounted": 0.0}
    listed = [
        {"index": index, "text": text, "probability": probabilities[index], **fixed}
        | dict.fromkeys(("logprob", "counted_logprob"), logprobs[index])
        for index, text in enumerate(options)
    ]
    best = probabilities.index(max(probabilities))
    return JSONResponse({"model": model, "best": best, "healed": "", "options": listed, **further})
