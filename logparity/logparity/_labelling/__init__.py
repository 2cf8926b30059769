"""Labelling a file of rows: reading it, filling in the prompt, and writing results that can be resumed.

`run` takes each of the `rows` through the `template` to the proxy, and hands the results to `output` in input order.
"""
