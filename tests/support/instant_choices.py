"""A stand-in for the proxy's `/v1/choices` that answers at once, with values that depend only on the prompt."""

import json
import zlib

from starlette.requests import Request
from starlette.responses import JSONResponse


class InstantChoices:
    def __init__(self):
        self.prompts = []
        self.failures = []  # statuses to answer with first

    async def __call__(self, scope, receive, send):
        body = json.loads(await Request(scope, receive).body())
        await self._answer(body.get("prompt") or body["messages"], body["options"])(scope, receive, send)

    def _answer(self, prompt, options):
        self.prompts.append(prompt)
        if self.failures:
            return JSONResponse({"error": {"message": "away", "code": None, "param": None}}, self.failures.pop())
        if len(prompt) > 1000:
            error = {"message": "prompt: too long", "code": "context_length_exceeded", "param": "prompt"}
            return JSONResponse({"error": error}, 400)
        best = zlib.crc32(str(prompt).encode()) % len(options)
        fixed = {"healed_logprob": 0.0, "greedy": False, "tokens": []}
        listed = [
            {"index": i, "text": text, "probability": float(i == best), "logprob": -len(prompt) - i, **fixed}
            for i, text in enumerate(options)
        ]
        return JSONResponse({"model": "instant", "best": best, "healed": "", "options": listed})
