"""Writes a teacher's best tokens for each answer, to train a student on. Usage: python examples/distil.py URL"""

import math
import sys

import logparity

teacher = logparity.Client(sys.argv[1])
rows = teacher.score_rows("examples/chats.jsonl", assistant_only=True, alternatives=20, output="targets.jsonl")
for row in rows:
    answer = [best for best, counts in zip(row["top_logprobs"], row["mask"], strict=True) if counts]
    covered = sum(math.exp(logprob) for best in answer for logprob in best) / len(answer)
    print(f"line {row['line']}: {len(answer)} tokens, whose 20 best hold {covered:.0%} of the teacher's probability")
