"""`GET /openapi.json`. The schemas are those that requests are validated with, and docs/http.md is made from it."""

import importlib.metadata
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.entries import Json
from logparity_contract.errors import ErrorCode
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.routes.about.meanings import FIELDS, OVERRIDES, REPLIES
from logparity_proxy.routes.choices.request import ChoicesRequest
from logparity_proxy.routes.decisions.openai import DecisionsRequest
from logparity_proxy.routes.decisions.systemone import SystemOneRequest
from logparity_proxy.routes.responses.request import ResponsesRequest
from logparity_proxy.routes.sglang.request import GenerateRequest
from logparity_proxy.routes.sglang.score import ScoreRequest
from logparity_proxy.routes.tokenizer import DetokenizeRequest, TokenizeRequest
from logparity_proxy.routes.vllm import InferenceRequest
from logparity_proxy.web.responses import JsonResponse


@dataclass(frozen=True, slots=True)
class _Route:
    path: str
    summary: str
    body: type[BaseModel] | None = None  # without one, the method is GET
    example: Json | None = None
    takes_model: bool = False  # in its query
    needs_key: bool = True


_TEXT = "The capital of France is"
_MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
_ROUTES = (
    _Route(
        paths.CHAT,
        "OpenAI's chat completions, with exact logprobs.",
        ChatRequest,
        {"messages": _MESSAGES, "max_tokens": 8, "logprobs": True, "top_logprobs": 3},
    ),
    _Route(
        paths.COMPLETIONS,
        "OpenAI's completions. With `echo` it scores the prompt.",
        CompletionRequest,
        {"prompt": _TEXT, "echo": True, "max_tokens": 0, "logprobs": 3},
    ),
    _Route(
        paths.CHOICES,
        "The probability of each of a list of options, of any length.",
        ChoicesRequest,
        {"prompt": _TEXT, "options": [" Paris", " London"]},
    ),
    _Route(
        paths.DECISIONS,
        "OpenAI's Decisions API: probabilities for typed questions about one input.",
        DecisionsRequest,
        {"input": "It is cold.", "questions": [{"type": "predicate", "instructions": "Is it a complaint?"}]},
    ),
    _Route(
        paths.SYSTEM_ONE,
        "The same in TypeSafe's shape, with that API's errors.",
        SystemOneRequest,
        {"state": "It is cold.", "questions": {"sad": {"type": "noul", "instructions": "Is it a complaint?"}}},
    ),
    _Route(
        paths.RESPONSES,
        "OpenAI's Responses API, with exact logprobs.",
        ResponsesRequest,
        {"input": _MESSAGES, "max_output_tokens": 16, "top_logprobs": 3},
    ),
    _Route(paths.TOKENIZE, "The ids that the model reads for a text or messages.", TokenizeRequest, {"prompt": _TEXT}),
    _Route(paths.DETOKENIZE, "The text of token ids.", DetokenizeRequest, {"tokens": [100, 101]}),
    _Route(
        paths.GENERATE,
        "SGLang's route for generating.",
        GenerateRequest,
        {"text": _TEXT, "sampling_params": {"max_new_tokens": 4}, "return_logprob": True},
    ),
    _Route(
        paths.SCORE,
        "SGLang's route for the probabilities of chosen next tokens.",
        ScoreRequest,
        {"query": _TEXT, "items": [""], "label_token_ids": [100, 101]},
    ),
    _Route(
        paths.INFERENCE,
        "vLLM's route from ids to ids.",
        InferenceRequest,
        {"token_ids": [100, 101], "sampling_params": {"max_tokens": 4, "logprobs": 1}},
    ),
    _Route(paths.MODELS, "The server's models."),
    _Route(paths.CAPABILITIES, "What is repaired or refused for each model.", takes_model=True),
    _Route(paths.VOCABULARY, "Every token with its bytes.", takes_model=True),
    _Route(paths.TOKENIZER_INFO, "The chat template and the special tokens.", takes_model=True),
    _Route(paths.HEALTH, "Whether the proxy is alive.", needs_key=False),
    _Route(paths.READINESS, "Whether it can serve requests.", needs_key=False),
    _Route(paths.OWN_METRICS, "Prometheus metrics; also at `/metrics`.", needs_key=False),
    _Route(paths.HOME, "A page that shows what is repaired, on which a prompt can be tried.", needs_key=False),
    _Route(paths.OPENAPI, "This description.", needs_key=False),
)
_NOT_JSON = {paths.HOME: "text/html", paths.OWN_METRICS: "text/plain"}
_ERROR_FIELDS = {
    "message": {"type": "string", "description": "The cause, with the clause and the remedy. Its wording may change."},
    "type": {"type": "string", "description": "OpenAI's kind of error"},
    "param": {"type": ["string", "null"], "description": "The field at fault"},
    "code": {
        "type": ["string", "integer", "null"],
        "description": f"The server's own, or one of {', '.join(f'`{code}`' for code in ErrorCode)}",
    },
    "clause": {"type": "string", "description": "The rule of the contract that could not be kept, if there is one"},
    "remedy": {"type": "string", "description": "What would help, if that is known"},
}


async def openapi(request: Request) -> Response:
    return JsonResponse(document())


@cache
def document() -> Json:
    error = {"type": "object", "properties": _ERROR_FIELDS, "required": ["message", "type", "param", "code"]}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "logparity",
            "version": importlib.metadata.version("logparity"),
            "description": "The routes that logparity answers itself. The server's others for inference are passed on.",
        },
        "servers": [{"url": "."}],
        "paths": {route.path: {"post" if route.body else "get": _operation(route)} for route in _ROUTES},
        "components": {
            "schemas": {
                "Error": {"type": "object", "properties": {"error": error}, "required": ["error"]},
                "TypeSafeError": {
                    "type": "object",
                    "properties": {"detail": {"type": ["array", "object"]}},
                    "required": ["detail"],
                },
            },
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: _Route) -> Json:
    description, schema = REPLIES[route.path]
    error = "TypeSafeError" if route.path == paths.SYSTEM_ONE else "Error"
    failure = {"application/json": {"schema": {"$ref": f"#/components/schemas/{error}"}}}
    operation: Json = {
        "summary": route.summary,
        "security": [{"key": []}, {}] if route.needs_key else [],
        "responses": {
            "200": {
                "description": description,
                "content": {_NOT_JSON.get(route.path, "application/json"): {"schema": schema}},
            },
            "default": {"description": "An error", "content": failure},
        },
    }
    if route.takes_model:
        model = {"name": "model", "in": "query", "description": FIELDS["model"], "schema": {"type": "string"}}
        operation["parameters"] = [model]
    if route.body:
        content = {"schema": _schema(route.path, route.body), "example": route.example}
        operation["requestBody"] = {"required": True, "content": {"application/json": content}}
    return operation


def _schema(path: str, body: type[BaseModel]) -> Json:
    schema = body.model_json_schema()
    parts = schema.pop("$defs", {})
    schema.pop("description", None)

    def written_out(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(written_out, node))
        if not isinstance(node, dict):
            return node
        node = parts[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        return {name: written_out(value) for name, value in node.items() if name != "title"}

    for name, field in schema["properties"].items():
        field = OVERRIDES.get((path, name)) or written_out(field)
        schema["properties"][name] = ({"description": FIELDS[name]} if name in FIELDS else {}) | field
    return schema
