"""Runs in DSPy's own environment. Takes the base URL, the model and a question, and prints the result as JSON."""

import json
import sys

import dspy

url, model, question = sys.argv[1:]
options = {"temperature": 0.7, "max_tokens": 16, "cache": False, "num_retries": 0}
lm = dspy.LM(f"openai/{model}", api_base=url, api_key="none", logprobs=True, top_logprobs=5, **options)
(output,) = lm(question)
print(json.dumps({"text": output["text"], "entries": output["logprobs"]["content"]}))
