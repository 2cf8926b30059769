"""A newcomer's first lines, run by another Python in another folder."""

import json
import os
import subprocess

from tests.support.choices import true_options

TEXT, PROMPT, OPTIONS = "The capital of France is Paris. Ein Café.", "The capital of France is ", ["Paris", "London"]
_PROGRAM = """
import json, sys, logparity
where, text, prompt, *options = sys.argv[1:]
client = logparity.Client(where) if "://" in where else logparity.Client.load(where)
values = [token.logprob for token in client.score(text).tokens[1:]]
values += [option.logprob for option in client.choose(prompt, options).options]
print(json.dumps([values, logparity.__file__, "torch" in sys.modules]))
"""


def assert_the_first_lines_give_the_truth(python, where, oracle, folder):
    """Returns the largest error."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, "-c", _PROGRAM, where, TEXT, PROMPT, *OPTIONS]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
    assert ended.returncode == 0, ended.stderr[-2000:]
    values, package, has_torch = json.loads(ended.stdout)
    assert ("site-packages" in package, has_torch) == (True, "://" not in where)
    ids = oracle.encode(TEXT)
    truth = [float(row[token]) for row, token in zip(oracle.logprobs(ids), ids[1:], strict=False)]
    truth += [option.logprob for option in true_options(oracle, PROMPT, OPTIONS, "")[1]]
    error = max(abs(value - true) for value, true in zip(values, truth, strict=True))
    assert error < 1e-3
    return error
