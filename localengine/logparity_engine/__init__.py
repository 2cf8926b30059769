"""The reference backend: any transformers causal language model.

`engine` turns requests into `tasks` for one worker thread. `batching` admits them and runs steps: one `packed` forward
pass over the cache of `prefixes`, then the head. `path_choice` decides at load whether a model can be batched,
`replacing` its parts with the kernels; otherwise it takes the `plain` path. `invariance` finds out whether its bits are
fixed. A vision model always takes the plain path; its `processing` turns `data_urls` into the `pictures` that it reads.
"""
