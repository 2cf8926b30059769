"""The kernels for a CPU, compiled by Numba when first used."""
