"""Ollama's routes for one model (server/routes.go)."""

import json
from contextlib import aclosing

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from .errors import Failure

_LEVELS = (None, True, False, "low", "medium", "high", "max")


def create_app(runner, name, modelfile, version):
    server = _Server(runner, f"{name}:latest", modelfile)
    listed = {"object": "list", "data": [{"id": server.name, "object": "model", "created": 1, "owned_by": "library"}]}
    running = {"models": [{"name": server.name, "context_length": runner.context_length}]}
    routes = [
        Route("/api/version", lambda _: JSONResponse({"version": version})),
        Route("/v1/models", lambda _: JSONResponse(listed)),
        Route("/api/ps", lambda _: JSONResponse(running)),
        Route("/api/show", server.show, methods=["POST"]),
        Route("/api/generate", server.generate, methods=["POST"]),
        Route("/api/chat", server.chat, methods=["POST"]),
        Route("/stand-in/loads", lambda _: JSONResponse(server.loads)),
    ]
    return Starlette(
        routes=routes, exception_handlers={Failure: lambda _, f: JSONResponse({"error": f.message}, f.status)}
    )


class _Server:
    def __init__(self, runner, name, modelfile):
        self.name, self.loads = name, 0
        self._runner, self._modelfile = runner, modelfile
        self._shifts = None
        self._able = ["completion"]  # server/images.go
        self._able += ["tools"] if "tools" in runner.template else []
        self._able += ["thinking"] if "<think>" in runner.template else []

    async def show(self, _):
        return JSONResponse(
            {
                "capabilities": self._able,
                "details": {"format": self._runner.format},
                "model_info": self._runner.info,
                "template": self._runner.template,
                "parameters": self._modelfile.shown(),
            }
        )

    async def generate(self, http):
        request = self._admit(await http.json())
        if not request.get("raw"):
            raise Failure(501, "only raw prompts are simulated")
        return await _answer(self._runner.generate(request, self._modelfile.options(request)), request)

    async def chat(self, http):
        request = self._admit(await http.json())
        options = self._modelfile.options(request)
        if request.get("_debug_render_only"):
            return JSONResponse({"_debug_info": {"rendered_template": await self._runner.render(request, options)}})
        return await _answer(self._runner.chat(request, options), request)

    def _admit(self, request):
        if not 0 <= request.get("top_logprobs", 0) <= 20:
            raise Failure(400, "top_logprobs must be between 0 and 20")
        if self.name.lower() not in (request["model"].lower(), f"{request['model'].lower()}:latest"):
            raise Failure(404, f"model '{request['model']}' not found")
        if request.get("think") not in _LEVELS:
            raise Failure(400, "invalid think value")
        if request.get("think") and "thinking" not in self._able:
            raise Failure(400, f'"{request["model"]}" does not support thinking')
        # server/sched.go: shifting is a flag of llama-server, so a request for the other way loads the model anew.
        if self._shifts is None or (self._runner.format == "gguf" and request.get("shift", True) != self._shifts):
            self._shifts, self.loads = request.get("shift", True), self.loads + 1
        return ({"think": True} if "thinking" in self._able else {}) | request


async def _answer(parts, request):
    if request.get("stream") is False:
        return JSONResponse(_joined([part async for part in parts]))
    first = await anext(parts, None)  # an error before it has a status

    async def lines():
        async with aclosing(parts):
            try:
                part = first
                while part is not None:
                    yield json.dumps({"done": False} | part) + "\n"
                    part = await anext(parts, None)
            except Failure as failure:
                yield json.dumps({"error": failure.message}) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


def _joined(parts):
    whole = {"done": False} | (parts[-1] if parts else {})
    if entries := [entry for part in parts for entry in part.get("logprobs", ())]:
        whole["logprobs"] = entries
    if "message" not in whole:
        return whole | {"response": "".join(part["response"] for part in parts)}
    texts = {name: "".join(part["message"].get(name, "") for part in parts) for name in ("content", "thinking")}
    return whole | {"message": whole["message"] | texts}
