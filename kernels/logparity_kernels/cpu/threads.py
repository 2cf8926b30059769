"""Runs a kernel on torch's own threads. Numba's would be a second pool, and the two would spin on each other's cores.

Threads share out results and never a sum, so their number changes no bit.
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from logparity_kernels.cpu.compiling import helper, kernel

# Below this many operations, waking another thread costs more than it saves.
_WORTH_SHARING = 100_000

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
# From torch's stable C interface: torch_parallel_for(begin, end, grain, callback(begin, end, state), state).
_PARALLEL_FOR = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / _LIBRARY)).torch_parallel_for
_ADDRESS = ctypes.cast(_PARALLEL_FOR, ctypes.c_void_p).value
_LONG = ir.IntType(64)

# By name, because Numba cannot keep a function on disk that holds another compiled one.
_shares: dict[str, Any] = {}


def threaded(function: Any) -> Callable[..., None]:
    """`function(part, parts, ...)` does one share of the work. The result is called as `(cost, ...)`, and does all."""
    name = function.__name__
    _shares[name] = helper(function)

    def all_shares(address: int, parts: int, *arguments: Any) -> Any:
        return _in_parallel(name, address, parts, arguments)

    all_shares.__qualname__ = name
    compiled = kernel(all_shares)

    def run(cost: int, *arguments: Any) -> None:
        if not compiled(_ADDRESS, torch.get_num_threads() if cost >= _WORTH_SHARING else 1, *arguments):
            raise MemoryError  # a kernel raises nothing else

    return run


@intrinsic(prefer_literal=True)
def _in_parallel(typing: Any, name: Any, address: Any, parts: Any, arguments: Any) -> Any:
    """Returns whether every share was done."""
    share, kinds = _shares[name.literal_value], (types.int64, types.int64, *arguments)
    share.compile(kinds)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, function_address, count, packed = values
        state = cgutils.make_anonymous_struct(builder, [cgutils.true_byte, count, packed])
        state = cgutils.alloca_once_value(builder, state)
        callback = _callback(context, builder.module, share.overloads[kinds], state.type)
        kind = ir.FunctionType(ir.IntType(32), [_LONG, _LONG, _LONG, callback.type, state.type])
        parallel_for = builder.inttoptr(function_address, kind.as_pointer())
        error = builder.call(parallel_for, [_LONG(0), count, _LONG(1), callback, state])
        succeeded = builder.load(cgutils.gep_inbounds(builder, state, 0, 0))
        return builder.and_(cgutils.is_null(builder, error), cgutils.is_not_null(builder, succeeded))

    return types.boolean(name, types.int64, types.int64, arguments), generate


def _callback(context: Any, module: Any, share: Any, state_type: Any) -> Any:
    """A C function that does the shares from `begin` to `end`. The state has success, the parts and the arguments."""
    callback = ir.Function(module, ir.FunctionType(ir.VoidType(), [_LONG, _LONG, state_type]), "do_shares")
    callback.linkage = "internal"
    builder, (begin, end, state) = ir.IRBuilder(callback.append_basic_block()), callback.args
    parts, packed = (builder.load(cgutils.gep_inbounds(builder, state, 0, field)) for field in (1, 2))
    context.add_linking_libs([share.library])
    function, signature = context.declare_function(module, share.fndesc), share.signature
    with cgutils.for_range_slice(builder, begin, end, _LONG(1)) as (part, _):
        values = [part, parts, *cgutils.unpack_tuple(builder, packed)]
        status, _ = context.call_conv.call_function(builder, function, signature.return_type, signature.args, values)
        with builder.if_then(status.is_error):
            builder.store(cgutils.false_byte, cgutils.gep_inbounds(builder, state, 0, 0))
    builder.ret_void()
    return callback
