"""The plain path, for an architecture that cannot be batched: the model's own forward pass, one task at a time.

Logits are read on the CPU, so it also serves on a GPU whose kernels cannot be used.
"""

import copy
import inspect
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from logparity_contract.entries import Entry
from logparity_contract.errors import ApiError, SetupError
from logparity_engine.batch_limits import is_out_of_memory, no_memory
from logparity_engine.pictures import Pictures
from logparity_engine.tasks import Runner, Task
from logparity_engine.values import Draws, entry_from, measures
from logparity_kernels.selection import TWINS
from logparity_kernels.uploading import upload

# Tokens per forward pass. It bounds the logits held at once, and how long a cancelled request keeps the device.
CHUNK = 256
# Each running task has a cache of its own.
_MAX_RUNNING = 16
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by architecture and transformers release


@dataclass(slots=True)
class Context:
    """The tokens that one sequence has read so far."""

    tokens: list[int] = field(default_factory=list)
    cache: Any = None
    pictures: Pictures | None = None  # which the first pass must read whole

    def fork(self) -> "Context":
        return Context(list(self.tokens), copy.deepcopy(self.cache), self.pictures)


class PlainNetwork:
    """A transformers model as a function from tokens to float32 logits, with a cache where that is exact."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.device = model.device
        parameters = inspect.signature(model.forward).parameters
        self._trims_logits = "logits_to_keep" in parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
        if self._cache_argument and not self._cache_is_exact():
            self._cache_argument = None
        if not self.caches and not self._reads_alike_in_parts():
            raise SetupError(
                "This model's logits are not finite, or depend on later tokens.",
                "Check --model and --dtype",
                setting="model",
            )

    @property
    def caches(self) -> bool:
        return self._cache_argument is not None

    def extend(self, context: Context, tokens: Sequence[int], *, rows: int) -> Tensor:
        """Read `tokens`, and return the logits after each of the last `rows` of them."""
        is_from_the_start = not (self.caches and context.tokens)
        context.tokens += tokens
        options: dict[str, Any] = {"use_cache": self.caches}
        if context.pictures and is_from_the_start:
            options |= context.pictures.arguments(len(context.tokens), self.device, self._model.dtype)
        if self._trims_logits:
            options["logits_to_keep"] = rows
        if self._cache_argument:
            options[self._cache_argument] = context.cache
        ids = torch.tensor([tokens if self.caches else context.tokens], device=self.device)
        output = self._model(input_ids=ids, **options)
        if self._cache_argument:
            context.cache = getattr(output, self._cache_argument)
        logits: Tensor = output.logits[0, -rows:].float().cpu()
        return logits

    def _cache_is_exact(self) -> bool:
        """Some architectures cannot continue from a cache by several tokens, and do not say so."""
        try:
            return self._reads_alike_in_parts()
        except Exception:  # whatever the model's code runs into
            return False

    def _reads_alike_in_parts(self) -> bool:
        tokens, context = list(range(3, 12)), Context()
        whole = self.extend(Context(), tokens, rows=len(tokens))
        parts = [self.extend(context, part, rows=len(part)) for part in (tokens[:4], tokens[4:8], tokens[8:])]
        return agree(torch.cat(parts), whole, self._model.dtype)


def agree(logits: Tensor, truth: Tensor, dtype: torch.dtype) -> bool:
    """Whether logits differ by no more than rounding does, judged by their own spread."""
    ours, theirs = (part - part.mean(1, keepdim=True) for part in (logits, truth))
    return bool((ours - theirs).std() <= (1e-3 if dtype == torch.float32 else 0.1) * theirs.std())


class PlainRunner(Runner):
    """Tasks take turns, a forward pass each."""

    variance = "it runs in torch's own arithmetic"

    def __init__(self, network: PlainNetwork, *, vocabulary_size: int, context_length: int, sees: bool = False) -> None:
        self.sees = sees
        self.device = network.device
        self.vocabulary_size = vocabulary_size
        self.context_length = context_length
        self._network = network
        self._turns: deque[tuple[Task, Iterator[None]]] = deque()

    @property
    def running(self) -> list[Task]:
        return [task for task, _ in self._turns]

    def admit(self, task: Task) -> bool:
        # Some vision models keep the positions of the prompt that they last read on themselves, not in its cache.
        if fits := len(self._turns) < (1 if self.sees else _MAX_RUNNING):
            self._turns.append((task, self._passes(task)))
        return fits

    def step(self) -> list[Task]:
        task, passes = self._turns[0]
        self._turns.rotate(-1)
        try:
            next(passes, None)
        except ApiError as error:
            task.fail(error)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            task.fail(no_memory())
        return []

    def retire(self) -> None:
        self._turns = deque(turn for turn in self._turns if not turn[0].over)

    def _passes(self, task: Task) -> Iterator[None]:
        scores, shared = [], Context(pictures=task.origin.pictures)
        common = task.context[:-1]
        if len(task.branches) > 1 and self._network.caches and shared.pictures and shared.pictures.open(common):
            yield from self._read(shared, common, len(common), task)  # once for all branches, since pictures are slow
        for branch in task.branches or [()]:
            context = shared.fork()
            entries, logits = yield from self._read(context, [*task.context, *branch], len(task.context), task)
            scores.append(entries)
        if task.branches:
            task.give_scores(scores)
        while task.sampler:
            draws = Draws([task], self.vocabulary_size)
            draws.give(TWINS.summarize(logits), upload(draws.tables, logits.device), TWINS)
            yield
            logits = self._network.extend(context, task.sampler.generated[-1:], rows=1)

    def _read(
        self, context: Context, tokens: Sequence[int], first: int, task: Task
    ) -> Generator[None, None, tuple[list[Entry], Tensor]]:
        """Entries for `tokens[first:]`, and the logits after the last token. The context has read some of them."""
        step, entries = CHUNK if self._network.caches else len(tokens), []
        least = len(context.pictures.ids) if context.pictures else 0
        while (start := len(context.tokens)) < len(tokens):
            yield
            end = min(max(start + step, least), len(tokens))
            targets = tokens[max(first, start + 1) : end + 1]
            logits = self._network.extend(context, tokens[start:end], rows=max(1, end + 1 - max(first, start + 1)))
            if targets:
                asked = torch.arange(len(targets)), torch.tensor(targets), task.alternatives
                found = zip(measures(TWINS.read(TWINS.summarize(logits), *asked)), targets, strict=True)
                entries += [entry_from(measure, token, task.alternatives) for measure, token in found]
            logits = logits[-1:].clone()
        return entries, logits
