"""A vector of 16 floats for Numba, which LLVM keeps in whatever SIMD registers the CPU has.

Each operation is rounded as IEEE 754 says, and the compiler may neither fuse nor reorder them. A lane's result
therefore depends on that lane's inputs alone. Arrays are flat, and no index is checked.
"""

import operator

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
# AVX-512 has 32 registers of a whole vector each. Numba compiles for this CPU, unless it is told of another.
HAS_WIDE_REGISTERS = "+avx512f" in (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
# Numba has no 16-bit floats, so they come as these integers.
_BFLOAT16, _FLOAT16 = types.uint16, types.int16

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


class _Lanes(types.Type):
    def __init__(self):
        super().__init__("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, _FLOATS)


_LANES = _Lanes()


def _broadcast(builder, number):
    first = builder.insert_element(_FLOATS(ir.Undefined), number, _INT(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _vectors(context, builder, signature, values):
    """A plain number stands for itself in every lane."""
    return [
        value if kind == _LANES else _broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _fused(builder, left, right, addend):
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{LANES}f32")
    return builder.call(function, [left, right, addend])


def _address(context, builder, array_type, array, index):
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _load_as(builder, address, kind):
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=2)


def _widened(builder, address, dtype):
    if dtype == _FLOAT16:
        return builder.fpext(_load_as(builder, address, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    if dtype == _BFLOAT16:
        halves = builder.zext(_load_as(builder, address, ir.VectorType(ir.IntType(16), LANES)), _INTS)
        return builder.bitcast(builder.shl(halves, _INTS([16] * LANES)), _FLOATS)
    return _load_as(builder, address, _FLOATS)


def _store_at(builder, address, vector):
    builder.store(vector, builder.bitcast(address, _FLOATS.as_pointer()), align=4)


def _lanewise(emit, *kinds):
    """The signature and code of an intrinsic. `emit` takes the builder, and each argument as a vector."""

    def generate(context, builder, signature, values):
        return emit(builder, *_vectors(context, builder, signature, values))

    return _LANES(*kinds), generate


def _define_operator(symbol, instruction):
    @intrinsic
    def apply(typing, left, right):
        return _lanewise(lambda builder, *vectors: getattr(builder, instruction)(*vectors), left, right)

    @overload(symbol)
    def choose(left, right):
        return (lambda left, right: apply(left, right)) if _LANES in (left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(typing, number):
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def fma(typing, left, right, addend):
    """`left * right + addend`, rounded once."""
    return _lanewise(_fused, left, right, addend)


@intrinsic
def if_less(typing, left, right, then, otherwise):
    def emit(builder, left, right, then, otherwise):
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return _lanewise(emit, left, right, then, otherwise)


@intrinsic
def low_bits_as_exponent(typing, lanes):
    def emit(builder, vector):
        return builder.bitcast(builder.shl(builder.bitcast(vector, _INTS), _INTS([23] * LANES)), _FLOATS)

    return _lanewise(emit, lanes)


@intrinsic
def swap_lanes(typing, lanes, distance):
    """Each lane trades with the one at this distance, which is a constant power of two."""
    if not isinstance(distance, types.IntegerLiteral):
        return None

    def generate(context, builder, signature, values):
        partners = _INTS([lane ^ distance.literal_value for lane in range(LANES)])
        return builder.shuffle_vector(values[0], values[0], partners)

    return _LANES(lanes, distance), generate


@intrinsic
def get_lane(typing, lanes, lane):
    return types.float32(lanes, types.intp), lambda context, builder, signature, values: builder.extract_element(
        *values
    )


@intrinsic
def with_lane(typing, lanes, lane, number):
    def generate(context, builder, signature, values):
        return builder.insert_element(values[0], values[2], values[1])

    return _LANES(lanes, types.intp, types.float32), generate


@intrinsic
def load(typing, array, index):
    """Of bfloat16, the even places fill the first half of the lanes, and the odd ones the second. That is cheapest."""

    def generate(context, builder, signature, values):
        address = _address(context, builder, array, *values)
        if array.dtype == _BFLOAT16:
            words = ir.VectorType(_INT, LANES // 2)
            pairs = _load_as(builder, address, words)
            even, odd = (
                builder.shl(pairs, words([16] * words.count)),
                builder.and_(pairs, words([-1 << 16] * words.count)),
            )
            return builder.bitcast(builder.shuffle_vector(even, odd, _INTS(list(range(LANES)))), _FLOATS)
        return _widened(builder, address, array.dtype)

    return _LANES(array, types.intp), generate


@intrinsic
def load_in_order(typing, array, index):
    def generate(context, builder, signature, values):
        return _widened(builder, _address(context, builder, array, *values), array.dtype)

    return _LANES(array, types.intp), generate


@intrinsic
def store(typing, array, index, lanes):
    def generate(context, builder, signature, values):
        _store_at(builder, _address(context, builder, array, *values[:2]), values[2])

    return types.void(array, types.intp, lanes), generate


def _transposed(builder, vectors):
    """Trades the two corners off the diagonal, in squares of every size."""
    for distance in (8, 4, 2, 1):
        lower = _INTS([lane + LANES - distance if lane & distance else lane for lane in range(LANES)])
        upper = _INTS([lane + LANES if lane & distance else lane + distance for lane in range(LANES)])
        vectors = [
            builder.shuffle_vector(
                vectors[row & ~distance], vectors[row | distance], upper if row & distance else lower
            )
            for row in range(LANES)
        ]
    return vectors


@intrinsic
def store_transposed(typing, target, index, array, places, first, width, column):
    """Stores 16 vectors. Lane `i` of vector `j` is `array[places[first + i] * width + column + j]`."""

    def generate(context, builder, signature, values):
        into, origin, source, table, start, step, shift = values
        vectors = []
        for lane in range(LANES):
            place = builder.load(builder.gep(_address(context, builder, places, table, start), [_INT(lane)]))
            address = _address(context, builder, array, source, builder.add(builder.mul(place, step), shift))
            vectors.append(_widened(builder, address, array.dtype))
        address = _address(context, builder, target, into, origin)
        for row, vector in enumerate(_transposed(builder, vectors)):
            _store_at(builder, builder.gep(address, [_INT(row * LANES)]), vector)

    return types.void(target, types.intp, array, places, types.intp, types.intp, types.intp), generate


@intrinsic
def prefetch(typing, array, index):
    """A hint, so the index may be past the end."""

    def generate(context, builder, signature, values):
        address = builder.bitcast(_address(context, builder, array, *values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        for_reading, second_level, of_data = _INT(0), _INT(2), _INT(1)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, second_level, of_data])

    return types.void(array, types.intp), generate


# A product's inner loop keeps a tuple of sums in registers, one for each of a tuple of `starts`.


@intrinsic
def zero_sums(typing, starts):
    def generate(context, builder, signature, values):
        return cgutils.pack_array(builder, [_FLOATS([0.0] * LANES)] * len(starts))

    return types.UniTuple(_LANES, len(starts))(starts), generate


@intrinsic
def add_sums(typing, sums, others):
    def generate(context, builder, signature, values):
        pairs = zip(*(cgutils.unpack_tuple(builder, value) for value in values), strict=True)
        return cgutils.pack_array(builder, [builder.fadd(*pair) for pair in pairs])

    return sums(sums, others), generate


@intrinsic
def add_products(typing, sums, array, starts, offset, lanes):
    """Adds `array[start + offset] * lanes` to each start's sum."""

    def widened(builder, address):
        if array.dtype == _FLOAT16:
            return builder.fpext(_load_as(builder, address, ir.HalfType()), ir.FloatType())
        if array.dtype == _BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(builder.load(address), _INT), _INT(16)), ir.FloatType())
        return builder.load(address)

    def generate(context, builder, signature, values):
        before, source, places, shift, factor = values
        after = []
        for total, start in zip(*(cgutils.unpack_tuple(builder, part) for part in (before, places)), strict=True):
            address = builder.gep(_address(context, builder, array, source, start), [shift])
            after.append(_fused(builder, _broadcast(builder, widened(builder, address)), factor, total))
        return cgutils.pack_array(builder, after)

    return sums(sums, array, starts, types.intp, lanes), generate
