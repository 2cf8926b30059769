"""Runs in SGLang's own environment: its unmodified client, against the URL given. Prints the results as JSON."""

import json
import sys

import cpu_shims  # noqa: F401  # the package imports GPU libraries even for its client
import sglang
from sglang.lang.backend.runtime_endpoint import RuntimeEndpoint


@sglang.function
def choose(s, prompt, choices):
    s += prompt + sglang.select("answer", choices)


@sglang.function
def generate(s, prompt):
    s += prompt + sglang.gen("answer", max_tokens=4, temperature=0, stop=".")


backend = RuntimeEndpoint(sys.argv[1])
selected = [choose.run(*case, backend=backend).get_meta_info("answer") for case in json.loads(sys.argv[2])]
prompt = "The capital of France is"
texts = [
    generate.run(prompt, backend=backend)["answer"],
    "".join(generate.run(prompt, backend=backend, stream=True).text_iter("answer")),
]
print(json.dumps({"selected": selected, "generated": texts, "model": backend.get_model_name()}))
