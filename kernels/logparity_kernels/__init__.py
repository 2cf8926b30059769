"""The engine's arithmetic. Each kernel is written twice: in Triton under `gpu`, and as its twin under `cpu`.

Every sum has one order, which depends on the model's shapes and a token's position alone. So a token's values have the
same bits whatever else is computed with it. `layers`, `tiles`, `head` and `rules` say what the kernels are given, and
`selection` uses a GPU's kernels only after they have agreed with their twins.
"""
