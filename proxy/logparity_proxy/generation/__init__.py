"""Builds a reply from token ids, where the server's own cannot be relayed.

`pipeline` is the path of a request, in reading order. It uses `prompts` to turn text into ids that fit, and
`invariants` to check what the server sent. `fanout` runs several choices at once.
"""
