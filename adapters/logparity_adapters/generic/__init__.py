"""Any other server with OpenAI's routes. Nothing is assumed: each reply is checked against its own text.

`backend` probes its routes, with `experiments` for what its values mean. `driver` generates unstreamed and scores
through `echo`, and `replies` finds each token by its spelling.

Two servers have those routes and give them another meaning. Each has a `dialect`: `llama_cpp_python`, whose
`lookalikes` must be told apart, and `mlx_lm`.
"""
