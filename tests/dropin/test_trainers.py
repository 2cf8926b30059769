"""The requests to `/generate` that AReaL 1.0.4 and slime make, with the fields and defaults that their source has."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dropin.asking import FRANCE, assert_true_rows, documents_of
from tests.support.serving import client_for, proxy_in_process

pytestmark = pytest.mark.server("sglang")

_AREAL = {"top_p": 1.0, "top_k": 10**8, "ignore_eos": False, "skip_special_tokens": True, "frequency_penalty": 0.0}
_SLIME = {"top_p": 1.0, "top_k": -1, "stop": None, "stop_token_ids": None, "skip_special_tokens": False}
_SLIME |= {"no_stop_trim": True, "spaces_between_special_tokens": False}
ROLLOUTS = {
    "AReaL": (_AREAL | {"stop_token_ids": [2002]}, {"image_data": [], "stream": False}),
    "AReaL, with a stop": (_AREAL | {"stop_token_ids": [], "stop": [" is"]}, {"image_data": None, "stream": False}),
    "AReaL, replaying routes": (_AREAL, {"image_data": [], "return_routed_experts": True}),
    "slime": (_SLIME, {}),
    "slime, with top_p": (_SLIME | {"top_p": 0.9, "custom_params": {"return_top_p_token_ids": True}}, {}),
    "slime, seeded and named": (_SLIME | {"sampling_seed": 3}, {"rid": "agent-turn"}),
    "slime, streamed": (_SLIME, {"stream": True}),
}


@pytest.fixture(scope="module")
def for_training(bench):
    upstream = str(bench.upstream.base_url)
    with proxy_in_process("--no-access-log", "--upstream", upstream, "--preset", "rl") as url, client_for(url) as proxy:
        yield proxy


@pytest.mark.parametrize("is_tempered", [False, True], ids=["raw", "preset rl"])
@pytest.mark.parametrize("name", ROLLOUTS)
def test_a_rollout(bench, for_training, name, is_tempered):
    (sampling, fields), ids = ROLLOUTS[name], bench.oracle.encode_chat(FRANCE)
    sampling = sampling | {"temperature": 0.8, "max_new_tokens": 16}
    asked = {"input_ids": ids, "sampling_params": sampling, "return_logprob": True} | fields
    bare = documents_of(bench.upstream.post("/generate", json=asked))[-1]
    ours = documents_of((for_training if is_tempered else bench.proxy).post("/generate", json=asked))[-1]
    meta = ours["meta_info"]
    assert (bare.keys() - ours.keys(), bare["meta_info"].keys() - meta.keys()) == (set(), set())
    assert [row[1] for row in meta["output_token_logprobs"]] == ours["output_ids"]
    assert (meta["completion_tokens"], meta["prompt_tokens"]) == (len(ours["output_ids"]), len(ids))
    assert_true_rows(bench.oracle, ids, meta["output_token_logprobs"], 0.8 if is_tempered else 1)


@pytest.mark.parametrize(
    ("begin", "sampling"),
    [
        (5, {"max_new_tokens": 1, "temperature": 0.0}),
        (0, {"max_new_tokens": 0, "temperature": 0.8, "skip_special_tokens": False}),
    ],
    ids=["AReaL", "slime"],
)
def test_a_teachers_scores(bench, begin, sampling):
    ids = bench.oracle.encode_chat(FRANCE)
    asked = {"input_ids": ids, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": begin}
    (reply,) = documents_of(bench.proxy.post("/generate", json=asked | {"top_logprobs_num": 0}))
    first, *rows = reply["meta_info"]["input_token_logprobs"]
    assert (first[:2], len(rows)) == ([None, ids[begin]], len(ids) - begin - 1)
    assert_true_rows(bench.oracle, ids[: begin + 1], rows)


def test_a_rollout_that_is_aborted_keeps_its_tokens(bench):
    ids, sampling = bench.oracle.encode_chat(FRANCE), {"temperature": 0.8, "max_new_tokens": 1500, "ignore_eos": True}
    asked = {"rid": "cut", "input_ids": ids, "sampling_params": sampling, "return_logprob": True}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(bench.proxy.post, "/generate", json=asked)
        while not reply.done():
            documents_of(
                bench.proxy.post("/generate", json={"input_ids": ids, "sampling_params": {"max_new_tokens": 8}})
            )
            bench.proxy.post("/abort_request", json={"rid": "cut"})
    meta = documents_of(reply.result())[0]["meta_info"]
    assert meta["finish_reason"]["type"] == "abort"
    assert_true_rows(bench.oracle, ids, meta["output_token_logprobs"])
