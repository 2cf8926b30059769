"""A transformers model without its head, reading tokens of many tasks as one row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logparity_engine import attention
from logparity_kernels.head import Head, Logits
from logparity_kernels.selection import Kernels
from logparity_kernels.tiles import Chain, by_kinship


class PackedNetwork:
    """Each slot keeps a token's keys, values and last hidden state. With the last, a cached token can be scored."""

    def __init__(self, model: Any, head: Head, kernels: Kernels, capacity: int) -> None:
        """The model's attention must be `attention.NAME`."""
        self.model = model
        self.head = head
        self.kernels = kernels
        self.capacity = capacity
        self.device = head.matrix.packed.device
        self.stores: list[tuple[Tensor, Tensor]] = []
        self.states = torch.empty(capacity, head.matrix.inputs, dtype=model.dtype, device=self.device)

    @property
    def bytes_per_token(self) -> int:
        """Known after the first pass."""
        return self.states[0].nbytes + sum(keys[0].nbytes + values[0].nbytes for keys, values in self.stores)

    def resized(self, capacity: int) -> "PackedNetwork":
        """With an empty cache, all allocated now and not in the middle of a request."""
        network = PackedNetwork(self.model, self.head, self.kernels, capacity)
        network.stores = [attention.new_stores(keys, values, capacity) for keys, values in self.stores]
        return network

    def compute(self, chains: Sequence[Chain]) -> None:
        chains = by_kinship(chains)
        tokens = [token for chain in chains for token in chain.tokens]
        positions = [position for chain in chains for position in chain.positions]
        slots = np.concatenate([chain.path[chain.first :] for chain in chains])
        rows = torch.from_numpy(np.array([tokens, positions, slots], np.int64)).to(self.device)
        previous = attention.current.set(attention.Pass(self.kernels, chains, rows[2], self.stores, self.capacity))
        try:
            # Without a padding mask, transformers would read the jumps in position as borders and alter its mask.
            output = self.model.base_model(
                input_ids=rows[:1], position_ids=rows[1:2], attention_mask=torch.ones_like(rows[:1]), use_cache=False
            )
        finally:
            attention.current.reset(previous)
        self.states.index_copy_(0, rows[2], output.last_hidden_state[0].to(self.states.dtype))

    def logits(self, slots: Sequence[int]) -> Logits:
        """For the token after each of these. Scoring and generating both come here."""
        return self.kernels.project(self.states[torch.tensor(slots, device=self.device)], self.head)
