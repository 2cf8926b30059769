"""Every reply is held against a second witness, and the server against its signature, with no option set."""

import asyncio
import time

import pytest

from logparity_adapters.common.witness import TextWitness
from logparity_contract.entries import Alternatives, Entry
from logparity_contract.errors import Drift
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.planning.plan import Distortion
from logparity_proxy.repairs.witness import shows_other_weights
from tests.resilience.asking import GREEDY, PLAIN_CHAT, TEMPERED, is_ours, is_right
from tests.sidecar.probing import failure_of, metric
from tests.support.mock_vllm import BEST, PIECES, MockVllm, error
from tests.support.serving import wait_until
from tests.support.wire import CHAT, LEGACY

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
LONG = GREEDY | {"prompt": [5] * 200}


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        (LEGACY, GREEDY),
        (LEGACY, GREEDY | {"stream": True}),
        (LEGACY, GREEDY | {"stream": True, "stop": "never"}),
        (LEGACY, GREEDY | {"echo": True, "max_tokens": 0}),
        ("/v1/choices", {"prompt": "a", "options": ["b", "c"]}),
    ],
)
def test_ids_of_another_vocabulary_are_never_spelled(start, server, path, asked):
    proxy = start(server, canary_interval=1000)
    server.spelling = 477
    response = proxy.post(path, json=asked)
    assert failure_of(response) == "upstream_drift"
    assert PIECES[BEST].decode() not in response.text


def test_text_that_was_never_the_ids_own_is_no_witness(start, server):
    server.spelling = 477
    assert is_right(start(server).post(LEGACY, json=TEMPERED))


@pytest.mark.parametrize("form", [{}, {"stream": True}], ids=["whole", "stream"])
def test_a_message_that_is_not_aligned_waits_for_the_signature(start, server, form):
    proxy = start(server, canary_interval=1000)
    server.spelling, server.start = 477, [9]
    response = proxy.post(CHAT, json=PLAIN_CHAT | {"logprobs": True, "tools": TOOLS} | form)
    assert (response.status_code, failure_of(response)) == (503, "upstream_restarted")


def test_another_tokenizer_is_seen_in_prompts(start, server):
    def prompt():
        return proxy.post(LEGACY, json=GREEDY | {"prompt": "a", "return_token_ids": True}).json()["choices"][0]

    proxy = start(server)
    assert prompt()["prompt_token_ids"] == [97]
    server.start = [9]
    time.sleep(0.2)
    assert prompt()["prompt_token_ids"] == [9, 97]
    assert metric(proxy, "reprobes_total", cause="model_changed") == 1


def test_options_that_are_long_together_are_held_against_the_servers_split_too(start, server):
    proxy, options = start(server), ["b" * 1500, "c" * 1500]
    server.words = {"a" + options[1]: [BEST]}
    time.sleep(0.2)
    assert failure_of(proxy.post("/v1/choices", json={"prompt": "a", "options": options})) == "upstream_drift"


@pytest.mark.parametrize("is_its_spelling", [True, False])
def test_a_tokenizer_that_differs_only_in_a_users_text_is_seen(start, server, is_its_spelling):
    proxy, word = start(server), PIECES[BEST].decode()
    server.words = {word: [BEST if is_its_spelling else BEST + 1]}
    time.sleep(0.2)
    response = proxy.post(LEGACY, json=GREEDY | {"prompt": word, "return_token_ids": True})
    if is_its_spelling:
        assert response.json()["choices"][0]["prompt_token_ids"] == [BEST]
    else:
        assert failure_of(response) == "upstream_drift"


def test_another_template_is_seen_and_the_time_in_one_is_not(start, server):
    server.template = "It is 10:59."
    proxy = start(server)
    for server.template, reprobes in (("It is 11:00.", 0), ("Answer in French.", 1)):
        time.sleep(0.2)
        assert is_right(proxy.post(LEGACY, json=TEMPERED))
        assert metric(proxy, "reprobes_total") == reprobes


@pytest.mark.parametrize("change", [{"template": "Answer in French."}, {"start": [9]}])
def test_the_generic_backend_sees_another_template_or_tokenizer(start, server, change):
    proxy = start(server, backend="openai")
    for reprobes in (0, 1):
        time.sleep(0.2)
        assert proxy.post("/tokenize", json={"prompt": "a"}).json()["tokens"] == [*server.start, 97]
        assert metric(proxy, "reprobes_total", cause="model_changed") == reprobes
        vars(server).update(change)


def test_another_model_under_one_name_is_seen_in_the_list(start, server):
    proxy = start(server)
    assert proxy.post("/tokenize", json={"prompt": "a"}).is_success  # a key's first request reads the list anyway
    server.context = 64
    time.sleep(0.2)
    assert proxy.post("/tokenize", json={"prompt": "a"}).json()["max_model_len"] == 64


def test_a_gateways_error_is_followed_by_a_check(start, server):
    proxy = start(server, canary_interval=2)
    time.sleep(0.6)
    server.sheds = {502: 1}
    assert proxy.post(LEGACY, json=GREEDY).status_code == 502
    server.sheds, server.start = {}, [9]
    assert proxy.post("/tokenize", json={"prompt": "a"}).json()["tokens"] == [9, 97]


@pytest.mark.parametrize("status", [502, 503])
@pytest.mark.parametrize(("template", "outcome"), [("", 200), ("Answer in French.", 503)], ids=["same", "other"])
def test_one_servers_prompt_is_never_scored_by_the_next(start, server, status, template, outcome):
    """A call that is made again can outlast a restart behind the gateway."""
    proxy, asked = start(server, canary_interval=2), {"messages": PLAIN_CHAT["messages"], "options": ["b", "c"]}

    async def restart(call):
        if call.path != LEGACY:
            return None
        server.override, server.template = None, template
        return error(status, "no healthy upstream")

    time.sleep(0.6)
    server.override = restart
    response = proxy.post("/v1/choices", json=asked)
    assert (response.status_code, server.override) == (outcome, None)
    assert response.is_success or response.json()["error"]["code"] == "upstream_restarted"
    assert proxy.post("/v1/choices", json=asked).is_success


WORDS = Vocabulary([b" Paris", b" is", b"<|end|>", b"\xf0\x9f", b"\xa6\x99", b"\xff", None], [2])


@pytest.mark.parametrize(
    ("prompt", "steps"),
    [
        ([], [([0, 1], "Paris is")]),
        ([], [([0, 2, 1], " Paris is")]),
        ([], [([0, 2, 1], " Paris <|end|> is")]),
        ([], [([0], ""), ([1], " Par"), ([2], "is")]),
        ([], [([3], ""), ([4], "\U0001f999")]),
        ([0, 3], [([4], " Paris\U0001f999")]),
        ([], [([5, 0], "\ufffd Paris")]),
        ([], [([6], "[PAD6]")]),
    ],
)
def test_a_servers_own_ways_with_text_are_no_alarm(prompt, steps):
    witness = TextWitness(WORDS, prompt)
    for ids, text in steps:
        witness.check(ids, text)
    assert witness.has_heard


@pytest.mark.parametrize("text", [" is Paris", " Paris is.", " Rome"])
def test_text_that_the_ids_do_not_spell_is_one(text):
    with pytest.raises(Drift):
        TextWitness(WORDS, []).check([0, 1], text)


@pytest.mark.parametrize("form", [{}, {"stream": True}, {"logprobs": 0}], ids=["whole", "stream", "no list"])
@pytest.mark.parametrize("on_inexact", ["refuse", "mark"])
def test_a_rescoring_on_other_weights_is_seen_without_a_version(start, form, on_inexact):
    async def update_before_rescoring(call):
        if is_ours(call) and "prompt_logprobs" in call.body:
            server.steepness = 4.0

    server = MockVllm(processed=True)
    proxy = start(server, on_inexact=on_inexact)
    assert is_right(proxy.post(LEGACY, json=TEMPERED | form), TEMPERED | form)
    server.override = update_before_rescoring
    response = proxy.post(LEGACY, json=TEMPERED | form)
    assert '"inexact":["F6"]' in response.text if on_inexact == "mark" else failure_of(response) == "weights_changed"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "asked"),
    [
        (LEGACY, GREEDY | {"logprob_token_ids": [7, 8]}),
        (LEGACY, TEMPERED | {"logprob_token_ids": [7, 8], "logprobs_mode": "temperature"}),
        ("/generate", {"input_ids": GREEDY["prompt"], "return_logprob": True, "token_ids_logprob": [7, 8]}),
    ],
)
def test_chosen_ids_scored_on_other_weights_are_seen_without_a_version(start, path, asked, stream):
    async def update_after_generating(call):
        if is_ours(call) and call.body["max_tokens"] == 1 and "prompt_logprobs" not in call.body:
            server.steepness = 4.0

    server = MockVllm(processed="logprobs_mode" in asked)
    proxy = start(server)
    assert '"error"' not in proxy.post(path, json=asked | {"stream": stream}).text
    server.override = update_after_generating
    assert failure_of(proxy.post(path, json=asked | {"stream": stream})) == "weights_changed"


def entry(token, *pairs):
    return Entry(token, dict(pairs)[token], Alternatives.of(pairs))


RAW = entry(1, (1, -0.5), (2, -1.5), (3, -4.0))
SWAPPED = entry(1, (2, -0.1), (1, -2.1))


@pytest.mark.parametrize(
    ("shown", "distortion", "has_canary_moved", "expected"),
    [
        ([entry(1, (1, -0.1), (2, -4.1))] * 8, Distortion(stretch=(1, 0.25)), True, False),
        ([entry(1, (1, -0.1), (2, -4.1))] * 8, Distortion(), False, True),
        ([entry(1, (1, 0.0))] * 8, Distortion(), True, False),
        ([entry(3, (3, 0.0))] * 8, Distortion(), False, True),
        ([entry(3, (3, 0.0))] * 8, Distortion(masks=True), True, False),
        ([SWAPPED] * 8, Distortion(biased=frozenset({2})), True, False),
        ([SWAPPED] * 8, Distortion(penalises=True), True, False),
        ([SWAPPED, *[RAW] * 7], Distortion(), False, False),
        ([SWAPPED, *[RAW] * 7], Distortion(), True, True),
    ],
)
def test_only_what_sampling_cannot_explain_is_other_weights(shown, distortion, has_canary_moved, expected):
    scored = [Entry(one.id, dict(RAW.top)[one.id], RAW.top) for one in shown]
    found = shows_other_weights(
        shown, scored, distortion, [1] * 9, range(1, 9), lambda: asyncio.sleep(0, has_canary_moved)
    )
    assert asyncio.run(found) is expected


def test_a_fault_on_long_prompts_is_found_by_default_and_stops_those_values_until_it_is_mended(start, server):
    proxy = start(server, audit_rate=None)
    server.distorts, server.distorts_past = 2.0, 100
    wait_until(lambda: proxy.post(LEGACY, json=LONG).status_code != 200, 120)
    assert "An audit has shown" in proxy.post(LEGACY, json=LONG).text
    assert "An audit has shown" in proxy.post("/v1/choices", json={"prompt": "a" * 200, "options": ["b"]}).text
    assert is_right(proxy.post(LEGACY, json=GREEDY))
    assert proxy.post(LEGACY, json={"prompt": [5] * 200}).status_code == 200
    server.distorts = 0
    wait_until(lambda: proxy.post(LEGACY, json=LONG).status_code == 200)


def test_new_weights_between_a_reply_and_its_audit_stop_nothing(start, server):
    async def update_before_the_audit(call):
        server.steepness = 2.0 if call.body and "prompt_logprobs" in call.body else server.steepness

    proxy = start(server, audit_rate=1)
    server.override = update_before_the_audit
    proxy.post(LEGACY, json=GREEDY)
    wait_until(lambda: metric(proxy, "audits_total", outcome="differed") == 1)
    assert proxy.post(LEGACY, json=GREEDY).status_code == 200


def test_default_audits_wait_until_requests_have_paid_for_them(start, server):
    async def slow_audits(call):
        await asyncio.sleep(2 if call.body and "prompt_logprobs" in call.body else 0)

    proxy = start(server, audit_rate=None)
    server.override = slow_audits
    wait_until(lambda: proxy.post(LEGACY, json=GREEDY) and metric(proxy, "audits_total") == 1, 120)
    server.override = None
    for _ in range(200):
        proxy.post(LEGACY, json=GREEDY)
    assert metric(proxy, "audits_total") == 1
