"""What several adapters share.

`server` lists models and relays on OpenAI's routes, and `driver` is the base of each server's driver. `probes` are
the experiments that fill a profile. `stepping` and `trie` score given tokens with the calls that a server offers.
"""
