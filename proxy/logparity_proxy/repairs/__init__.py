"""The repairs that cost further upstream calls. A plan says which of them a request needs.

`rescore` measures generated tokens again, `prompt_scores` measures a prompt's, and `bias` picks tokens for a server
that cannot apply `logit_bias` or OpenAI's penalties. `refine` gives entries chosen alternatives or a temperature, and
`lists` reads long lists of tokens for that and for ranks.
"""
