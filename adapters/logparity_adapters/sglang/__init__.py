"""SGLang. Only `/generate` is right in every release, so everything that can goes there.

`backend` probes what its release and flags do. `driver` calls it with the fields from `parameters`, and `replies` reads
the entries. `chat_probe` and `chat_stream` do so for its chat route. `gate` keeps scoring alone on releases that mix up
a batch, and `faults` is for `/capabilities`.
"""
