"""What these tests send, and how they judge it."""

import asyncio
import itertools
import threading
from contextlib import contextmanager

import pytest

from tests.support.mock_vllm import BEST, true_value
from tests.support.wire import LEGACY, reply_of

TEMPERED = {"prompt": [5, 6], "max_tokens": 2, "temperature": 0.3, "logprobs": 2}
GREEDY = TEMPERED | {"temperature": 0}
PLAIN_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def values_of(response, asked=TEMPERED):
    assert response.status_code == 200, response.text
    return reply_of(asked, response.text)["choices"][0]["logprobs"]["token_logprobs"]


def is_right(response, asked=TEMPERED):
    return values_of(response, asked) == pytest.approx([true_value(BEST)] * asked["max_tokens"])


def is_rescored(proxy):
    """Of one more tempered reply, which must be right."""
    response = proxy.post(LEGACY, json=TEMPERED)
    assert is_right(response)
    return "rescore" in response.headers["x-logparity-repairs"]


def is_canary(call):
    return bool(call.body) and call.body.get("temperature") == 0.5 and call.body.get("top_p") == 1e-5


def is_ours(call):
    """As opposed to a probe's or a canary's."""
    return bool(call.body) and call.body.get("prompt", [])[:2] == TEMPERED["prompt"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Fleet:
    """Replicas that take turns, as behind a gateway."""

    def __init__(self, *replicas):
        self.replicas = list(replicas)
        self._turns = itertools.count()

    async def __call__(self, scope, receive, send):
        await self.replicas[next(self._turns) % len(self.replicas)](scope, receive, send)


@contextmanager
def holding(server, condition):
    """Calls that meet the condition wait until the block ends. Yields the list of them."""
    held, is_over = [], threading.Event()

    async def hold(call):
        if condition(call) and not is_over.is_set():
            held.append(call)
            while not is_over.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    server.override = hold
    try:
        yield held
    finally:
        is_over.set()
