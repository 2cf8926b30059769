"""Sends one request to the bare server and through the proxy, and reads the replies."""

import pytest

from tests.support.wire import events
from tests.zoo.cases import NO_THOUGHT, user

FRANCE = {"messages": [user("What is the capital of France?")], "temperature": 0, **NO_THOUGHT}


def both(bench, path, body):
    """The bare server's documents, and the proxy's."""
    return [documents_of(client.post(path, json=body)) for client in (bench.upstream, bench.proxy)]


def documents_of(response):
    """A reply, or the events of a stream."""
    assert response.status_code == 200, response.text
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    sent = [event for event in events(response.text) if event != "[DONE]"]
    assert not any("error" in event for event in sent), sent[-1]
    return sent


def assert_true_rows(oracle, prompt, rows, temperature=1):
    """SGLang's rows for the tokens after `prompt`."""
    values, ids, _ = zip(*rows, strict=True)
    true = (oracle.logits([*prompt, *ids])[len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    assert values == pytest.approx([float(row[token]) for row, token in zip(true, ids, strict=True)], abs=2e-3)


def best_after(oracle, prompt, count=3):
    return pytest.approx(oracle.logprobs(oracle.encode(prompt))[-1].topk(count).values.tolist(), abs=1e-3)
