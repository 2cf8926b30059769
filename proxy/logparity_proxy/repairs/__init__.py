"""The repairs that cost further upstream calls. A plan says which of them a request needs.

`rescore` measures generated tokens again, `prompt_scores` measures a prompt's, and `bias` picks tokens for a server
that cannot apply `logit_bias` or OpenAI's penalties.
"""
