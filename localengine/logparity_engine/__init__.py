"""The reference backend: any transformers causal language model.

`engine` turns requests into `tasks` for one worker thread. `batching` admits them and runs steps: one `packed` forward
pass over the cache of `prefixes`, then the kernels. `fitting` decides at load whether a model can be batched; otherwise
it takes the `plain` path.
"""
