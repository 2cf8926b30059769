"""The same entries in the other APIs' shapes, against float32 transformers."""

import pytest

from tests.live.cases import CASES, FRANCE
from tests.live.verifying import refused_clause
from tests.support.judge import Judge
from tests.support.responses import RESPONSES, as_response_request, entries_in, response_of, said_in
from tests.support.wire import LEGACY, events

AS_RESPONSES = ["chat greedy", "chat several turns", "chat to the end token", "chat temperature", "chat fragments"]
AS_RESPONSES += ["chat stop inside a token", "chat schema", "chat forced tool call", "chat a hundred alternatives"]
INFERENCE = "/inference/v1/generate"
RANKING = ("engine", "engine-gpt2", "vllm", "vllm-middleware", "vllm-processed", "vllm-logits", "sglang", "llamacpp")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("name", AS_RESPONSES)
def test_a_response(target, proxy, oracle, name, stream):
    if not target.runs(CASES[name]):
        pytest.skip("the model has no chat template, or the simulator no grammar")
    chat = CASES[name].request(oracle, stream=stream)
    request = as_response_request(chat)
    sent = proxy.post(RESPONSES, json=request)
    assert refused_clause(request, sent) == target.refusals.get(name), sent.text[-500:]
    if name in target.refusals:
        return
    response = response_of(request, sent)
    _, content, calls = said_in(response)
    choice = {
        "index": 0,
        "message": {"content": content, "tool_calls": [{"function": {"arguments": given}} for _, given in calls]},
        "logprobs": {"content": entries_in(response)},
        "finish_reason": "length" if response["status"] == "incomplete" else "stop",
    }
    assert Judge(oracle, chat, target.tolerance).judge({"choices": [choice]}) == {}
    assert response["usage"]["input_tokens"] == len(oracle.encode_chat(chat)) or "tools" in chat
    assert bool(calls) == ("tools" in chat)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_a_response_without_logprobs_is_served_everywhere(target, proxy, oracle, stream):
    if not target.has_template:
        pytest.skip("the model has no chat template")
    asked = {"model": oracle.name, "input": "What is the capital of France?", "temperature": 0, "max_output_tokens": 16}
    sent = proxy.post(RESPONSES, json=asked | {"stream": stream})
    assert sent.status_code == 200, sent.text
    response = events(sent.text)[-1]["response"] if stream else sent.json()
    assert "Paris" in said_in(response)[1]


def test_an_earlier_response_is_never_ignored(target, proxy, oracle):
    asked = {"model": oracle.name, "input": "Hi", "previous_response_id": "resp_0", "max_output_tokens": 16}
    sent = proxy.post(RESPONSES, json=asked)
    assert sent.status_code in (400, 404), sent.text
    if not target.name.startswith(("vllm", "sglang")):
        assert (refused_clause(asked, sent), sent.json()["error"]["param"]) == ("R4", "previous_response_id")


@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
def test_sglangs_score(target, upstream, proxy, oracle, as_ids):
    query, items = "The capital of", [" France is", " Italy is"]
    labels = [oracle.token(" Paris"), oracle.token(" Rome"), oracle.token(" banana")]
    asked = {"query": oracle.encode(query), "items": list(map(oracle.encode, items))} if as_ids else {}
    asked = {"query": query, "items": items, "label_token_ids": labels, "return_token_logprobs": True} | asked
    sent = proxy.post("/v1/score", json=asked)
    if "choices: 24 letters" in target.refusals:
        assert refused_clause(asked, sent) == "S6"
        return
    rows = [oracle.logprobs(oracle.encode(query + item))[-1][labels] for item in items]
    assert sent.json()["token_logprobs"] == [pytest.approx(row.tolist(), abs=target.tolerance) for row in rows]
    assert sent.json()["scores"] == [pytest.approx(row.exp().tolist(), abs=target.tolerance) for row in rows]
    softmax = asked | {"apply_softmax": True, "temperature": 2}
    shares = [pytest.approx((row / 2).softmax(0).tolist(), abs=target.tolerance) for row in rows]
    assert proxy.post("/v1/score", json=softmax).json()["scores"] == shares


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_vllms_generate(target, proxy, oracle, stream):
    prompt = oracle.encode(FRANCE)
    sampling = {"max_tokens": 3, "temperature": 0.7, "seed": 1, "logprobs": 2, "n": 2, "output_kind": 2}
    asked = {"token_ids": prompt, "sampling_params": sampling, "stream": stream}
    sent = proxy.post(INFERENCE, json=asked)
    assert refused_clause(asked, sent) == target.refusals.get("legacy ids"), sent.text
    if "legacy ids" in target.refusals:
        return
    parts = [choice for reply in (events(sent.text)[:-1] if stream else [sent.json()]) for choice in reply["choices"]]
    for index in range(2):
        own = [part for part in parts if part["index"] == index]
        ids = [token for part in own for token in part["token_ids"]]
        entries = [entry for part in own for entry in part["logprobs"]["content"]]
        assert ([entry["token_id"] for entry in entries], own[-1]["finish_reason"] is not None) == (ids, True)
        for entry, row in zip(entries, oracle.logprobs(prompt + ids)[len(prompt) - 1 :], strict=False):
            assert [other["token_id"] for other in entry["top_logprobs"]] == row.topk(2).indices.tolist()
            for listed in (entry, *entry["top_logprobs"]):
                assert listed["logprob"] == pytest.approx(float(row[listed["token_id"]]), abs=target.tolerance)
                assert listed["rank"] in (None, int((row > row[listed["token_id"]]).sum()) + 1)


def test_sglangs_generate_gives_the_sampled_ids(target, proxy, oracle):
    if "legacy ids" in target.refusals:
        pytest.skip("this target gives no ids")
    asked = {"input_ids": oracle.encode(FRANCE), "sampling_params": {"max_new_tokens": 3}, "return_logprob": True}
    reply = proxy.post("/generate", json=asked | {"sampling_params": {"max_new_tokens": 3, "temperature": 0}}).json()
    assert reply["output_ids"] == [row[1] for row in reply["meta_info"]["output_token_logprobs"]]
    assert oracle.tokenizer.decode(reply["output_ids"]) == reply["text"]


def test_every_prompt_token_has_its_rank(target, proxy, oracle):
    """Also where prompts share a start, and far down the vocabulary."""
    if target.name not in RANKING:
        pytest.skip("this target cannot find every rank")
    start = "The committee met on Tuesday to discuss the budget, and"
    asked = {"prompt": [f"{start} zebra 🦙", f"{start} Parma"], "prompt_logprobs": 0, "logprobs": 0, "max_tokens": 1}
    reply = proxy.post(LEGACY, json=asked | {"temperature": 0}).json()
    assert Judge(oracle, asked | {"temperature": 0}, target.tolerance).judge(reply) == {}
    ranks = [
        own["rank"] for choice in reply["choices"] for row in choice["prompt_logprobs"][1:] for own in row.values()
    ]
    assert None not in ranks
    assert max(ranks) > 1000
