"""The checker: judges a server's logprobs over the wire, with a parser of its own.

`runner` takes each of the `cases` to a verdict. A case works with a `trial`: the server behind `probe` and `wire`,
prompts from `prompt_selection`, and a tolerance from its own `noise`. `replay` and `same_model` compare it with a
`reference`, and `reports` writes the results.
"""
