"""The programs that run a model inside Ollama. Each spells, lists and counts tokens in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

from logparity_adapters.common.next_tokens import Row
from logparity_adapters.ollama import cut_replies, replies
from logparity_adapters.ollama.replies import Pick
from logparity_contract.entries import Json
from logparity_contract.profile import USUAL_ALTERNATIVES
from logparity_contract.vocabulary import Vocabulary


@dataclass(frozen=True)
class Runner:
    """Ollama's own, for GGUF models before 0.30."""

    needs_end_strings: ClassVar[bool] = True  # it may know only one of the end tokens, and would write the others out
    applies_stops: ClassVar[bool] = True
    # Otherwise the server cuts a long prompt, or a long reply's context, and does not say so.
    whole_context: ClassVar[Json] = {"truncate": False, "shift": False}

    spelling: Vocabulary  # the server's, in which the ids that pad the output layer have names
    options_to_draw: Json | None = None  # those under which it was seen to draw the token of a chosen rank

    def to_list(self, alternatives: int | None) -> int:
        return alternatives or 0

    def generated(self, end: Json) -> int:
        """How many tokens a reply had, with the one that ended it."""
        return int(end["eval_count"])

    def picks(self, listed: Sequence[Json], text: str | None, *, has_stops: bool) -> list[Pick] | None:
        tokens = replies.picked_tokens(listed, text, self.spelling)
        if tokens is None:
            return None
        pairs = zip(tokens, listed, strict=True)
        return [Pick(token, entry["logprob"], replies.row_of(entry, token, self.spelling)) for token, entry in pairs]

    def telling_part(self, row: Row) -> Row:
        """As much of a row as holds no end token without a name."""
        return row


class Mlx(Runner):
    """For safetensors models."""

    applies_stops = False

    def generated(self, end: Json) -> int:
        return int(end["eval_count"]) + int(end["done_reason"] == "stop")


class LlamaServer(Runner):
    """For GGUF models from 0.30 on."""

    needs_end_strings = False  # it would hold back, and so lose, every token that may begin one
    # Shifting is fixed at its launch, so `shift` would load the model anew after each request of another client.
    whole_context: ClassVar[Json] = {"truncate": False}

    def to_list(self, alternatives: int | None) -> int:
        """The list is also the proof that an entry is one token."""
        return USUAL_ALTERNATIVES

    def picks(self, listed: Sequence[Json], text: str | None, *, has_stops: bool) -> list[Pick] | None:
        return cut_replies.picks(listed, self.spelling, has_stops=has_stops)

    def telling_part(self, row: Row) -> Row:
        return list(takewhile(lambda pair: pair[0] is not None, row))
