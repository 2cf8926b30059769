"""Reads generated tokens as text and as a message, in the same way for every backend.

`transcript` finds where the text ends. `spans` reads the tokens as reasoning, content, calls and delimiters, by the
model's format. `comparison` holds those spans against the message, and `slices` gives each part of the message the
entries that spell it. Where no server has written a message, `message` writes it from the spans.
"""
