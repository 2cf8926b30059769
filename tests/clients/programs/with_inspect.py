"""Runs in inspect-ai's own environment. Takes the base URL, the model and a question, and prints the result as JSON."""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample

url, model, question = sys.argv[1:]
options = {"temperature": 0.7, "max_tokens": 16, "max_retries": 0, "display": "none"}
task = Task([Sample(question)])
(log,) = eval(task, model=f"openai/{model}", model_base_url=url, logprobs=True, top_logprobs=5, **options)
assert log.status == "success", log.error
output = log.samples[0].output
print(json.dumps({"text": output.completion, "entries": output.choices[0].logprobs.model_dump()["content"]}))
