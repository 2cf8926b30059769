"""Every field of every route at its largest, in a request that multiplies it as far as the route allows."""

import types
import typing

import orjson

from logparity_contract import paths
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.routes import embeddings, tokenizer, vllm
from logparity_proxy.routes.choices.request import ChoicesRequest
from logparity_proxy.routes.decisions.openai import DecisionsRequest
from logparity_proxy.routes.decisions.systemone import SystemOneRequest
from logparity_proxy.routes.messages.request import MessagesRequest
from logparity_proxy.routes.responses.request import ResponsesRequest
from logparity_proxy.routes.sglang import score
from logparity_proxy.routes.sglang.request import GenerateRequest
from logparity_proxy.routes.trajectories.trainers import FinishRequest

ONE_TRAJECTORY = "/trajectories/{}"
_TURN = [{"role": "user", "content": "Hi"}]
_TEXTS = [f"{number:04}" for number in range(1024)]
_CHAT = {"messages": _TURN, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 1}
_SAMPLING = {"n": 128, "logprobs": 20, "max_tokens": 1}
_QUESTION = {"type": "choice", "instructions": "a", "choices": [{"value": text} for text in _TEXTS[:16]]}
_CRITERIA = {"type": "choice", "criteria": dict.fromkeys(_TEXTS[:255])}
_NATIVE = {"return_logprob": True, "top_logprobs_num": 20}

# For each route its fields, and requests with as many choices, prompts, options or items as it takes.
ROUTES = {
    paths.CHAT: (ChatRequest, [_CHAT]),
    paths.CHAT_BATCH: (ChatRequest, [_CHAT | {"n": 1, "messages": [_TURN] * 128}]),
    paths.COMPLETIONS: (
        CompletionRequest,
        [_SAMPLING | {"prompt": "a", "echo": True}, _SAMPLING | {"prompt": _TEXTS * 4, "n": 1, "stream": True}],
    ),
    paths.CHOICES: (
        ChoicesRequest,
        [
            {"prompt": "a", "options": _TEXTS, "normalize": "unconditional", "baseline_prompt": "b"},
            {"messages": _TURN, "options": _TEXTS, "literal": {"messages[0]": [[0, 1]]}},
        ],
    ),
    paths.DECISIONS: (DecisionsRequest, [{"input": "a", "questions": [_QUESTION] * 400}]),
    paths.SYSTEM_ONE: (SystemOneRequest, [{"state": "a", "questions": dict.fromkeys(_TEXTS[:400], _CRITERIA)}]),
    paths.RESPONSES: (
        ResponsesRequest,
        [{"input": "Hi", "top_logprobs": 20, "max_output_tokens": 500, "stream": True}],
    ),
    paths.GENERATE: (
        GenerateRequest,
        [
            _NATIVE | {"text": _TEXTS * 4, "sampling_params": {"max_new_tokens": 1}},
            {"text": _TEXTS, "return_logprob": True, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 0}},
        ],
    ),
    paths.SCORE: (
        score.ScoreRequest,
        [{"query": "a", "items": _TEXTS * 4, "label_token_ids": list(range(300, 320))}],
    ),
    paths.INFERENCE: (vllm.InferenceRequest, [{"token_ids": [5], "sampling_params": _SAMPLING}]),
    ONE_TRAJECTORY + paths.CHAT: (ChatRequest, [_CHAT]),
    ONE_TRAJECTORY + paths.MESSAGES[0]: (MessagesRequest, [{"messages": _TURN, "max_tokens": 500, "stream": True}]),
    ONE_TRAJECTORY + "/finish": (FinishRequest, [{}]),
    paths.TOKENIZE: (tokenizer.TokenizeRequest, [{"prompt": "a", "return_token_strs": True}]),
    paths.DETOKENIZE: (tokenizer.DetokenizeRequest, [{"tokens": [5]}]),
    paths.EMBEDDINGS: (embeddings._EmbeddingsRequest, [{"input": "a"}]),
}
# These hold the fields of a completion.
_NESTED = "sampling_params"


def _values(size):
    """By type. A few are written out at once, so that the test itself stays small."""
    text = "x" * size

    def repeated(unit):
        return orjson.Fragment(b"[%s%s]" % ((unit + b",") * (size // (len(unit) + 1)), unit))

    function = {"name": "f", "description": text, "parameters": {"type": "object"}}
    return {
        int: [2**31 - 1, 128, 20],
        float: [1e308],
        str: [text, "\U0001f999" + text],
        list: [
            *map(repeated, (b"256", b'"a"', b"[5]", orjson.dumps(_TURN[0]))),
            [text],
            [{"role": "user", "content": text}],
            [{"type": "function", "function": function, **function}],
        ],
        dict: [
            {"a": text},
            {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": text}}},
            {"prompt": repeated(b"[0,1]")},
        ],
    }


def _types(annotation):
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return {kind for part in typing.get_args(annotation) for kind in _types(part)}
    if origin is typing.Annotated:
        return _types(typing.get_args(annotation)[0])
    return {str, list, dict} if annotation in (typing.Any, object) else {origin or annotation}


def _fields(shape):
    """With one that the route does not know, which may be passed on with each call."""
    return {name: _types(field.annotation) for name, field in shape.model_fields.items()} | {"vendor": {str, list}}


def every_field(chance, sizes):
    """Yields a name, a path and a body for each field of each route, with each value that its type can have."""
    by_size = {size: _values(size) for size in sizes}
    for path, (shape, requests) in ROUTES.items():
        for number, request in enumerate(requests):
            places = [((), field) for field in _fields(shape).items()]
            places += [((_NESTED,), field) for field in _fields(CompletionRequest).items() if _NESTED in request]
            for holder, (name, kinds) in places:
                for kind in (kind for kind in (int, float, str, list, dict) if kind in kinds):
                    for at in range(len(by_size[sizes[0]][kind])):
                        value = by_size[size := chance.choice(sizes)][kind][at]
                        changed = {_NESTED: request[_NESTED] | {name: value}} if holder else {name: value}
                        label = f"{path} #{number} {'.'.join((*holder, name))}: {kind.__name__} #{at} of {size}"
                        yield label, path.format(name), orjson.dumps(request | changed)
