"""Each known fault of a real server: a request that shows it, and the clause that the server's own reply breaks."""

from dataclasses import dataclass

from tests.live.cases import CASES, SCHEMA, Case, bias, chat, legacy


@dataclass(frozen=True)
class Fault:
    server: str
    name: str
    clause: str
    case: Case
    stream: bool = False
    outcome: str = "right"  # or the code of the proxy's error; None for an error of the server's own

    def request(self, oracle):
        return self.case.request(oracle, stream=self.stream)


_BAD_REGEX = {"structured_outputs": {"regex": "("}}
_TOO_LONG = chat(say="word " * 2100, logprobs=False, top_logprobs=None)
_FAULTS = {
    "vllm": [
        ("displaced-top-k", "V2", chat(logit_bias=bias(" dog", 100), max_tokens=1)),
        ("displaced-twentieth", "V2", chat(logit_bias=bias(" dog", 100), max_tokens=1, top_logprobs=20)),
        ("fragment-bytes", "T1", CASES["chat fragments"]),
        ("key-collisions", "T2", CASES["legacy fragments"]),
        ("end-token", "C2", CASES["chat to the end token"]),
        ("stop-tokens", "C2", CASES["chat stop inside a token"], True),
        ("offsets", "L5", legacy()),
        ("grammar-mask", "V4", chat(response_format=SCHEMA, max_tokens=3)),
        ("hidden-token", "L2", legacy(echo=True, max_tokens=0)),
        ("stream-error", "F4", chat(**_BAD_REGEX), True, None),
    ],
    "vllm-processed": [
        ("temperature", "V1", CASES["chat temperature"]),
        ("top-p", "V4", CASES["chat top_p"], True),
    ],
    "vllm-logits": [("logits", "V4", legacy(max_tokens=1))],
    "vllm-logits-capped": [("logits", "V4", legacy(max_tokens=1), False, "unsupported_by_backend")],
    "sglang": [
        ("temperature", "V1", CASES["chat temperature"]),
        ("bias", "V1", CASES["chat ban"]),
        ("penalties", "V1", CASES["legacy penalties"]),
        ("grammar", "V4", chat(response_format=SCHEMA, max_tokens=3)),
        ("max-tokens-0", "F1", legacy(echo=True, max_tokens=0)),
        ("offsets", "L5", legacy()),
        ("error-shape", "F4", _TOO_LONG, False, "context_length_exceeded"),
    ],
    "sglang-plain": [("dropped-entries", "C2", CASES["chat fragments"], True)],
    "sglang-0.5.20": [
        ("repeated-alternatives", "V2", CASES["chat stop that never comes"], True),
        ("fragment-bytes", "T1", CASES["chat fragments"]),
    ],
    "sglang-0.3.0": [
        ("repeated-alternatives", "V2", chat()),
        ("resent-entries", "C2", chat(), True),
        ("first-input-entry", "L3", legacy(echo=True, max_tokens=1)),
        ("max-tokens-0", "L3", legacy(max_tokens=0)),
        ("ignored-bias", "B1", chat(logit_bias=bias("The", -100), max_tokens=1)),
    ],
    "llamacpp": [
        ("legacy-shape", "L1", legacy()),
        ("ignored-echo", "L1", legacy(echo=True, max_tokens=0, prompt="a 🦙")),
        ("merged-fragments", "T1", CASES["chat fragments"], True),
        ("stop-string", "C2", CASES["chat stop inside a token"]),
        ("more-choices-than-slots", "F1", CASES["chat three greedy choices"]),
    ],
}
FAULTS = [Fault(server, *row) for server, rows in _FAULTS.items() for row in rows]
