"""A request as the worker thread sees it, and what every way of running one has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from logparity_contract.entries import Chunk, Entry
from logparity_engine.pictures import Pictures
from logparity_engine.sampling import Sampler

Scores = list[list[Entry]]


@dataclass(frozen=True, slots=True)
class Origin:
    owner: Hashable = None  # tasks with one owner share one turn; None stands for the task alone
    salt: str | None = None  # tasks share cached tokens only with those of the same salt
    pictures: Pictures | None = None  # only the plain path takes them, and it shares nothing
    saw_weights: Callable[[str], None] = lambda _version: None  # called before any result of them is given


@dataclass(eq=False, slots=True, kw_only=True)
class Task:
    """Score each branch after the context. With a sampler, then generate after the context and its only branch."""

    context: Sequence[int]
    branches: Sequence[Sequence[int]]
    alternatives: int
    sampler: Sampler | None
    origin: Origin
    send: Callable[[Scores | Chunk | Exception], None]
    weights: str = ""  # their version, from when the worker takes the task
    over: bool = False  # finished, failed or cancelled; the event loop sets it too

    @property
    def owner(self) -> Hashable:
        return self if self.origin.owner is None else self.origin.owner

    def give_scores(self, scores: Scores) -> None:
        self.send(scores)
        if self.sampler is None:
            self.over = True
        else:
            self.context, self.branches = [*self.context, *self.branches[0]], ()

    def give_chunk(self, chunk: Chunk) -> None:
        if chunk.finish:
            self.over = True
        self.send(chunk)

    def fail(self, error: Exception) -> None:
        self.over = True
        self.send(error)


class Runner(ABC):
    """Runs admitted tasks a step at a time. Only the worker thread calls it."""

    device: torch.device
    variance: str | None  # why a value's last bits may depend on the batch or the cache
    vocabulary_size: int
    context_length: int
    sees: bool = False  # whether it reads pictures
    capacity: int | None = None  # the tokens that the shared cache holds, where there is one

    @property
    @abstractmethod
    def running(self) -> list[Task]: ...

    @abstractmethod
    def admit(self, task: Task) -> bool:
        """Whether there was room. There always is while nothing runs."""

    @abstractmethod
    def step(self) -> list[Task]:
        """Returns the tasks that had to give up their room, youngest first."""

    @abstractmethod
    def retire(self) -> None:
        """Let go of the tasks that are over."""
