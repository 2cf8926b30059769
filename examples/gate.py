"""Fails unless a server, with its repairs, keeps to the original model. Usage: python examples/gate.py URL"""

import sys

import logparity

server = logparity.Client(sys.argv[1])
report = logparity.check(server, only=["V1.temperature", "V2"])
comparison = logparity.compare("HuggingFaceTB/SmolLM2-135M-Instruct", server, "examples/prompts.txt")
print(report, comparison, sep="\n")
sys.exit(comparison.why_it_fails(max_kl=0.01) or not report.passed)
