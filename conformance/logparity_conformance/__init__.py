"""The checker: judges a server's logprobs over the wire, with a parser of its own."""
