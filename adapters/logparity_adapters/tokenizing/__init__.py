"""Tokenizers without transformers: finding their files, reading them, and checking them against a server."""
