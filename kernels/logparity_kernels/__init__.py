"""Logprob kernels in Triton. Each has a torch twin, which is the CPU path.

The `head` scores given tokens from hidden states, and the `sampler` draws the next one under each row's `rules`.
`selection` uses a `triton_` module only after it has agreed with its twin.
"""
