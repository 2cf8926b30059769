"""Knows which models the upstream serves, what each was found to do, and whether that still holds.

`readiness` waits for the first probe, and starts a new `registry` when the upstream has been away. The registry knows
each key's models. A `watch` keeps one model's profile true while it is in use: it reads a `canary`, and probes again
in the background. An `audit` scores some replies a second time, and `soundness` keeps what it found. A model whose
tokenizer is missing has a `retry` in place of a watch. The `source` is all that they need from outside.
"""
