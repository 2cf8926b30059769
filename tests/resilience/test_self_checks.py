"""The canary and the audit notice what no restart announces, and a reply never spans two sets of weights."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from logparity_proxy.models.canary import Agreement, Reading
from tests.resilience.asking import (
    GREEDY,
    PLAIN_CHAT,
    TEMPERED,
    Fleet,
    bearer,
    holding,
    is_canary,
    is_ours,
    is_rescored,
    is_right,
)
from tests.sidecar.probing import failure_of, metric
from tests.support.mock_vllm import MockVllm, true_value
from tests.support.serving import wait_until
from tests.support.wire import CHAT, LEGACY

PAST_THE_WINDOW = 0.2
SAMPLING = TEMPERED | {"logprobs_mode": "sampling"}


def test_a_change_of_flags_gives_no_wrong_value_after_the_window(start, server):
    proxy = start(server)
    assert not is_rescored(proxy)
    server.processed = True
    time.sleep(PAST_THE_WINDOW)
    assert is_rescored(proxy)
    assert metric(proxy, "reprobes_total", cause="canary") == 1
    wait_until(lambda: proxy.post(LEGACY, json=SAMPLING).status_code == 200)

    server.processed = False
    time.sleep(PAST_THE_WINDOW)
    assert proxy.post(LEGACY, json=SAMPLING).json()["error"]["code"] == "unsupported_by_backend"
    assert not is_rescored(proxy)


def test_a_profile_that_has_aged_refuses_nothing_before_its_canary(start, server):
    proxy = start(server)
    server.processed = True
    time.sleep(PAST_THE_WINDOW)
    assert proxy.post(LEGACY, json=SAMPLING).status_code == 200


@pytest.mark.parametrize("changed", [1, 2])
def test_scoring_is_right_after_a_change_of_flags(start, changed):
    fleet = Fleet(MockVllm(), MockVllm())
    proxy = start(fleet)
    for replica in fleet.replicas[:changed]:
        replica.processed = True
    wait_until(lambda: proxy.post(LEGACY, json=GREEDY) and metric(proxy, "canaries_total", outcome="differed") > 4)
    for _ in range(5):
        options = proxy.post("/v1/choices", json={"prompt": "a", "options": ["b", "c"]}).json()["options"]
        assert [option["logprob"] for option in options] == pytest.approx([true_value(ord("b"))] * 2)


def test_there_is_no_canary_without_a_request_that_reads_values(start, server):
    proxy = start(server)
    server.forget_calls()
    time.sleep(PAST_THE_WINDOW)
    proxy.post(CHAT, json=PLAIN_CHAT)
    assert not any(map(is_canary, server.received))
    assert not is_rescored(proxy)
    time.sleep(PAST_THE_WINDOW)
    assert [call.body["max_tokens"] for call in server.received if is_canary(call)] in ([1], [1, 1])


def test_other_weights_are_no_change_of_flags(start, server):
    proxy = start(server)
    for server.steepness in (1.0, 0.4):
        time.sleep(PAST_THE_WINDOW)
        assert "rescore" not in proxy.post(LEGACY, json=TEMPERED).headers["x-logparity-repairs"]
    assert 2 <= metric(proxy, "canaries_total", outcome="agreed") <= 4  # two checks
    assert metric(proxy, "reprobes_total") == 0


@pytest.mark.parametrize("is_mixed_from_the_start", [False, True])
def test_replicas_that_disagree_are_paid_for_until_they_agree(start, is_mixed_from_the_start):
    odd = MockVllm(processed=is_mixed_from_the_start)
    proxy = start(Fleet(MockVllm(), MockVllm(), odd))
    odd.processed = True
    wait_until(lambda: proxy.post(LEGACY, json=GREEDY) and metric(proxy, "canaries_total", outcome="differed") > 4)
    assert all(is_rescored(proxy) for _ in range(30))
    assert proxy.get("/readyz").status_code == 200

    odd.processed = False
    wait_until(lambda: not is_rescored(proxy))


@pytest.mark.parametrize("changed", [0, 1])
def test_the_canary_does_not_stay_in_step_with_replicas_that_take_turns(start, changed):
    fleet = Fleet(MockVllm(), MockVllm())
    proxy = start(fleet)
    fleet.replicas[changed].processed = True

    def is_seen_after_a_lone_request():
        time.sleep(0.15)
        proxy.post(LEGACY, json=GREEDY)
        return metric(proxy, "canaries_total", outcome="differed") > 0

    wait_until(is_seen_after_a_lone_request)


def test_a_request_that_cannot_pay_for_safety_is_told_that_replicas_disagree(start):
    odd = MockVllm(processed=True)
    proxy = start(Fleet(MockVllm(processed=True), MockVllm(processed=True), odd))
    odd.processed = False
    wait_until(lambda: proxy.post(LEGACY, json=GREEDY) and metric(proxy, "canaries_total", outcome="differed") > 4)
    refused = proxy.post(LEGACY, json=SAMPLING)
    assert (refused.status_code, "replicas disagree" in refused.text) == (503, True)


@pytest.mark.parametrize(("readings", "needed"), [("RT", 15), ("RTR", 63)])
def test_agreement_takes_longer_once_replicas_have_disagreed(readings, needed):
    agreement = Agreement()
    for letter in readings:
        agreement.note({"R": Reading.RAW, "T": Reading.TRUNCATED}[letter])
    for _ in range(needed):
        assert not agreement.is_reached
        agreement.note(agreement.last)
    assert agreement.is_reached


AUDITED = [
    (LEGACY, TEMPERED),
    (LEGACY, TEMPERED | {"stream": True, "n": 2}),
    (LEGACY, TEMPERED | {"echo": True, "max_tokens": 0, "prompt": [5, 6, 300]}),
    (LEGACY, {"prompt": [5, 6, 300], "prompt_logprobs": 1}),
    (CHAT, PLAIN_CHAT | {"logprobs": True}),
]


@pytest.mark.parametrize(("path", "asked"), AUDITED)
def test_an_audit_measures_the_difference_by_another_path(start, server, path, asked, caplog):
    proxy = start(server, audit_rate=1)
    proxy.post(path, json=asked)
    wait_until(lambda: metric(proxy, "audits_total", outcome="agreed") == 1)
    assert (metric(proxy, "audit_difference_sum"), metric(proxy, "reprobes_total")) == (0, 0)

    server.distorts = 2.0
    response = proxy.post(path, json=asked)
    wait_until(lambda: metric(proxy, "audits_total", outcome="differed") == 1)
    assert metric(proxy, "audit_difference_sum") == pytest.approx(2.0)
    assert metric(proxy, "reprobes_total", cause="audit") == 1
    (logged,) = (record.fields for record in caplog.records if "An audit" in record.message)
    assert logged == {"request_id": response.headers["x-request-id"], "difference": 2.0, "confirmed": True}


def test_choices_are_audited(start, server):
    proxy = start(server, audit_rate=1)
    proxy.post("/v1/choices", json={"prompt": "a", "options": ["b", "c"]})
    wait_until(lambda: metric(proxy, "audits_total", outcome="agreed") == 1)


def test_an_audit_learns_the_servers_noise(start, server):
    proxy = start(server, audit_rate=1)
    for number, server.distorts in enumerate([0.02, *[0.001] * 7, 0.2], 1):
        proxy.post(LEGACY, json=TEMPERED)
        wait_until(lambda number=number: metric(proxy, "audits_total") == number)
    assert [metric(proxy, "audits_total", outcome=outcome) for outcome in ("agreed", "differed")] == [8, 1]


def test_an_audit_comes_after_the_reply_with_the_callers_key_and_budget(start, server):
    proxy = start(server, audit_rate=1)
    with holding(server, lambda call: "prompt_logprobs" in (call.body or ())) as audits:
        assert is_right(proxy.post(LEGACY, json=TEMPERED | {"cache_salt": "mine"}, headers=bearer("k")))
        wait_until(lambda: audits)
    assert (audits[0].key, audits[0].body["cache_salt"]) == ("k", "mine")

    thrifty = start(server, audit_rate=1, max_upstream_calls=1)
    assert is_right(thrifty.post(LEGACY, json=TEMPERED))
    wait_until(lambda: metric(thrifty, "audits_total", outcome="unanswered") == 1)


def test_only_the_stated_share_is_audited(start, server):
    proxy = start(server, audit_rate=0.3)
    for _ in range(100):
        proxy.post(LEGACY, json=TEMPERED)
    assert 5 < metric(proxy, "audits_total") < 60


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize(
    "form",
    [{}, {"stream": True}, {"stream": True, "max_tokens": 50, "stop": "0 w300"}],
    ids=["whole", "stream", "stream that the proxy ends"],
)
def test_a_reply_that_spans_a_weight_update_fails(start, processed, form):
    server = MockVllm(processed=processed, weight_version="1")
    proxy = start(server)
    with ThreadPoolExecutor() as pool:
        with holding(server, is_ours) as generating:
            reply = pool.submit(proxy.post, LEGACY, json=TEMPERED | form)
            wait_until(lambda: generating)
            server.weight_version = "2"
        assert failure_of(reply.result()) == "weights_changed"
    assert is_right(proxy.post(LEGACY, json=TEMPERED))


def test_a_weight_update_during_the_rescoring_fails_the_reply(start):
    server = MockVllm(processed=True, weight_version="1")
    proxy = start(server)
    with ThreadPoolExecutor() as pool:
        with holding(server, lambda call: is_ours(call) and "prompt_logprobs" in call.body) as rescoring:
            reply = pool.submit(proxy.post, LEGACY, json=TEMPERED)
            wait_until(lambda: rescoring)
            server.weight_version = "2"
        assert failure_of(reply.result()) == "weights_changed"
