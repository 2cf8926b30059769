"""A prompt's pictures, as the model's forward pass takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Pictures:
    ids: list[int]  # the prompt up to the last token that stands for a picture
    whole: Mapping[str, Tensor]  # such as the pixels
    by_token: Mapping[str, Tensor]  # one value for each of `ids`, such as whether it is text

    def open(self, tokens: Sequence[int]) -> bool:
        """Whether these tokens begin with the pictures'."""
        return list(tokens[: len(self.ids)]) == self.ids

    def arguments(self, length: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """For a pass over `length` tokens, of which those after `ids` are text."""
        padded = {
            name: torch.nn.functional.pad(row, (0, length - len(self.ids))) for name, row in self.by_token.items()
        }
        given = {**self.whole, **padded}
        return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in given.items()}
