"""Floats as integers of the same order, which can be bisected exactly and can carry a token id."""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(-(2**63))
_LOW_31 = tl.constexpr(2**31 - 1)


@triton.jit
def to_ordinal(value):
    bits = tl.where(value == 0, 0.0, value).to(tl.int32, bitcast=True)  # the two zeros are a tie
    return (bits ^ ((bits >> 31) & _LOW_31)).to(tl.int64)


@triton.jit
def from_ordinal(ordinal):
    bits = ordinal.to(tl.int32)
    return (bits ^ ((bits >> 31) & _LOW_31)).to(tl.float32, bitcast=True)


@triton.jit
def to_key(value, token):
    """The larger key has the larger value or, among equals, the lower id."""
    return (to_ordinal(value) << 32) | (token ^ _LOW_31).to(tl.int64)


@triton.jit
def from_key(key):
    return from_ordinal(key >> 32), (key & _LOW_31) ^ _LOW_31
