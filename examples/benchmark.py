"""Scores multiple-choice questions as they are, and for each byte. Usage: python examples/benchmark.py URL"""

import json
import sys
from pathlib import Path

import logparity

client = logparity.Client(sys.argv[1])
questions = [json.loads(line) for line in Path("examples/quiz.jsonl").read_text(encoding="utf-8").splitlines()]
for normalize in ("none", "bytes"):
    right = 0
    for row in questions:
        options = [f" {choice}" for choice in row["choices"]]
        choices = client.choose(f"Question: {row['question']}\nAnswer:", options, normalize=normalize)
        right += choices.best.index == row["answer"]
    print(f"normalize={normalize}: {right} of {len(questions)} right")
