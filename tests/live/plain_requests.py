"""Fifty requests without logprobs, as clients send them, and the few that the proxy may answer differently."""

from tests.live.cases import FORCED_CALL, FRANCE, MIXED_TEXT, SCHEMA, TOOL
from tests.support.responses import RESPONSES
from tests.support.wire import CHAT, LEGACY

QUESTION = "What is the capital of France?"
STREAM = {"stream": True}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Rome"}'}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*messages, **fields):
    return (
        "POST",
        CHAT,
        {"messages": [*messages] or [said("user", QUESTION)], "max_tokens": 6, "temperature": 0} | fields,
    )


def legacy(**fields):
    return "POST", LEGACY, {"prompt": FRANCE, "max_tokens": 4, "temperature": 0} | fields


def response(**fields):
    return "POST", RESPONSES, {"input": QUESTION, "max_output_tokens": 16, "temperature": 0} | fields


def message(path="/v1/messages", **fields):
    return "POST", path, {"messages": [said("user", QUESTION)], "max_tokens": 6, "temperature": 0} | fields


REQUESTS = {
    "chat": chat(),
    "chat, streamed": chat(**STREAM),
    "chat, streamed with usage": chat(**STREAM, stream_options={"include_usage": True}),
    "chat to its end": chat(max_tokens=40),
    "chat with a system message": chat(said("system", "Be brief."), said("user", QUESTION)),
    "chat with a developer message": chat(said("developer", "Be brief."), said("user", QUESTION)),
    "chat of several turns": chat(said("user", "Hello"), said("assistant", "Hi."), said("user", QUESTION)),
    "chat with names": chat(said("user", QUESTION, name="reader")),
    "chat in parts": chat(
        said("user", [{"type": "text", "text": "What is"}, {"type": "text", "text": "two and two?"}])
    ),
    "chat of mixed scripts": chat(said("user", f"Repeat: {MIXED_TEXT}")),
    "chat with an empty message": chat(said("user", "")),
    "chat that ends with the assistant": chat(said("user", QUESTION), said("assistant", "The capital")),
    "chat with max_completion_tokens": chat(max_tokens=None, max_completion_tokens=3),
    "chat with nulls": chat(stop=None, n=None, tools=None, logprobs=None, seed=None),
    "chat with logprobs off": chat(logprobs=False),
    "chat with a stop": chat(stop=" of"),
    "chat with stops, streamed": chat(stop=["ital", "zzz"], **STREAM),
    "chat with two choices": chat(n=2, temperature=0.01, top_p=0.01),
    "chat with top_k": chat(top_k=1, temperature=2, seed=1),  # so hot that a dropped top_k always shows
    "chat with a bias": chat(logit_bias={"504": -100}),
    "chat with penalties": chat(presence_penalty=0.1, frequency_penalty=0.1, max_tokens=3),
    "chat with bookkeeping": chat(user="reader", metadata={"run": "1"}, store=False, service_tier="auto"),
    "chat with an unknown field": chat(vendor_hint={"a": 1}),
    "chat with a schema": chat(response_format=SCHEMA, max_tokens=24),
    "chat with tools": chat(tools=[TOOL]),
    "chat with a forced call": chat(**FORCED_CALL, max_tokens=40),
    "chat with a tool's result": chat(
        said("user", "Weather?"),
        said("assistant", "", tool_calls=[_CALL]),
        said("tool", "sunny", tool_call_id="call12345"),
    ),
    "chat above temperature 2": chat(temperature=2.5, top_p=0.0001, max_tokens=1),
    "chat past the context": chat(max_tokens=5000, stop=["."]),
    "completion": legacy(),
    "completion, streamed": legacy(**STREAM),
    "completion of ids": legacy(prompt=[504, 3575, 282, 4649, 314]),
    "completion of two prompts": legacy(prompt=[FRANCE, "1, 2, 3,"]),
    "completion with echo": legacy(echo=True),
    "completion with a stop": legacy(prompt="one two three one two three one", stop=["ree"], max_tokens=8),
    "completion of mixed scripts": legacy(prompt=MIXED_TEXT),
    "completion with a seed": legacy(seed=7, top_p=0.0001, temperature=0.5),
    "response": response(),
    "response, streamed": response(**STREAM),
    "response with instructions": response(instructions="Be brief.", input=[said("user", QUESTION)], store=False),
    "message": message(),
    "message, streamed": message(**STREAM, system="Be brief."),
    "a message's tokens": message("/v1/messages/count_tokens"),
    "tokens": ("POST", "/tokenize", {"prompt": MIXED_TEXT}),
    "tokens, as llama.cpp asks": ("POST", "/tokenize", {"content": MIXED_TEXT}),
    "text of tokens": ("POST", "/detokenize", {"tokens": [504, 3575]}),
    "models": ("GET", "/v1/models", None),
    "health": ("GET", "/health", None),
    "version": ("GET", "/version", None),
    "Ollama's version": ("GET", "/api/version", None),
}

_ENDING = {"chat that ends with the assistant": "the server does not close that message as the template does (C6)"}
_DROPPED = "the server drops the field, and the proxy honours or refuses it (F1)"

FATAL = {"mlx-lm": ("completion of ids", "completion of two prompts")}  # to the bare server
FEWEST_SERVED = {"llama-cpp-python": 33, "mlx-lm": 31}  # these lack the Responses and Anthropic routes

# For each server, exactly the requests that it serves and the proxy does not serve alike, each with the reason.
DIFFERENCES = {
    "vllm": {},
    "llama-cpp-python": dict.fromkeys(
        ("chat, streamed with usage", "chat with max_completion_tokens", "chat with two choices"), _DROPPED
    ),
    "mlx-lm": {
        **dict.fromkeys(("chat with two choices", "chat with a schema", "chat with a forced call"), _DROPPED),
        **dict.fromkeys(("completion with echo", "completion with a stop", "chat with stops, streamed"), _DROPPED),
        **dict.fromkeys(
            ("completion", "completion, streamed", "completion with a seed"), "the server drops the first space (L2)"
        ),
    },
    "sglang": _ENDING,
    "llamacpp": {
        **_ENDING,
        **dict.fromkeys(("chat with tools", "chat with a forced call", "completion with echo"), _DROPPED),
        "tokens": "the server reads no `prompt`, and answers with no tokens",
    },
    "ollama": {
        **dict.fromkeys(("chat with max_completion_tokens", "chat with two choices", "chat with a bias"), _DROPPED),
        "chat with top_k": _DROPPED,
        **{
            name: "the server wraps a prompt in the chat template (L4)"
            for name in REQUESTS
            if name.startswith("completion") and name not in ("completion of ids", "completion of two prompts")
        },
    },
}
