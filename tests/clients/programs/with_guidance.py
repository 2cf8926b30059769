"""Runs in guidance's own environment. Takes the base URL, the model, a question and the server's name."""

import json
import sys

from guidance import assistant, gen, select, user
from guidance import json as gen_json
from guidance.models import OpenAI
from guidance.models.experimental import SglangModel, VLLMModel
from guidance.registry import get_trace_handler
from guidance.trace import TokenOutput

url, model, question, server = sys.argv[1:]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
runs = {
    "text": (OpenAI, gen("answer", max_tokens=12, temperature=0.3)),
    "cut short": (OpenAI, gen("answer", max_tokens=4, temperature=0.3)),
    "json": (OpenAI, gen_json("answer", schema=CITY | {"additionalProperties": False}, max_tokens=6, temperature=0.01)),
}
if server == "vllm":
    runs["select"] = VLLMModel, select(["The city of Paris", "The city of London"], name="answer")
if server == "sglang":  # `select` would need --grammar-backend llguidance
    runs["select"] = SglangModel, gen("answer", regex="The city of (Paris|London)")

results = {}
for name, (kind, grammar) in runs.items():
    lm = kind(model, base_url=url, api_key="none", echo=False)
    with user():
        lm += question
    with assistant():
        lm += grammar
    path = get_trace_handler()[lm._id].path()
    tokens = [part.token for node in path for part in node.output if isinstance(part, TokenOutput)]
    results[name] = {"text": lm["answer"], "tokens": [[token.token, token.prob] for token in tokens]}
print(json.dumps(results))
