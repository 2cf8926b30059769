"""What a reply must be: types, vocabulary, parsing and rendering. No I/O.

`requests` validates what comes in. An adapter implements `backend`, describes its server in a `profile`, and gives
`entries`. `transcript` turns those into text with the `vocabulary`, and `rendering` writes OpenAI's shapes. `clauses`,
`errors` and `paths` define the names that callers see.
"""
