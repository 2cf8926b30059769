"""A model that reads the tokens of many tasks in one pass, over a cache that they share."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from logparity_engine.passes import Decoder, Pass, Reach, Stores, describe, new_stores, tiles_in
from logparity_kernels.head import Head, Logits
from logparity_kernels.selection import Kernels
from logparity_kernels.tiles import Chain, by_kinship
from logparity_kernels.uploading import Arrays, bytes_needed, upload, upload_into

Work = Callable[[], None]

_INPUT_BYTES = 2**25  # 256 sequences of 16,000 tokens take half of it


class PackedNetwork:
    """Each slot keeps a token's keys, values and last hidden state. With the last, a cached token can be scored.

    All that a pass is told lies in one fixed buffer, so a recording of one pass can stand for any other of its size.
    Rows that fill a pass up to such a size go to a spare slot, after the `capacity` others.
    """

    def __init__(self, decoder: Decoder, head: Head, kernels: Kernels, states: Tensor) -> None:
        self.decoder = decoder
        self.head = head
        self.kernels = kernels
        self.states = states
        self.capacity = len(states) - 1
        self.device = states.device
        self.stores: list[Stores] = []
        self.recordings: dict[int, Work] = {}  # by the number of rows
        self._reaches: list[Reach] = []  # known after the first pass, as the stores are
        self._inputs = torch.empty(_INPUT_BYTES, dtype=torch.uint8, device=self.device)

    @property
    def bytes_per_token(self) -> int:
        return self.states[0].nbytes + sum(keys[0].nbytes + values[0].nbytes for keys, values in self.stores)

    @property
    def token_shapes(self) -> list[torch.Size]:
        """Of what a slot holds."""
        return [part.shape[1:] for part in (self.states, *(store for pair in self.stores for store in pair))]

    def resized(self, capacity: int) -> "PackedNetwork":
        """With an empty cache, all allocated now and not in the middle of a request."""
        stores = [new_stores(keys, keys.shape[1:], values.shape[1:], capacity + 1) for keys, values in self.stores]
        return self.on_cache(self.states.new_empty((capacity + 1, self.states.shape[1])), stores)

    def on_cache(self, states: Tensor, stores: list[Stores]) -> "PackedNetwork":
        network = PackedNetwork(self.decoder, self.head, self.kernels, states)
        network.stores, network._reaches = stores, self._reaches
        return network

    def compute(self, chains: Sequence[Chain], along: Arrays = ()) -> list[Tensor]:
        """What goes `along` shares the pass's upload. It is returned on the device, and valid until the next pass."""
        chains, count = by_kinship(chains), sum(len(chain.tokens) for chain in chains)
        size = min((size for size in self.recordings if size >= count), default=count)
        chains += self._filling(size - count)
        own = describe(chains, self._reaches)
        arrays = [*own, *along]
        fits = bytes_needed(arrays) <= len(self._inputs)
        uploaded = upload_into(self._inputs, arrays) if fits else upload(arrays, self.device)
        if fits and size in self.recordings:
            self.recordings[size]()
        else:
            self._run(chains, uploaded[: len(own)])
        return uploaded[len(own) :]

    def pass_of(self, size: int) -> Work:
        """One that computes whichever rows of this number are in the fixed buffer. For now, all are filling."""
        *fixed, paths = upload_into(self._inputs, describe(self._filling(size), self._reaches))
        to_the_end = self._inputs.view(paths.dtype)[paths.storage_offset() :]
        return partial(self._run, (), [*fixed, to_the_end])

    def logits(self, slots: Tensor) -> Logits:
        """For the token after each of these. Scoring and generating both come here."""
        return self.kernels.project(self.states.index_select(0, slots.to(self.device)), self.head)

    def _filling(self, count: int) -> list[Chain]:
        return [Chain(np.array([self.capacity], np.int32), [0])] * count

    def _run(self, chains: Sequence[Chain], described: Sequence[Tensor]) -> None:
        tokens, positions, slots, *_ = described
        step = Pass(
            kernels=self.kernels,
            chains=chains,
            tokens=tokens,
            positions=positions,
            slots=slots,
            tiles=tiles_in(described, self._reaches),
            stores=self.stores,
            slot_count=len(self.states),
        )
        self.states.index_copy_(0, slots, self.decoder(step).to(self.states.dtype))
        self._reaches = list(step.tiles)
