"""Decides how a request is served, or why it is refused, before anything is generated.

`planner` is a pure function from a request, a profile and the policy to a `plan`, and `values` is the part of it
that finds a source for logprobs. `refusals` has the words for what cannot be done, `emulation` says when the proxy may
pick tokens itself, and `budget` bounds a plan's cost.
`capabilities` plans a sample request for each clause, to report what a backend can do.
"""
