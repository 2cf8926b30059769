"""A transformers model without its head, reading tokens of many tasks as one row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logparity_engine import attention
from logparity_engine.layout import Span
from logparity_kernels.head import Head


class PackedNetwork:
    """Each slot keeps a token's keys, values and last hidden state. With the last, a cached token can be scored."""

    def __init__(self, model: Any, head: Head, capacity: int) -> None:
        """The model's attention must be `attention.NAME`."""
        self.head = head
        self.capacity = capacity
        self.stores: list[tuple[Tensor, Tensor]] = []
        self.model = model
        self._states = head.weight.new_empty(capacity, head.weight.shape[1])

    @property
    def bytes_per_token(self) -> int:
        """Known after the first pass."""
        return self._states[0].nbytes + sum(keys[0].nbytes + values[0].nbytes for keys, values in self.stores)

    def resized(self, capacity: int) -> "PackedNetwork":
        """With an empty cache, all allocated now and not in the middle of a request."""
        network = PackedNetwork(self.model, self.head, capacity)
        network.stores = [attention.new_stores(keys, values, capacity) for keys, values in self.stores]
        return network

    def compute(self, tokens: Sequence[int], spans: Sequence[Span]) -> None:
        """`tokens` has one id for each query of each span."""
        slots = np.concatenate([span.slots[span.queries] for span in spans])
        positions = np.concatenate([span.positions[span.queries] for span in spans])
        rows = torch.from_numpy(np.stack([np.array(tokens), positions, slots])).to(self._states.device)
        previous = attention.current.set(attention.Pass(spans, rows[2], self.stores, self.capacity))
        try:
            # Without a padding mask, transformers would read the jumps in position as borders and alter its mask.
            output = self.model.base_model(
                input_ids=rows[:1], position_ids=rows[1:2], attention_mask=torch.ones_like(rows[:1]), use_cache=False
            )
        finally:
            attention.current.reset(previous)
        self._states[rows[2]] = output.last_hidden_state[0].to(self._states.dtype)

    def states(self, slots: Sequence[int]) -> Tensor:
        return self._states[torch.tensor(slots, device=self._states.device)]
