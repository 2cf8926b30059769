"""Gives the enums and booleans of a reply in JSON their probabilities (C8).

`schemas` finds those fields and their allowed values, `places` finds each in the text that the model wrote, and
`scoring` scores every allowed value there.
"""
