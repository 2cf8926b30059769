"""Ollama. It takes only text and gives no ids, so tokens are found again from their spelling.

`backend` describes each model from its metadata, its `modelfile` and a few `probes`, which show which of the `runners`
it has. `driver` generates and `scoring` lists, both through `native`, with the fields from `parameters`. `prompts` has
the server render messages, and `streams` reads its replies to their end. `replies` finds the tokens among the 20 that
it lists. Under llama-server `cut_replies` does that, and `naming` tells apart those that are spelled alike.
"""
