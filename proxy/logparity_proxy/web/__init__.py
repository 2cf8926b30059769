"""What happens around every handler.

A request passes the `middleware` in order: it is observed, its errors are reported, its key is checked, and it is
admitted. Its `context` travels with it. `admission` bounds how many are served, `cancellation` ends the work of one
whose client has left, `responses` has what handlers return, and `metrics` counts and logs the outcome.
"""
