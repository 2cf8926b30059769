import math
import statistics
import string

import pytest

from tests.support.choices import assert_right, true_options
from tests.support.judge import violations
from tests.support.serving import proxy_in_thread
from tests.support.wire import LEGACY

CHOICES = "/v1/choices"
ASK = {"prompt": "The capital of France is ", "options": ["Paris", "the cat food", "é"]}
USER = {"role": "user", "content": "Tell me about <think> tags."}


def test_siblings_cost_one_call_and_each_chain_one_more(proxy, server, tiny):
    letters = {"prompt": "Answer:\n", "options": list(string.ascii_uppercase[:24])}
    for request, calls in [(letters, 1), ({"prompt": "Answer:", "options": ["xyz", "zyx", "q"]}, 3)]:
        server.reset()
        reply = proxy.post(CHOICES, json=request).json()
        assert_right(tiny, request, reply)
        assert reply["usage"] == {"prompt_tokens": len(tiny.encode(request["prompt"])), "upstream_calls": calls}
        assert len(server.received) == calls


@pytest.mark.parametrize("normalize", ["tokens", "bytes", "unconditional"])
def test_normalizing(proxy, tiny, normalize):
    request = ASK | {"normalize": normalize} | ({"baseline_prompt": ""} if normalize == "unconditional" else {})
    reply = proxy.post(CHOICES, json=request).json()
    truth, alone = assert_right(tiny, request, reply), true_options(tiny, "", ASK["options"])[1]
    scores = {
        "tokens": [option.healed_logprob + statistics.fmean(option.values) for option in truth],
        "bytes": [
            option.logprob / len(f" {text}".encode()) for option, text in zip(truth, ASK["options"], strict=True)
        ],
        "unconditional": [option.logprob - base.logprob for option, base in zip(truth, alone, strict=True)],
    }[normalize]
    logs = [math.log(option["probability"]) for option in reply["options"]]
    assert [value - logs[0] for value in logs] == pytest.approx([score - scores[0] for score in scores], abs=1e-3)


@pytest.mark.parametrize("terminator", ["", ".", " c", " cat", "\nAnswer"])
def test_options_that_overlap_and_terminators(proxy, tiny, terminator):
    request = {"prompt": "x:", "options": ["1", "10", "100", "101", "5"], "terminator": terminator}
    assert_right(tiny, request, proxy.post(CHOICES, json=request).json())


def test_an_option_that_holds_another_with_its_terminator_takes_its_share(proxy):
    def masses(*options):
        reply = proxy.post(CHOICES, json={"prompt": "x:", "options": options, "terminator": "."}).json()
        return [math.exp(option["counted_logprob"]) for option in reply["options"]]

    assert sum(masses("1", "1.5")) == pytest.approx(masses("1")[0], rel=1e-9)


def test_an_option_inside_a_reasoning_block_is_refused(proxy, tiny):
    def ask(*begun):
        messages = [USER, *({"role": "assistant", "content": text} for text in begun)]
        return proxy.post(CHOICES, json={"messages": messages, "options": ["a", "b"]})

    assert "(clause S1)" in ask("<think>Hm, ").json()["error"]["message"]
    assert (ask().status_code, ask("<think></think>").status_code) == (200, 200)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"options": []}, "options"),
        ({"options": ["a", "a"]}, "options"),
        ({"options": ["a", ""]}, "options[1]"),
        ({"options": ["a", 1]}, "options[1]"),
        ({"options": list(map(str, range(1025)))}, "options"),
        ({"options": ["x" * 10**6]}, "options"),
        ({"prompt": None}, "prompt"),
        ({"prompt": "x y " * 1000}, "prompt"),
        ({"messages": [USER]}, "prompt"),
        ({"prompt": None, "messages": [{"role": "user"}]}, "messages[0].content"),
        ({"normalize": "unconditional"}, "baseline_prompt"),
        ({"normalize": "words"}, "normalize"),
        ({"terminator": "x" * 10**5, "options": list(map(str, range(1024)))}, "options"),
        ({"literal": {"options[3]": []}}, "literal"),
        ({"literal": {"prompt": [[0, 99]]}}, "literal"),
        ({"prompt": "a<|e", "options": ["nd|>"], "literal": {"options[0]": [[0, 4]]}}, "literal"),
        ({"temperature": 0.5}, "temperature"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input(proxy, server, fields, param):
    response = proxy.post(CHOICES, json=ASK | fields)
    assert (response.status_code, response.json()["error"]["param"], server.received) == (400, param, [])


def test_echoed_prompts_pay_for_a_shared_prefix_once(proxy, server, tiny):
    first, second = ([token] * 40 for token in (70, 71))
    prompts = [[*first, 80, 81], [*second, 80], [*first, 82], [*first, 80, 83], [*second, 84]]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
    assert violations(tiny, request, proxy.post(LEGACY, json=request).text) == {}
    scored = sum(len(body["input_ids"]) - body["logprob_start_len"] - 1 for body in server.bodies("/generate"))
    assert scored == 2 * 39 + 6


def select(proxy, prompt, choices, *, announce=True):
    """As the client of release 0.3.0 does it."""
    nothing = {"sampling_params": {"max_new_tokens": 0}}
    if announce:
        proxy.post("/generate", json={"text": prompt} | nothing)
    start = max(proxy.post("/tokenize", json={"prompt": prompt}).json()["count"] - 2, 0)
    texts = [prompt + choice for choice in choices]
    return proxy.post("/generate", json={"text": texts, "return_logprob": True, "logprob_start_len": start} | nothing)


@pytest.mark.parametrize(
    ("prompt", "choices"),
    [("Answer:\n", ["A", "B"]), ("x is ", ["cat", "cat food"]), ("x is cat", ["cat", " food"]), ("x", ["y", "z"])],
)
def test_select_counts_no_prompt_token(proxy, tiny, prompt, choices):
    for result, true in zip(select(proxy, prompt, choices).json(), true_options(tiny, prompt, choices)[1], strict=True):
        first, *rows = result["meta_info"]["input_token_logprobs"]
        assert (first[2], -1e-9 < first[0] < 0) == ("", True)
        assert [row[1] for row in rows] == true.ids
        assert result["meta_info"]["normalized_prompt_logprob"] == pytest.approx(
            statistics.fmean(true.values), abs=1e-3
        )


def test_another_replica_answers_select_only_where_the_boundary_is_plain(server_url, proxy):
    with proxy_in_thread(server_url) as other:
        assert (
            select(other, "Answer:\n", ["A", "B"], announce=False).json()
            == select(proxy, "Answer:\n", ["A", "B"]).json()
        )
        assert (
            select(other, "x y z ", ["cat!", "cat?"], announce=False).json()["error"]["code"]
            == "unsupported_by_backend"
        )


def test_generate_gives_raw_values(proxy, tiny):
    sampling = {"max_new_tokens": 6, "temperature": 0.5, "sampling_seed": 1, "regex": None, "stop": []}
    request = {"text": "The cat", "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
    whole = proxy.post("/generate", json=request).json()
    values, ids, _ = zip(
        *whole["meta_info"]["input_token_logprobs"], *whole["meta_info"]["output_token_logprobs"], strict=True
    )
    truth = [float(row[token]) for row, token in zip(tiny.logprobs(ids), ids[1:], strict=False)]
    assert (values[0], values[1:]) == (None, pytest.approx(truth, abs=1e-3))
