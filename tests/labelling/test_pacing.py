"""A server that fails or is busy."""

import asyncio
import email.utils
import time

import pytest

from logparity._requests import asking, pacing
from tests.labelling.running import texts, written
from tests.support.instant_choices import refusal


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(asking, "_PAUSES", (0, 0))
    monkeypatch.setattr(pacing, "_FIRST_PAUSE", 0.001)


def test_a_passing_failure_is_retried_and_a_lasting_one_stops_the_run(label, server):
    server.failures = [503] * 10
    assert (label("text\na\nb\n").exit_code, written()) == (2, [])
    server.failures = [503, 429]
    assert (label("text\na\nb\n").exit_code, texts()) == (0, ["a", "b"])


def test_concurrency_falls_to_what_the_server_takes_and_rises_again(label, server):
    busy, refused, later_peak = 0, 0, 0

    async def three_at_first(_):
        nonlocal busy, refused, later_peak
        if busy >= 3 and len(server.prompts) < 200:
            refused += 1
            return refusal(429)
        busy += 1
        later_peak = max(later_peak, busy)
        await asyncio.sleep(0.01)
        busy -= 1
        return None

    server.before = three_at_first
    result = label("text\n" + "a\n" * 500, "--concurrency", 32)
    assert (result.exit_code, len(server.prompts), result.stderr.count("is busy")) == (0, 500, 1)
    assert 0 < refused < 150
    assert later_peak > 6


@pytest.mark.parametrize("as_date", [False, True])
def test_nothing_is_sent_before_retry_after(label, server, as_date):
    arrivals = []

    async def refuse_once(_):
        arrivals.append(time.time())
        wait = email.utils.formatdate(arrivals[0] + 1.5, usegmt=True) if as_date else "0.5"
        return refusal(429, {"retry-after": wait}) if len(arrivals) == 1 else None

    server.before = refuse_once
    assert label("text\na\nb\n", "--concurrency", 1).exit_code == 0
    assert arrivals[1] - arrivals[0] >= 0.5


def test_a_wait_past_our_patience_stops_the_run(label, server):
    async def refuse(_):
        return refusal(429, {"retry-after": "86400"})

    server.before = refuse
    result = label("text\na\nb\n")
    assert (result.exit_code, "turns requests away" in result.stderr, written()) == (2, True, [])


def test_the_key_and_the_environments_http_proxy_are_used(label, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    assert label("text\na\n", "--url", "http://proxied.invalid", "--api-key", "k").exit_code == 0
    assert server.keys == {"Bearer k"}
