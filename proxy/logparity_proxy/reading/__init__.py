"""Reads generated tokens as text and as a message."""
