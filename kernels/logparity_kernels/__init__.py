"""Logprob kernels in Triton. Each has a torch twin, which is the CPU path."""
