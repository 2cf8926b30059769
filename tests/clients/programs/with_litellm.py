import json
import sys

import litellm

url, model, text, question = sys.argv[1:]
reply = litellm.decisions(model=f"hosted_vllm/{model}", api_base=url, input=text, questions=[json.loads(question)])
print(json.dumps(reply.answers[0].probability))
