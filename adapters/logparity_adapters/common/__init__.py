"""What several adapters share.

`server` is the base of each backend and `driver` of each driver; `openai_replies` reads OpenAI's routes. `probes` are
the experiments that fill a profile, and `signature` the calls that show a change. `next_tokens` and
`trie` score given tokens with the calls that a server offers.
"""
