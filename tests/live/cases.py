"""The requests of the live suite."""

import string
from dataclasses import dataclass

from tests.support.wire import CHAT, LEGACY

TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
FORCED_CALL = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "get_weather"}}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "city", "schema": TOOL["function"]["parameters"]}}
FRANCE = "The capital of France is"
LLAMAS = "🦙 🦙 🦙 🦙 🦙 🦙"
MIXED_TEXT = "naïve 你好 🦙, said\n  the fox"


@dataclass(frozen=True)
class Case:
    path: str
    body: dict
    needs_template: bool

    @property
    def has_grammar(self):
        return "tools" in self.body or "response_format" in self.body

    @property
    def streams(self):
        """The forms in which it is sent."""
        return (False,) if "prompt_logprobs" in self.body else (False, True)

    def request(self, oracle, *, stream=False):
        """A field's value may be a function of the oracle, for ids."""
        body = {name: value(oracle) if callable(value) else value for name, value in self.body.items()}
        body = {name: value for name, value in body.items() if value is not None}
        streamed = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        return {"model": oracle.name, **body, **streamed}


def chat(say="What is the capital of France?", **fields):
    body = {"messages": [{"role": "user", "content": say}], "logprobs": True, "top_logprobs": 3}
    return Case(CHAT, body | {"max_tokens": 5, "temperature": 0} | fields, needs_template=True)


def legacy(needs_template=False, **fields):
    return Case(LEGACY, {"prompt": FRANCE, "logprobs": 3, "max_tokens": 4, "temperature": 0} | fields, needs_template)


def bias(text, value):
    return lambda oracle: {str(oracle.token(text)): value}


def tokens(*texts):
    return lambda oracle: list(map(oracle.token, texts))


def _dense_ban(oracle):
    values = [0] * len(oracle.pieces)
    values[oracle.token(" Paris")] = values[oracle.token(" the")] = -100
    return values


_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Name a colour."},
]

CASES = {
    "chat greedy": chat(),
    "chat no alternatives": chat(top_logprobs=0, max_tokens=2),
    "chat twenty alternatives": chat(top_logprobs=20, temperature=1.5, top_k=200, seed=3),
    "chat a hundred alternatives": chat(top_logprobs=100, max_tokens=2),
    "chat chosen tokens": chat(logprob_token_ids=tokens("The", " dog", "Paris"), temperature=0.7, seed=1, max_tokens=3),
    "chat several turns": chat(messages=_TURNS, max_tokens=None, max_completion_tokens=3),
    "chat to the end token": chat(max_tokens=30),
    "chat temperature": chat(temperature=0.5, seed=1),
    "chat top_p": chat(temperature=1, top_p=0.5, seed=1),
    "chat top_p zero": chat(temperature=1, top_p=0, max_tokens=2),
    "chat penalties": chat(presence_penalty=1.5, frequency_penalty=1, say="Say: no no no no", max_tokens=8),
    "chat ban": chat(logit_bias=bias("The", -100)),
    "chat forced token": chat(logit_bias=bias(" dog", 100), max_tokens=2),
    "chat fragments": chat(say=f"Repeat this: {LLAMAS}", max_tokens=12),
    "chat stop inside a token": chat(stop="ital of"),
    "chat stop at a boundary": chat(stop=[" of", "zzz"]),
    "chat stop that never comes": chat(stop=[" capital of Spain"]),
    "chat two choices": chat(n=2, temperature=0.8, seed=5, max_tokens=3),
    "chat three greedy choices": chat(n=3, max_tokens=2),
    "chat ids": chat(return_token_ids=True, max_tokens=30),
    "chat prompt_logprobs": chat(prompt_logprobs=1, max_tokens=1, messages=_TURNS[:2]),
    "chat schema": chat(response_format=SCHEMA, max_tokens=24),
    "chat forced tool call": chat(say="Weather in Paris?", max_tokens=60, **FORCED_CALL),
    "legacy greedy": legacy(),
    "legacy default length": legacy(max_tokens=None, logprobs=0),
    "legacy twenty alternatives": legacy(logprobs=20, max_tokens=2),
    "legacy sampled": legacy(temperature=0.7, top_p=0.9, seed=2),
    "legacy penalties": legacy(prompt="a b a b a b", presence_penalty=2, frequency_penalty=2, max_tokens=6),
    "legacy text bias": legacy(logit_bias={" Paris": -100, " the": -100}, max_tokens=2),
    "legacy dense bias": legacy(logit_bias=_dense_ban, max_tokens=1),
    "legacy sampled bias": legacy(logit_bias=bias(" dog", 100), temperature=1, max_tokens=2),
    "legacy end token": legacy(
        needs_template=True, prompt=lambda oracle: oracle.render(chat().body) + "The capital of France is Paris"
    ),
    "legacy fragments": legacy(prompt=LLAMAS, logprobs=5, max_tokens=5),
    "legacy stop": legacy(prompt="one two three one two three one", stop="ree o", max_tokens=8),
    "legacy two prompts twice": legacy(prompt=[FRANCE, "1, 2, 3,"], n=2, temperature=0.6, seed=4, max_tokens=2),
    "legacy ids": legacy(prompt=lambda oracle: oracle.encode(FRANCE), return_token_ids=True),
    "legacy prompt_logprobs": legacy(prompt_logprobs=2, max_tokens=1),
    "legacy a hundred prompt_logprobs": legacy(prompt="The fox sang opera", prompt_logprobs=100, max_tokens=1),
    "legacy chosen tokens": legacy(logprob_token_ids=tokens(" Paris", " dog"), logprobs=0, max_tokens=2),
    "echo": legacy(echo=True, max_tokens=2),
    "echo sampled": legacy(echo=True, max_tokens=2, temperature=0.5, seed=1),
    "echo only": legacy(prompt=MIXED_TEXT, echo=True, max_tokens=0),
    "echo no alternatives": legacy(echo=True, max_tokens=0, logprobs=0),
    "echo one token": legacy(prompt="The", echo=True, max_tokens=1),
    "echo as a harness sends it": legacy(
        prompt=lambda oracle: [oracle.encode(f"{FRANCE} {city}") for city in ("Paris", "Rome", "a small town")],
        echo=True,
        logprobs=1,
        max_tokens=1,
        seed=1234,
    ),
    "nothing generated": legacy(max_tokens=0),
    "mode temperature": legacy(logprobs_mode="temperature", temperature=0.6, seed=1),
    "mode temperature with top_p": legacy(logprobs_mode="temperature", temperature=0.6, top_p=0.8, seed=1),
    "mode temperature with top_k 1": legacy(logprobs_mode="temperature", temperature=0.6, top_k=1),
    "mode temperature above 1": legacy(logprobs_mode="temperature", temperature=1.4, top_k=5, seed=1, max_tokens=2),
    "mode temperature with a bias": legacy(
        logprobs_mode="temperature", temperature=0.6, seed=1, logit_bias=bias(" Paris", -5), max_tokens=2
    ),
    "mode temperature, chosen tokens": legacy(
        logprobs_mode="temperature", temperature=0.6, seed=1, logprob_token_ids=tokens(" dog"), max_tokens=2
    ),
    "mode temperature at zero": legacy(logprobs_mode="temperature"),
    "mode sampling": legacy(logprobs_mode="sampling", temperature=0.7, top_p=0.6, seed=1),
}

_QUESTION = {"role": "user", "content": "Is water wet? Answer yes or no."}
STORY = "The committee met on Tuesday to discuss the budget, and after a long debate it decided to wait. " * 4
CHOICES = {
    "24 letters": {"prompt": "Pick a letter.\nAnswer:\n", "options": list(string.ascii_uppercase[:24])},
    "trailing space": {"prompt": "The capital of France is ", "options": ["Paris", "London"]},
    "inside a word": {"prompt": "The capital of France is Par", "options": ["is", "ma", "ty town"]},
    "only some merge": {"prompt": "The answer is ", "options": ["42", "yes", "(none)"]},
    "one extends another": {
        "prompt": "I bought some",
        "options": [" cat", " cat food", " cat litter"],
        "terminator": ".",
    },
    "emoji and CJK": {"prompt": "Sign: 你", "options": ["好", "们", "🦙", " 🙂"]},
    "long prompt": {"prompt": STORY + "It met on ", "options": ["Tuesday", "Friday morning"]},
    "no shared token": {"prompt": "Th", "options": ["e end", "is"]},
    "chat": {"messages": [_QUESTION], "options": ["Yes", "No", " maybe so"]},
    "chat, begun": {"messages": [_QUESTION, {"role": "assistant", "content": "I think "}], "options": ["so", "not"]},
}
