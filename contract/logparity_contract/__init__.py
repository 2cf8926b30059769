"""What adapters, the engine and the proxy share. No I/O.

`requests` validates what comes in. An adapter implements `backend`, describes its server in a `profile`, and gives
`entries`, whose ids the `vocabulary` spells. `clauses`, `errors` and `paths` define the names that callers see.
"""
