"""Ollama. It takes only text and gives no ids, so tokens are found again from their spelling.

`backend` describes each model from its metadata. `driver` calls the native routes with the fields from `parameters`,
`prompts` has the server render messages, `streams` reads its replies to their end, and `replies` finds the tokens
among the 20 that it lists.
"""
