"""Penalties on a server that gives no ids, where each run starts from the text of the last."""

import asyncio
from types import SimpleNamespace

import pytest

from logparity_contract.backend import Job
from logparity_contract.caller import Caller
from logparity_contract.entries import Chunk, Entry
from logparity_contract.errors import Unsupported
from logparity_contract.prompt import Prompt
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.planning.emulation import Adjustments
from logparity_proxy.repairs.bias import emulate

# Token 0 is the byte fallback that is spelled like token 1.
VOCABULARY = Vocabulary([b"%", b"%", *(b"w%d" % number for number in range(998))], [], byte_fallbacks=[0])


def emulated(runs, max_tokens):
    runs = iter(runs)

    async def generate(prompt, job, caller):
        yield Chunk(next(runs), finish="length")

    async def tokens():
        profile = SimpleNamespace(sampler=SimpleNamespace(applies_bias=False), tokens=SimpleNamespace(gives_ids=False))
        profile.context_length = 100
        model = SimpleNamespace(driver=SimpleNamespace(generate=generate), profile=profile, vocabulary=VOCABULARY)
        job = Job(fields={"temperature": 1, "max_tokens": max_tokens})
        chunks = emulate(model, Prompt.from_ids([9], VOCABULARY), job, Adjustments({}, 1, 0), Caller())
        return [entry.id async for chunk in chunks for entry in chunk.entries]

    return asyncio.run(tokens())


def first_run(logprob):
    return [Entry(2, -1), Entry(1, logprob), Entry(3, -1), Entry(4, -1)]


def test_a_character_that_may_be_a_byte_fallback_cannot_start_another_run():
    with pytest.raises(Unsupported, match="hid a token"):
        emulated([first_run(-11), [Entry(5, -1)]], 5)


def test_it_is_served_if_the_character_is_likely_or_no_run_follows():
    assert emulated([first_run(-0.1), [Entry(5, -1)]], 5) == [2, 1, 3, 4, 5]
    assert emulated([first_run(-11)], 4) == [2, 1, 3, 4]
