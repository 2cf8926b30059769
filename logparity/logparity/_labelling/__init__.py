"""Labelling a file of rows: reading it, filling in the prompt, and writing results that can be resumed."""
