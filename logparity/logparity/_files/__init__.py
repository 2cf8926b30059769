"""Reads files as people really save them.

`tables` gives the rows of a CSV (`dialects`), of JSONL (`reading`) or of a JSON array (`json_arrays`), without what was
`pasted` around them.
"""
