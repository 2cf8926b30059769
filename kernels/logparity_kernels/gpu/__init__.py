"""The kernels for a GPU, in Triton.

A tile's shape decides the order of its sums, so shapes depend on the model alone, and nothing here is autotuned.
"""
