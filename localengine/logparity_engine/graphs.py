"""Records passes of a few sizes as CUDA graphs, which the host replays in one call in place of hundreds of launches."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from logparity_engine.packed import PackedNetwork, Work
from logparity_kernels.tiles import BLOCK, Chain

Recorder = Callable[[Work], Work]

# A larger pass keeps a GPU busy for longer than the host needs to launch it.
SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)
_CONTEXT = BLOCK + 3  # of the tokens on which a recording is tried
_log = logging.getLogger("logparity.engine")


def recorder_for(device: torch.device) -> Recorder | None:
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()  # only one runs at a time, so they can share their memory

    def record(work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            work()  # a kernel cannot be compiled while it is recorded
            with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                work()
        return graph.replay

    return record


def record_passes(network: PackedNetwork, record: Recorder, context_length: int) -> None:
    """For a network whose cache is not in use yet. It keeps no recording unless all give the bits of a usual pass."""
    sizes = [size for size in SIZES if _CONTEXT + size <= network.capacity and context_length > _CONTEXT]
    try:
        usual = [_states_of(network, count) for count in _counts(sizes)]
        network.recordings = {size: record(network.pass_of(size)) for size in reversed(sizes)}
        if not all(map(torch.equal, usual, (_states_of(network, count) for count in _counts(sizes)))):
            raise ArithmeticError("a replayed pass gave other bits")
    except Exception as error:  # capturing can fail in the driver, in torch or in Triton
        network.recordings = {}
        _log.warning("The engine runs without CUDA graphs, and so generates more slowly: %s", error)


def _counts(sizes: list[int]) -> list[int]:
    """Each size's fewest rows, which need the most filling."""
    return [smaller + 1 for smaller in (0, *sizes)][: len(sizes)]


def _states_of(network: PackedNetwork, count: int) -> Tensor:
    """Of so many tokens after one context."""
    size, context = network.head.matrix.outputs, np.arange(_CONTEXT, dtype=np.int32)
    slots = range(_CONTEXT, _CONTEXT + count)
    network.states[: slots.stop] = 0
    network.compute([Chain(context, [(slot + count) % size for slot in range(_CONTEXT)])])
    network.compute([Chain(np.append(context, np.int32(slot)), [slot % size]) for slot in slots])
    return network.states[: slots.stop].clone()
