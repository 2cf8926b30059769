"""SGLang's own API, in front of any backend.

`handler` serves `/generate`, which `request` reads as a completion and `rendering` writes. `selecting` finds the calls
that its client makes for a `select`, and `score` serves `/v1/score`.
"""
