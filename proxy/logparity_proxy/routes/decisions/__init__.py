"""Answers typed questions about one input (D1 to D6).

`deciding` is the core: it asks each question as choices, in several orders. `openai` and `systemone` are the two APIs,
and only translate. `inputs` reads what OpenAI's takes as an input.
"""
