"""What `score` and `compare` measure. Each gives one JSON document, from which `_reports` makes every view.

A `side` is a model behind a connection, in token ids. `windows` scores any number of tokens on a side, and `text_score`
sums up one text, or the assistant's `turns` in a conversation.

`comparison` takes each of the `prompts` to two sides, and asks `mismatches` whether they read it alike. Each token's
`divergence` is added to `differences` and a `breakdown`, which keep only sums, as `intervals` needs them.

`rollout_comparison` takes a file of `rollouts` to one side, sums up their `ratios`, and tries `meanings` on them,
with the settings that `samplers` finds.
"""
