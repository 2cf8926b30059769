"""The public library.

`clients` are two thin classes over the same `calls` and `rows`, one blocking and one with `await`. `comparing` and
`checking` take several servers, so they are functions.
"""
