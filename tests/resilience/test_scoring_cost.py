"""What scoring makes vLLM compute. `bench.upstream_cost` counts the same on the real server."""

import tracemalloc

import pytest
from starlette.responses import PlainTextResponse

from logparity_adapters.vllm.scoring import Launch, Scorer
from logparity_contract.caller import Caller
from tests.resilience.asking import GREEDY, is_ours, is_right
from tests.support.wire import LEGACY, events

PROMPT = 1700
ASKED = GREEDY | {"prompt": [5, 6] * (PROMPT // 2), "response_format": {"type": "json_object"}}


def with_cache(server, block, *, on_a_gpu=False):
    labels = f'block_size="{block}",enable_prefix_caching="True"'
    labels += "" if on_a_gpu else ',user_specified_block_size="True",kv_cache_memory_bytes="1"'

    async def override(call):
        return PlainTextResponse(f"vllm:cache_config_info{{{labels}}} 1") if call.path == "/metrics" else None

    server.override = override
    return server


def further_calls(server):
    return [call.body for call in server.received if is_ours(call)][1:]


def computed(server, block):
    """Prompt logprobs skip the cache. Any other call reads what lies past its last whole block."""
    lengths = ((len(body["prompt"]), "prompt_logprobs" in body) for body in further_calls(server))
    return PROMPT + sum(length if is_whole else (length - 1) % block + 1 for length, is_whole in lengths)


def entries_with_text(response):
    choices = (event["choices"][0] for event in events(response.text)[:-1])
    return sum(len(choice["logprobs"]["tokens"]) for choice in choices if choice["text"])


@pytest.mark.parametrize(("stream", "pause"), [(False, 0), (True, 0), (True, 0.002)])
@pytest.mark.parametrize(("block", "reply", "most"), [(32, 32, 1.5), (32, 256, 2.6), (128, 32, 2.6), (1024, 256, 2.6)])
def test_the_server_computes_little_more_than_the_prompt(start, server, block, reply, most, stream, pause):
    proxy, asked = start(with_cache(server, block), canary_interval=0), ASKED | {"max_tokens": reply, "stream": stream}
    server.pause = pause
    assert is_right(proxy.post(LEGACY, json=asked), asked)
    assert computed(server, block) <= most * PROMPT


@pytest.mark.parametrize(("block", "on_a_gpu", "reply"), [(32, False, 32), (16, True, 256)])
def test_text_keeps_its_entries_where_waiting_for_the_end_would_save_little(start, server, block, on_a_gpu, reply):
    proxy = start(with_cache(server, block, on_a_gpu=on_a_gpu), canary_interval=0)
    assert entries_with_text(proxy.post(LEGACY, json=ASKED | {"max_tokens": reply, "stream": True})) == reply


def test_calls_that_only_save_work_never_break_the_budget(start, server):
    proxy = start(with_cache(server, 32), canary_interval=0, max_upstream_calls=150)
    response = proxy.post(LEGACY, json=ASKED | {"max_tokens": 30, "n": 8})
    assert response.status_code == 200, response.text
    assert {"prompt_logprobs" in body for body in further_calls(server) if body["max_tokens"] == 1} == {True, False}


@pytest.mark.anyio
async def test_steps_after_a_long_prompt_do_not_each_keep_a_copy_of_it():
    async def step(_prefix, _options, _caller):
        return {"logprobs": {"top_logprobs": [{"token_id:5": -1.0}]}}

    launch = Launch(context_length=2**17, meaning="raw", cache_block=16, is_short_of_memory=True)
    tracemalloc.start()
    try:
        entries = await Scorer(step, 10, launch).rescore([5] * 100_200, range(100_000, 100_200), 0, Caller())
        assert (len(entries), tracemalloc.get_traced_memory()[1] < 2**24) == (200, True)
    finally:
        tracemalloc.stop()


@pytest.mark.anyio
@pytest.mark.parametrize(("listed", "calls"), [(20, 181), (128, 73), (5000, 2)])
async def test_options_are_read_from_the_longest_list_that_the_launch_allows(listed, calls):
    asked = []

    async def step(_prefix, options, _caller):
        asked.append(options)
        tokens = [*range(options["logprobs"]), *options.get("allowed_token_ids", ())]
        return {"logprobs": {"top_logprobs": [{f"token_id:{token}": -7 - token / 100 for token in tokens}]}}

    scorer = Scorer(step, 5000, Launch(context_length=100, meaning="raw", listed_at_most=listed))
    entries = await scorer.score_next([5], range(200), 1, Caller())
    assert ([entry.logprob for entry in entries], len(asked)) == ([-7 - token / 100 for token in range(200)], calls)
