"""vLLM. Its OpenAI routes can give ids, so they serve as token routes too.

`backend` probes how it was launched. `driver` generates, `chat_parser` and `replies` read what comes back, and
`scoring` chooses between prompt logprobs and single steps on the prefix cache.
"""
