"""What several adapters share.

`server` is the base of each backend and `driver` of each driver; `openai_replies` reads OpenAI's routes. `probes` are
the experiments that fill a profile, and `marks` finds how a model sets its reasoning and calls apart. `stepping` and
`trie` score given tokens with the calls that a server offers.
"""
