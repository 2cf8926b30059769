"""The engine's asynchronous face. One worker thread steps the runner for as long as there is work."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from logparity_contract.entries import Chunk, Entry
from logparity_contract.errors import ApiError, ErrorCode, InvalidRequest, UpstreamFault
from logparity_engine.admission import Waiting
from logparity_engine.portions import is_out_of_memory
from logparity_engine.prefixes import Tree
from logparity_engine.sampling import Meaning, Sampler, Sampling
from logparity_engine.tasks import Origin, Runner, Scores, Task
from logparity_kernels.head import MAX_TOP

_ALONE = Origin()
_log = logging.getLogger("logparity.engine")


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.fault: str | None = None  # set for good once the device is lost
        self._arrivals: deque[Task] = deque()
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
        with self._submitted(context, branches, alternatives, None, origin) as results:
            scores: Scores = await _next(results)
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
        with self._submitted(context, branches, prompt_alternatives or 0, sampler, origin) as results:
            scored = [Entry(prompt[0]), *(await _next(results))[0]] if branches else None
            chunk = await _next(results)
            chunk.prompt_entries = scored
            while not chunk.finish:
                yield chunk
                chunk = await _next(results)
        yield chunk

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
    ) -> Iterator[asyncio.Queue[Any]]:
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Any] = asyncio.Queue()

        def send(result: object) -> None:
            try:
                loop.call_soon_threadsafe(results.put_nowait, result)
            except RuntimeError:  # the loop has closed
                task.over = True

        task = Task(
            context=context, branches=branches, alternatives=alternatives, sampler=sampler, origin=origin, send=send
        )
        _check(task, self.runner)
        self._arrivals.append(task)
        # Submitted from the loop's next turn, so that requests that start together share their first pass.
        loop.call_soon(self._worker.submit, self._work)
        try:
            yield results
        finally:
            task.over = True

    @torch.inference_mode()
    def _work(self) -> None:
        runner = self.runner
        while self._arrivals or self._waiting or runner.running:
            while self._arrivals:
                self._waiting.add(self._arrivals.popleft())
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
                    self.fault = f"The engine's device {runner.device} has failed, and only a restart mends that."
                    _log.critical(self.fault)
            runner.retire()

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


async def _next(results: asyncio.Queue[Any]) -> Any:
    result = await results.get()
    if isinstance(result, Exception):
        raise result
    return result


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
