"""The two clients. Each method is written once, in `calls`, `deciding`, `rows` or `trajectories`."""

import functools
import os
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, overload

import httpx

from logparity._client import calls, deciding, rows, trajectories
from logparity._client.calls import Messages
from logparity._client.connected import Connected
from logparity._errors import as_public
from logparity._requests import background
from logparity._requests.asking import Asker
from logparity._requests.bridges import Bridge
from logparity._results import Decision, Score

Questions = Sequence[Mapping[str, Any]]
Given = ParamSpec("Given")
Result = TypeVar("Result")


def _blocking(call: Callable[Given, Coroutine[Any, Any, Result]]) -> Callable[Given, Result]:
    @functools.wraps(call)
    def method(*arguments: Given.args, **options: Given.kwargs) -> Result:
        with as_public():
            return background.run(call(*arguments, **options))

    return method


def _on_any_loop(call: Callable[Given, Coroutine[Any, Any, Result]]) -> Callable[Given, Coroutine[Any, Any, Result]]:
    @functools.wraps(call)
    async def method(*arguments: Given.args, **options: Given.kwargs) -> Result:
        with as_public():
            return await background.wait_for(call(*arguments, **options))

    return method


def _in_thread(call: Callable[Given, Result]) -> Callable[Given, Coroutine[Any, Any, Result]]:
    @functools.wraps(call)
    async def method(*arguments: Given.args, **options: Given.kwargs) -> Result:
        return await background.in_thread(functools.partial(call, *arguments, **options))

    return method


class Client(Connected):
    """Exact logprobs from a server or from the bundled engine. It can be shared between threads."""

    @classmethod
    def load(cls, model: str | os.PathLike[str], **settings: Any) -> Self:
        """Runs a transformers model in this process. It needs the `engine` extra.

        - `model`: a name on the Hugging Face hub, or a folder
        - `settings`: options of `logparity serve`, such as `device="cpu"` or `dtype="bfloat16"`
        """
        client = cls._on_engine(model, settings)
        background.run(Asker(client._connection()).reach())
        return client

    choose = _blocking(calls.choose)
    if TYPE_CHECKING:

        @overload
        def score(self, text: str | Messages, **options: Any) -> Score: ...
        @overload
        def score(self, text: Sequence[str | Messages], **options: Any) -> list[Score]: ...
        def score(self, text: Any, **options: Any) -> Any: ...

        @overload
        def decide(self, input: str | Messages, question: str, **options: Any) -> Decision: ...
        @overload
        def decide(self, input: str | Messages, question: Questions, **options: Any) -> list[Decision]: ...
        def decide(self, input: Any, question: Any, **options: Any) -> Any: ...

    else:
        score = _blocking(calls.score)
        decide = _blocking(deciding.decide)
    tokenize = _blocking(calls.tokenize)
    label = rows.label
    score_rows = rows.score_rows
    start_trajectory = _blocking(trajectories.start_trajectory)
    finish_trajectory = _blocking(trajectories.finish_trajectory)
    read_trajectory = _blocking(trajectories.read_trajectory)
    verify_trajectory = _blocking(trajectories.verify_trajectory)
    delete_trajectory = _blocking(trajectories.delete_trajectory)
    list_trajectories = _blocking(trajectories.list_trajectories)

    def for_openai(self) -> dict[str, Any]:
        """Arguments that send an OpenAI client the same way: `openai.OpenAI(**client.for_openai())`."""
        return self._for_openai(httpx.Client(transport=Bridge(self._connection), timeout=self._own.address.timeout))

    def close(self) -> None:
        """Ends its connections, and frees the engine's model. `with` does so too."""
        background.run(self._connection().aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(Connected):
    """The same as `Client`, with `await`, `async with` and `aclose`. It can go from one event loop to the next."""

    @classmethod
    def load(cls, model: str | os.PathLike[str], **settings: Any) -> Self:
        """The model loads with the first call, or when this is awaited."""
        return cls._on_engine(model, settings)

    choose = _on_any_loop(calls.choose)
    if TYPE_CHECKING:

        @overload
        async def score(self, text: str | Messages, **options: Any) -> Score: ...
        @overload
        async def score(self, text: Sequence[str | Messages], **options: Any) -> list[Score]: ...
        async def score(self, text: Any, **options: Any) -> Any: ...

        @overload
        async def decide(self, input: str | Messages, question: str, **options: Any) -> Decision: ...
        @overload
        async def decide(self, input: str | Messages, question: Questions, **options: Any) -> list[Decision]: ...
        async def decide(self, input: Any, question: Any, **options: Any) -> Any: ...

    else:
        score = _on_any_loop(calls.score)
        decide = _on_any_loop(deciding.decide)
    tokenize = _on_any_loop(calls.tokenize)
    label = _in_thread(rows.label)
    score_rows = _in_thread(rows.score_rows)
    start_trajectory = _on_any_loop(trajectories.start_trajectory)
    finish_trajectory = _on_any_loop(trajectories.finish_trajectory)
    read_trajectory = _on_any_loop(trajectories.read_trajectory)
    verify_trajectory = _on_any_loop(trajectories.verify_trajectory)
    delete_trajectory = _on_any_loop(trajectories.delete_trajectory)
    list_trajectories = _on_any_loop(trajectories.list_trajectories)

    def for_openai(self) -> dict[str, Any]:
        """For `openai.AsyncOpenAI`."""
        bridge = Bridge(self._connection)
        return self._for_openai(httpx.AsyncClient(transport=bridge, timeout=self._own.address.timeout))

    async def aclose(self) -> None:
        await background.wait_for(self._connection().aclose())

    def __await__(self) -> Generator[Any, None, Self]:
        yield from background.wait_for(Asker(self._connection()).reach()).__await__()
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
