"""The engine's asynchronous face. One worker thread steps the runner for as long as there is work."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from logparity_contract.entries import Chunk, Entry
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest, UpstreamFault
from logparity_engine.admission import Waiting
from logparity_engine.batch_limits import is_out_of_memory
from logparity_engine.prefixes import Tree
from logparity_engine.sampling import Meaning, Sampler, Sampling
from logparity_engine.tasks import Origin, Runner, Scores, Task
from logparity_kernels.head import MAX_TOP

_ALONE = Origin()
_log = logging.getLogger("logparity.engine")


class _Update(NamedTuple):
    replace: Callable[[Runner], Runner]
    version: str
    done: Future[None]


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.fault: str | None = None  # set for good once the device is lost
        self.weights = "default"  # their version; SGLang begins with this one too
        self._arrivals: deque[Task | _Update] = deque()
        self._waiting = Waiting()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="engine")

    async def score(self, tokens: Sequence[int], first: int, alternatives: int, origin: Origin = _ALONE) -> list[Entry]:
        """Raw entries for `tokens[first:]`."""
        return (await self.score_branches(tokens[:first], [tokens[first:]], alternatives, origin))[0]

    async def score_branches(
        self, context: Sequence[int], branches: Sequence[Sequence[int]], alternatives: int, origin: Origin = _ALONE
    ) -> Scores:
        """Raw entries for every token of every branch after the context. Shared tokens are computed once."""
        if not branches:
            return []
        with self._submitted(context, branches, alternatives, None, origin) as next_result:
            scores: Scores = await next_result()
            return scores

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        alternatives: int = 0,
        prompt_alternatives: int | None = None,
        meaning: Meaning = "raw",
        origin: Origin = _ALONE,
    ) -> AsyncGenerator[Chunk, None]:
        """One chunk for each token. The first also has the prompt's entries, if they were asked for."""
        sampler = Sampler(sampling, prompt, alternatives, meaning)
        context, branches = (prompt, []) if prompt_alternatives is None else (prompt[:1], [prompt[1:]])
        with self._submitted(context, branches, prompt_alternatives or 0, sampler, origin) as next_result:
            scored = [Entry(prompt[0]), *(await next_result())[0]] if branches else None
            chunk = await next_result()
            chunk.prompt_entries = scored
            while not chunk.finish:
                yield chunk
                chunk = await next_result()
        yield chunk

    async def update(self, replace: Callable[[Runner], Runner], version: str) -> None:
        """Earlier tasks end on the old runner, and later ones wait for the new. If `replace` raises, the old stays."""
        update = _Update(replace, version, Future())
        self._arrivals.append(update)
        self._worker.submit(self._work)
        await asyncio.wrap_future(update.done)

    async def settle(self) -> None:
        """Returns once the worker has nothing left to do."""
        await asyncio.wrap_future(self._worker.submit(self._work))

    @contextmanager
    def _submitted(
        self,
        context: Sequence[int],
        branches: Sequence[Sequence[int]],
        alternatives: int,
        sampler: Sampler | None,
        origin: Origin,
    ) -> Iterator[Callable[[], Awaitable[Any]]]:
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Any] = asyncio.Queue()

        def send(result: object) -> None:
            try:
                loop.call_soon_threadsafe(results.put_nowait, result)
            except RuntimeError:  # the loop has closed
                task.over = True

        async def next_result() -> Any:
            result = await results.get()
            if isinstance(result, Exception):
                raise result
            origin.saw_weights(task.weights)
            return result

        task = Task(
            context=context, branches=branches, alternatives=alternatives, sampler=sampler, origin=origin, send=send
        )
        _check(task, self.runner)
        self._arrivals.append(task)
        # Submitted from the loop's next turn, so that requests that start together share their first pass.
        loop.call_soon(self._worker.submit, self._work)
        try:
            yield next_result
        finally:
            task.over = True

    @torch.inference_mode()
    def _work(self) -> None:
        while self._arrivals or self._waiting or self.runner.running:
            self._take_arrivals()
            runner = self.runner
            if self.fault:
                self._fail_all(self.fault)
                continue
            try:
                self._waiting.admit(runner)
                for task in runner.step() if runner.running else ():
                    self._waiting.put_back(task)
            except Exception as error:
                _log.exception("A step of the engine failed.")
                for task in runner.running or self._waiting:  # with none running, admission failed
                    task.fail(UpstreamFault(f"The engine failed with {type(error).__name__}; its log has the rest."))
                if not _works(runner.device):
                    self.fault = f"The engine's device {runner.device} has failed, and only a restart helps."
                    _log.critical(self.fault)
            runner.retire()

    def _take_arrivals(self) -> None:
        """In order, up to an update that must wait for the tasks before it."""
        while self._arrivals:
            arrival = self._arrivals[0]
            if isinstance(arrival, Task):
                arrival.weights = self.weights
                self._waiting.add(arrival)
            elif self._waiting or self.runner.running:
                return
            else:
                self._apply(arrival)
            self._arrivals.popleft()

    def _apply(self, update: _Update) -> None:
        if not update.done.set_running_or_notify_cancel():
            return
        try:
            self.runner, self.weights = update.replace(self.runner), update.version
        except Exception as error:
            update.done.set_exception(error)
        else:
            update.done.set_result(None)

    def _fail_all(self, reason: str) -> None:
        waiting, self._waiting = self._waiting, Waiting()
        for task in waiting:
            task.fail(ApiError(503, reason))


def _works(device: torch.device) -> bool:
    """After a fault such as an illegal access, CUDA fails every call of the process."""
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError as error:
        return is_out_of_memory(error)


def _check(task: Task, runner: Runner) -> None:
    """What passes here can run, and cannot harm the tasks that it is batched with."""
    sampling, size = task.sampler and task.sampler.sampling, runner.vocabulary_size
    if not task.context:
        raise InvalidRequest("prompt", "has no tokens")
    if (pictures := task.origin.pictures) is not None:
        read = ([*task.context, *branch] for branch in task.branches or [()])
        if not (runner.sees and all(map(pictures.open, read))):
            raise InvalidRequest("messages", "the prompt does not begin with its images' tokens")
    if sampling and sampling.max_tokens < 1:
        raise InvalidRequest("max_tokens", "must be at least 1")
    if not all(
        0 <= count <= MAX_TOP for count in (task.alternatives, task.sampler.alternatives if task.sampler else 0)
    ):
        raise InvalidRequest("logprobs", f"must be from 0 to {MAX_TOP}")
    named = [("prompt", ids) for ids in (task.context, *task.branches)]
    if sampling:
        named += [("logit_bias", list(sampling.bias)), ("stop_token_ids", list(sampling.end_tokens))]
    for param, ids in named:
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise InvalidRequest(param, f"has an id outside the vocabulary, which has {size} tokens")

    longest = len(task.context) + max(map(len, task.branches), default=0) + (sampling.max_tokens if sampling else 0)
    if longest > runner.context_length:
        problem = f"needs {longest} tokens, and the context holds {runner.context_length}"
        raise InvalidRequest("prompt", problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
    if runner.capacity is not None and len(task.context) + sum(map(len, task.branches)) > runner.capacity:
        needed = len(Tree(task.context, task.branches).tokens)
        if needed > runner.capacity:
            problem = (
                f"need {needed} tokens of cache, which holds {runner.capacity}; send fewer, or raise --cache-tokens"
            )
            raise InvalidRequest("options", problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
