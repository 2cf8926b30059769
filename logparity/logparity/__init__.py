"""Logprobs with one meaning on every server."""
