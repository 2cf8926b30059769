"""Probes a model again and again while its tokenizer is missing. Requests never wait for that, or cause it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from logparity_contract.errors import ApiError, NoTokenizer, SetupError, Unsupported
from logparity_proxy.config import without_key
from logparity_proxy.models.source import Source

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_MEANWHILE = "Requests for plain text are served meanwhile, and the proxy keeps trying."
_log = logging.getLogger("logparity")


class Retry:
    """`attempt` takes a key. Its owner closes this once an attempt has succeeded."""

    def __init__(
        self,
        name: str,
        problem: NoTokenizer,
        attempt: Callable[[str | None], Awaitable[None]],
        authorization: str | None,
        source: Source,
    ) -> None:
        self._name = name
        self._attempt = attempt
        self._authorization = authorization
        self._source = source
        self._logged: set[str] = set()
        self._note(problem)
        self._task = asyncio.create_task(self._keep_trying())
        source.observer.lacks_tokenizer(1)

    def refusal(self, authorization: str | None) -> NoTokenizer:
        """For a request that needs the tokenizer. Attempts borrow its key, since an earlier one may have ended."""
        self._authorization = authorization
        return NoTokenizer(self.problem.message, is_on_its_way=self.problem.is_on_its_way)

    def close(self) -> asyncio.Task[None]:
        """Returns the task that it has cancelled."""
        self._source.observer.lacks_tokenizer(-1)
        self._task.cancel()
        return self._task

    async def _keep_trying(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            try:
                await self._attempt(self._authorization)
            except NoTokenizer as problem:
                self._note(problem)
            except (SetupError, Unsupported) as error:  # what the missing tokenizer had hidden
                self._note(NoTokenizer(error.message))
            except ApiError:  # the upstream is busy or away, which says nothing of the tokenizer
                pass
            except Exception:
                _log.exception("Probing failed inside the proxy.")
                self._note(NoTokenizer("Probing failed inside the proxy; its log has the cause."))
            # An attempt has itself waited for a download that is under way.
            pause = _FIRST_PAUSE if self.problem.is_on_its_way else min(2 * pause, _LONGEST_PAUSE)

    def _note(self, problem: NoTokenizer) -> None:
        for key in (self._authorization, self._source.probe_authorization):
            problem.message = without_key(problem.message, key)
        # Its traceback keeps a wrong tokenizer in memory, so that the next attempt need not parse it again.
        self.problem = problem
        if problem.message not in self._logged:
            self._logged.add(problem.message)
            _log.warning("The model %r has no tokenizer. %s %s", self._name, problem.message, _MEANWHILE)
