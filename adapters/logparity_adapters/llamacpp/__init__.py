"""llama.cpp. Its native route takes and gives ids, but lists nothing for a token that ends inside a character.

`backend` probes it, `launch` reads its flags and `vocabulary` its tokens. `driver` generates with the fields from
`parameters`, `replies` finds the tokens left out, and `scoring` forces given tokens one call at a time. `chat` has the
calls to its chat route, and `chat_probe` finds out when chat can do without them.
"""
