"""Runs in vLLM's environment, which TRL's client needs. Takes the URL and a list of calls, and prints their results."""

import json
import sys

from trl.generation.vllm_client import VLLMClient

client = VLLMClient(base_url=sys.argv[1])
print(json.dumps([getattr(client, method)(**arguments) for method, arguments in json.loads(sys.argv[2])]))
