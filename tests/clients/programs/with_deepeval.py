"""Runs in DeepEval's own environment. Takes the base URL, and prints G-Eval's score with the exchange behind it."""

import json
import sys

from deepeval.metrics import GEval
from deepeval.models import GPTModel
from deepeval.test_case import LLMTestCase, LLMTestCaseParams
from openai import DefaultHttpxClient

# So small a model keeps to G-Eval's format only under a schema.
FIELDS = {
    "reason": {"type": "string", "enum": ["I give it 8 or 9."]},
    "score": {"type": "integer", "enum": [*range(10)]},
}
VERDICT = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}
exchanges = []


def watch(response):
    exchanges.append({"request": json.loads(response.request.content), "reply": json.loads(response.read())})


judge = GPTModel(
    model="gpt-4o",
    base_url=sys.argv[1],
    api_key="none",
    generation_kwargs={"response_format": FORMAT, "max_tokens": 80},
    http_client=DefaultHttpxClient(event_hooks={"response": [watch]}),
)
metric = GEval(
    name="Correctness",
    evaluation_steps=["Check that the output answers the input."],
    evaluation_params=[LLMTestCaseParams.INPUT, LLMTestCaseParams.ACTUAL_OUTPUT],
    model=judge,
    async_mode=False,
)
metric.measure(LLMTestCase(input="What is the capital of France?", actual_output="Paris."), _show_indicator=False)
print(json.dumps({"score": metric.score, "exchanges": exchanges}))
