"""What the planner decides about one request."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from logparity_contract.backend import Detail
from logparity_contract.clauses import Clause, Repair
from logparity_contract.errors import Unsupported
from logparity_contract.formats import MessageStyle
from logparity_contract.requests import Timing
from logparity_contract.sampling import Mode, View
from logparity_proxy.planning.emulation import Adjustments

WITNESSES = 2  # the alternatives that both passes list at the least, so that they can be compared


class Strategy(Enum):
    TOKENS = auto()  # ids in, ids out
    CHAT = auto()  # the server's own message, beside our entries


@dataclass(frozen=True, slots=True, kw_only=True)
class Refinement:
    """What is made of raw entries, at further calls."""

    alternatives: int
    chosen: tuple[int, ...] = ()  # listed in their place
    temperature: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Distortion:
    """How the values of the generating pass may differ from raw ones."""

    stretch: tuple[float, float] = (1.0, 1.0)  # raw distances are shown ones times a number between these
    masks: bool = False  # whether any token may be missing, and not only unlikely ones
    penalises: bool = False
    biased: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True, kw_only=True)
class GeneratedValues:
    """How the generated tokens get their values."""

    alternatives: int  # asked of the server
    fewest: int = 0  # that an entry must have
    view: View | None = None  # the meaning asked of the generating pass; None where its values are of no use
    can_rescore: bool = False  # whether entries that arrive without all their values can be measured again
    refinement: Refinement | None = None
    distortion: Distortion | None = None  # None where the generating pass cannot check a rescoring

    @property
    def only_witness(self) -> bool:
        """Whether the generating pass gives values that serve only to check the rescoring."""
        return self.view is None and self.distortion is not None


@dataclass(frozen=True, slots=True, kw_only=True)
class PromptValues:
    """How the prompt's tokens get theirs."""

    alternatives: int
    apart: bool  # in calls of their own, as opposed to in the generating pass
    ranked: bool = False  # whether ranks are worth calls


class Plan(NamedTuple):
    """A tuple, since every request makes one and a frozen dataclass is slow to build."""

    strategy: Strategy
    fields: Mapping[str, Any]  # for the server, under OpenAI's names
    mode: Mode
    detail: Detail
    streams: bool = False  # whether the upstream is asked for a stream
    sends_media_with_ids: bool = False  # whether it needs a driver that is made for the conversation's media
    own_stops: bool = False  # whether the proxy ends the text, and the server is told of no stop strings
    style: MessageStyle | None = None  # where the proxy writes a message with reasoning or tool calls itself
    emulated: Adjustments | None = None  # what the proxy applies itself, token by token
    values: GeneratedValues | None = None  # None where the request asks for none
    prompt_values: PromptValues | None = None
    timing: Timing = "with-text"  # `auto` only where entries may come to trail
    repairs: tuple[Repair, ...] = ()
    misses: tuple[Unsupported, ...] = ()  # each refuses the request, unless inexact replies are accepted
    marks: tuple[Clause, ...] = ()  # missed by a reply without logprobs, which is served as the server would serve it

    @property
    def shown_tokens(self) -> frozenset[int]:
        """The special tokens that are part of the text, since they are delimiters."""
        return self.style.special_tokens if self.style else frozenset()

    @property
    def reads_values(self) -> bool:
        return not (self.values is None and self.prompt_values is None and self.emulated is None)

    @property
    def scores_prompt_apart(self) -> bool:
        return self.prompt_values is not None and self.prompt_values.apart
