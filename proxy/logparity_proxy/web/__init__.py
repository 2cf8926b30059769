"""What happens around every handler.

A request passes the `middleware` in order: it is observed, its reply gets the upstream's `headers`, its errors are
reported, its key is checked, and it is admitted. Its `context` travels with it. `admission` bounds how many are
served, `cancellation` ends the work of one whose client has left, `passing` matches the routes of `--pass-through`,
`responses` has what handlers return, and `metrics` counts and logs the outcome.
"""
