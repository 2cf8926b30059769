"""SGLang under other names and launches."""

import pytest
from starlette.responses import JSONResponse

from tests.support.serving import in_thread, proxy_in_thread
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.wire import LEGACY, events


@pytest.mark.parametrize("gone", ["/get_model_info", "/model_info"])
def test_it_is_recognised_by_either_route(tiny, gone):
    class Lacking(SimulatedSglang):
        async def _answer(self, path, body):
            return JSONResponse({"detail": "Not Found"}, 404) if path == gone else await super()._answer(path, body)

    with in_thread(Lacking(tiny)) as url, proxy_in_thread(url) as proxy:
        assert proxy.get("/capabilities").json()["models"][0]["backend"] == "sglang"


def test_the_events_of_generate_are_increments_where_the_servers_are(proxy):
    asked = {"text": "The cat", "sampling_params": {"max_new_tokens": 6, "temperature": 0}, "return_logprob": True}
    whole = proxy.post("/generate", json=asked).json()
    *sent, _ = events(proxy.post("/generate", json=asked | {"stream": True}).text)
    assert len(sent) > 1
    assert "".join(event["text"] for event in sent) == whole["text"]
    assert [row[1] for event in sent for row in event["meta_info"]["output_token_logprobs"]] == whole["output_ids"]


def test_a_grammar_that_ends_before_min_tokens_is_refused(proxy, server):
    ending = {"type": "abort", "status_code": 500, "message": "Grammar accept_token failed for req"}
    server.override = lambda call: {"meta_info": {"output_token_logprobs": [], "finish_reason": ending}}
    error = proxy.post(LEGACY, json={"prompt": "Hi", "logprobs": 0, "regex": "a", "min_tokens": 5}).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_by_backend", "min_tokens")


@pytest.mark.parametrize("start", [None, 1])
def test_an_old_releases_mean_is_that_of_the_listed_prompt_values(tiny, start):
    class Old(SimulatedSglang):
        async def _joined(self, steps):
            return await super()._joined(steps) | {"normalized_prompt_logprob": -18.0}

    ids = tiny.encode("The cat sat on the mat")
    asked = {"input_ids": ids, "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
    with in_thread(Old(tiny)) as url, proxy_in_thread(url) as proxy:
        meta = proxy.post("/generate", json=asked | {"logprob_start_len": start}).json()["meta_info"]
    true = tiny.logprobs(ids)[range(1, len(ids) - 1), ids[2:]].mean().item()
    assert meta["normalized_prompt_logprob"] == (start and pytest.approx(true, abs=1e-4))
