"""The requests of the zoo suite. A field's value may be a function of the oracle, for ids."""

from tests.live.cases import Case
from tests.support.wire import CHAT, LEGACY
from tests.zoo.scripts import CITY, TOOLS

FRANCE, OCTOPUS, WEATHER = "What is the capital of France?", "Show me an octopus.", "What is the weather in Paris?"
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 3}
CALL = {"id": "call12345", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def chat(say=FRANCE, *more, **fields):
    body = {"messages": [user(say), *more], "logprobs": True, "top_logprobs": 2, "max_tokens": 60, "temperature": 0}
    return Case(CHAT, body | fields, needs_template=True)


def legacy(say=FRANCE, begun="", **fields):
    body = {"prompt": lambda oracle: oracle.render({"messages": [user(say)]}) + begun, "logprobs": 2}
    return Case(LEGACY, body | {"max_tokens": 60, "temperature": 0} | fields, needs_template=True)


def token_of(oracle, text):
    return max(
        oracle.spelled.get(text) or oracle.spelled[f" {text}"]
    )  # an ordinary token comes after its byte fallback


def bias(text, value):
    return lambda oracle: {str(token_of(oracle, text)): value}


def ids(*texts):
    return lambda oracle: [token_of(oracle, text) for text in texts]


def until(marker, say, beyond, **fields):
    """As many tokens as a greedy reply has up to the one that holds the marker's first byte, and some more."""

    def count(oracle):
        tokens, written = oracle.encode_chat({"messages": [user(say)], **fields}), []
        while marker not in b"".join(oracle.pieces[token] for token in written):
            assert len(written) < 100, f"the model never says {marker}"
            written.append(int(oracle.logits(tokens + written)[-1].argmax()))
        return len(written) + beyond

    return count


BOTH = {
    "greedy": chat(),
    "no alternatives": chat(top_logprobs=0),
    "twenty alternatives": chat(top_logprobs=20),
    "one token": chat(max_tokens=1),
    "the server's defaults": chat(temperature=None, seed=2),
    "sampled": chat(**SAMPLED),
    "two choices": chat(n=2, **SAMPLED),
    "several turns": chat("Hello", assistant("Hi."), user("Is snow cold?")),
    "the other end token": chat("Name a colour."),
    "ids": chat("Name a colour.", return_token_ids=True),
    "prompt_logprobs": chat(prompt_logprobs=1, max_tokens=2),
    "pieces of characters": chat(OCTOPUS, top_logprobs=0),
    "cut inside a character": chat(OCTOPUS, top_logprobs=0, max_tokens=until(b"\xf0", OCTOPUS, 0)),
    "stop in the answer": chat(stop=["ital of"]),
    "stop at a boundary": chat(stop=[" of", "zzz"]),
    "stop that never comes": chat(stop=[" capital of Spain"]),
    "stop token": chat(stop_token_ids=ids(" of")),
    "min_tokens past the end": chat("Hello", min_tokens=26, max_tokens=30, top_logprobs=0),
    "min_tokens past a stop": chat(stop=[" capital", " user", "."], min_tokens=6),
    "penalties": chat(presence_penalty=1.5, frequency_penalty=0.5),
    "sampled penalties": chat(presence_penalty=1, temperature=0.7, seed=1),
    "ban": chat(logit_bias=bias("The", -100)),
    "sampled bias": chat(logit_bias=bias(" Paris", 3), **SAMPLED),
    "final assistant message": chat("Is snow cold?", assistant("Yes"), max_tokens=4, top_logprobs=0),
    "continued message": chat(FRANCE, assistant("The capital of"), continue_final_message=True),
    "no new turn": chat("Hello", assistant("Hi."), add_generation_prompt=False, max_tokens=2, top_logprobs=0),
    "schema": chat(response_format=SCHEMA, top_logprobs=0),
    "legacy greedy": legacy(),
    "legacy sampled": legacy(**SAMPLED),
    "legacy the other end token": legacy("Name a colour."),
    "legacy pieces of characters": legacy(OCTOPUS, logprobs=0),
    "legacy cut inside a character": legacy(OCTOPUS, logprobs=0, max_tokens=until(b"\xf0", OCTOPUS, 0)),
    "legacy stop": legacy(stop=["ital of"]),
    "legacy stop token": legacy(stop_token_ids=ids(" of")),
    "legacy min_tokens past a stop": legacy(stop=[" capital", " user", "."], min_tokens=6),
    "legacy penalties": legacy(presence_penalty=2, frequency_penalty=1),
    "legacy echo": legacy(echo=True, max_tokens=2),
    "legacy echo of odd text": legacy(prompt="Voilà 🦑 ~ A", echo=True, max_tokens=0),
}
THINKER = {
    "cut inside a thought": chat(max_tokens=8),
    "cut after a thought": chat(max_tokens=until(b"</think>", FRANCE, 0)),
    "stop in a thought": chat(stop=["ser asks"]),
    "thinking off": chat(**NO_THOUGHT),
    "no reasoning effort": chat(reasoning_effort="none", **SAMPLED),
    "no reasoning effort, prompt_logprobs": chat(reasoning_effort="none", prompt_logprobs=0, n=2, max_tokens=2),
    "continued after a thought": chat(FRANCE, assistant("The", reasoning_content="Hm."), continue_final_message=True),
    "padding id": chat(logit_bias=lambda oracle: {str(max(oracle.padding)): 100}, max_tokens=2),
    "tool call": chat(WEATHER, tools=TOOLS),
    "tool call, sampled": chat(WEATHER, tools=TOOLS, **SAMPLED),
    "tool call, thinking off": chat(WEATHER, tools=TOOLS, **NO_THOUGHT),
    "tool call, ids": chat(WEATHER, tools=TOOLS, return_token_ids=True),
    "tool call, penalties": chat(WEATHER, tools=TOOLS, presence_penalty=0.5),
    "tool call, bias": chat(WEATHER, tools=TOOLS, logit_bias=bias("Okay", -100)),
    "tool call, stop": chat(WEATHER, tools=TOOLS, stop=["Paris"]),
    "tool call, cut at its start": chat(
        WEATHER, tools=TOOLS, max_tokens=until(b"<tool_call>", WEATHER, 2, tools=TOOLS)
    ),
    "tool call, cut in its arguments": chat(WEATHER, tools=TOOLS, max_tokens=until(b"city", WEATHER, 2, tools=TOOLS)),
    "tool call, required": chat(WEATHER, tools=TOOLS, tool_choice="required"),
    "tool call, named": chat(
        WEATHER, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "get_weather"}}
    ),
    "tools that are not called": chat("Hello", tools=TOOLS),
    "tools that may not be called": chat("Hello", tools=TOOLS, tool_choice="none"),
    "a tool's result": chat(
        WEATHER,
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "content": "sunny", "tool_call_id": CALL["id"]},
        tools=TOOLS,
    ),
}
PIECES = {
    "byte fallback with a twin": chat(logit_bias=lambda oracle: {str(min(oracle.spelled["A"])): 100}, max_tokens=2),
    "legacy prompt of ids": legacy(prompt="Paris.", max_tokens=2, return_token_ids=True),
}
CASES = {"thinker": BOTH | THINKER, "pieces": BOTH | PIECES}

CHOICES = {
    "chat": {"messages": [user("Is snow cold?")], "options": ["Yes", "No"]},
    "chat, begun": {"messages": [user(FRANCE), assistant("The capital of France is")], "options": [" Paris", " cold"]},
}
