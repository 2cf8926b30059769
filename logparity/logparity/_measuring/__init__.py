"""What `score` and `compare` measure. Each gives one JSON document, from which `_showing` makes every view.

`connecting` turns a URL or a model's name into a `side`, which speaks only the contract's routes, to a proxy that runs
elsewhere or in this process. `windows` scores any number of tokens on a side, and `text_score` sums up one text.

`comparison` takes each of the `prompts` to two sides, and asks `mismatches` whether they read it alike. Each token's
`divergence` is added to `differences` and a `breakdown`, which keep only sums, as `intervals` needs them.

`rollout_comparison` takes a file of `rollouts` to one side, sums up their `ratios`, and tries `meanings` on them,
with the settings that `samplers` finds.
"""
