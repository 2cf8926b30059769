"""Requests from trainers' and harnesses' public reports, which the bare servers serve."""

import pytest

from tests.dropin.asking import FRANCE, assert_true_rows, both, documents_of
from tests.support.wire import CHAT, LEGACY, fold
from tests.zoo.cases import assistant
from tests.zoo.verifying import messages_of

vllm, sglang, llamacpp = (pytest.mark.server(name) for name in ("vllm", "sglang", "llamacpp"))
ASKED = FRANCE | {"model": "thinker", "max_tokens": 12}
GREEDY = {"temperature": 0, "max_new_tokens": 12}


@pytest.mark.server("vllm", "sglang")
@pytest.mark.parametrize(
    ("lenient", "strict"),
    [
        ({"prompt": "Hello there", "echo": True, "logprobs": True, "max_tokens": 1}, {"logprobs": 1}),
        ({"prompt": "Hello there", "logprobs": 0, "prompt_logprobs": True, "max_tokens": 4.0}, {"prompt_logprobs": 1}),
        (FRANCE | {"logprobs": 1, "max_tokens": 1}, {"logprobs": True}),
    ],
)
def test_lenient_types(bench, lenient, strict):
    asked = lenient | {"model": "thinker", "temperature": 0}
    clause, reply, wrong = bench.outcome(asked | strict | {"max_tokens": int(asked["max_tokens"])})
    assert (clause, wrong) == (None, {})
    (given,) = documents_of(bench.send(asked))
    (own,), (true,) = (found["choices"] for found in (given, reply))
    assert (messages_of(given), str(own["logprobs"])[:40]) == (messages_of(reply), str(true["logprobs"])[:40])


@pytest.mark.server("vllm", "sglang")
@pytest.mark.parametrize("asking", [{}, {"logprobs": True}])
def test_running_usage(bench, asking):
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    bare, ours = both(bench, CHAT, ASKED | options | asking | {"max_tokens": 3, "n": 2, "temperature": 0.01})
    counted = [event["usage"]["completion_tokens"] for event in ours if event.get("usage")]
    assert len(ours) - len(counted) <= sum(not event.get("usage") for event in bare)
    assert (counted[-1], ours[-1]["usage"]["prompt_tokens"]) == (6, bare[-1]["usage"]["prompt_tokens"])
    assert {1, 2, 3} <= set(counted) or not asking


@vllm
@pytest.mark.parametrize("asking", [{}, {"logprobs": True}])
def test_the_prompts_ids_are_in_the_first_chunk_alone(bench, asking):
    first, *rest = documents_of(bench.send(ASKED | asking | {"stream": True, "return_token_ids": True}))
    assert first["prompt_token_ids"] == bench.oracle.encode_chat(ASKED)
    assert not any(event.get("prompt_token_ids") for event in rest)


@vllm
def test_an_echo_in_chat(bench):
    begun = {"messages": [*ASKED["messages"], assistant("The capital")], "continue_final_message": True}
    (bare,), (ours,) = both(bench, CHAT, ASKED | begun | {"echo": True, "add_generation_prompt": False})
    assert messages_of(ours) == messages_of(bare)
    assert ours["choices"][0]["message"]["content"].startswith("The capital of")


@sglang
def test_meta_info_in_chat(bench):
    asked = ASKED | {"logprobs": True, "return_meta_info": True, "return_prompt_token_ids": True, "temperature": 0.5}
    (choice,) = documents_of(bench.send(asked))[0]["choices"]
    assert choice["prompt_token_ids"] == bench.oracle.encode_chat(asked)
    assert len(choice["meta_info"]["output_token_logprobs"]) == choice["meta_info"]["completion_tokens"]
    assert_true_rows(bench.oracle, choice["prompt_token_ids"], choice["meta_info"]["output_token_logprobs"])


@sglang
@pytest.mark.parametrize("asking", [False, True])
def test_no_stop_trim(bench, asking):
    kept, ids = {"skip_special_tokens": False, "no_stop_trim": True}, bench.oracle.encode_chat(ASKED)
    (bare,), (ours,) = both(
        bench, "/generate", {"input_ids": ids, "sampling_params": GREEDY | kept, "return_logprob": asking}
    )
    assert (ours["text"], ours["meta_info"]["finish_reason"]) == (bare["text"], bare["meta_info"]["finish_reason"])
    assert ours["text"].endswith("<|im_end|>")
    legacy = {"model": "thinker", "prompt": ids, "temperature": 0, "logprobs": 1 if asking else None} | kept
    assert documents_of(bench.send(legacy))[0]["choices"][0]["text"] == bare["text"]


@sglang
def test_each_event_of_generate_has_its_ids_and_values(bench):
    ids, sampling = bench.oracle.encode_chat(ASKED), {"temperature": 0.7, "sampling_seed": 1, "max_new_tokens": 12}
    asked = {"input_ids": ids, "stream": True, "return_logprob": True, "sampling_params": sampling}
    sent = documents_of(bench.proxy.post("/generate", json=asked))
    assert len(sent) > 2
    for event in sent:
        assert event["text"] == bench.oracle.tokenizer.decode(event["output_ids"], skip_special_tokens=True)
        assert [row[1] for row in event["meta_info"]["output_token_logprobs"]] == event["output_ids"]
        assert_true_rows(bench.oracle, ids, event["meta_info"]["output_token_logprobs"])


@sglang
@pytest.mark.parametrize("idle", [{"image_data": []}, {"rid": "mine"}, {"return_routed_experts": False}])
def test_fields_that_ask_for_nothing(bench, idle):
    asked = {"input_ids": [575, 510, 490], "sampling_params": GREEDY, "return_logprob": True} | idle
    (reply,) = documents_of(bench.proxy.post("/generate", json=asked))
    assert_true_rows(bench.oracle, asked["input_ids"], reply["meta_info"]["output_token_logprobs"])
    assert reply["meta_info"]["id"] == idle.get("rid", reply["meta_info"]["id"])


@sglang
@pytest.mark.parametrize(("mode", "temperature"), [("raw", 1), ("temperature", 0.5)])
def test_token_ids_logprob(bench, mode, temperature):
    ids, sampling = [575, 510, 490, 508], {"temperature": 0.5, "max_new_tokens": 2, "logprobs_mode": mode}
    asked = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 1, "token_ids_logprob": [6, 5]}
    (reply,) = documents_of(bench.proxy.post("/generate", json=asked | {"sampling_params": sampling}))
    logits = bench.oracle.logits(ids + reply["output_ids"])[:-1]
    first, *read = reply["meta_info"]["input_token_ids_logprobs"]
    written = reply["meta_info"]["output_token_ids_logprobs"]
    assert first is None
    for rows, true in ((read, logits[1:3].log_softmax(-1)), (written, (logits[3:] / temperature).log_softmax(-1))):
        assert [[token for _, token, _ in row] for row in rows] == [[6, 5]] * len(true)
        assert [value for row in rows for value, *_ in row] == pytest.approx(
            true[:, [6, 5]].flatten().tolist(), abs=2e-3
        )


@sglang
@pytest.mark.parametrize("form", [{}, {"logprobs": True}, {"logprobs": True, "stream": True, "temperature": 0.01}])
def test_input_ids_in_chat(bench, form):
    ids = bench.oracle.encode_chat(ASKED | {"messages": [{"role": "user", "content": "Is snow cold?"}]})
    bare, ours = (
        fold(sent) if form.get("stream") else sent[0] for sent in both(bench, CHAT, ASKED | form | {"input_ids": ids})
    )
    assert messages_of(ours) == messages_of(bare)
    assert "Paris" not in ours["choices"][0]["message"]["content"]
    if form:
        first = ours["choices"][0]["logprobs"]["content"][0]["logprob"]
        assert first == pytest.approx(float(bench.oracle.logprobs(ids)[-1].max()), abs=1e-3)


@pytest.mark.server("llamacpp", "sglang")
@pytest.mark.parametrize("asking", [{}, {"logprobs": 1}])
def test_any_model_name(bench, asking):
    (bare,), (ours,) = both(
        bench, LEGACY, {"model": "gpt-3.5-turbo", "prompt": "Is snow", "max_tokens": 1, "temperature": 0} | asking
    )
    assert messages_of(ours) == messages_of(bare)


@pytest.mark.parametrize("path", ["/chat/completions", "/invocations"])
def test_other_paths_of_chat(bench, path):
    asked = ASKED | {"logprobs": True, "max_tokens": 1}
    (entry,) = documents_of(bench.proxy.post(path, json=asked))[0]["choices"][0]["logprobs"]["content"]
    true = bench.oracle.logprobs(bench.oracle.encode_chat(asked))[-1].max()
    assert entry["logprob"] == pytest.approx(float(true), abs=1e-3)


@llamacpp
@pytest.mark.parametrize("asking", [{}, {"logprobs": True}, {"n_probs": 2}])
@pytest.mark.parametrize("own", [{"n_predict": 2}, {"lora": []}, {"max_tokens": -1}, {"logit_bias": [[5, False]]}])
def test_llamacpps_own_fields(bench, own, asking):
    (bare,), (ours,) = both(bench, CHAT, ASKED | own | asking)
    assert messages_of(ours) == messages_of(bare)
    assert bool(ours["choices"][0].get("logprobs")) == bool(asking)


@llamacpp
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (LEGACY, {"prompt": "Hi"}),
        (LEGACY, {"prompt": "Hi", "logprobs": 1, "logit_bias": {"5": 1}}),
        (CHAT, FRANCE | {"logit_bias": {"5": 1}}),
        (CHAT, FRANCE | {"logprobs": True}),
        ("/completion", {"prompt": "Hi", "logit_bias": [[5, 1]]}),
    ],
)
def test_under_ignore_eos_a_grammar_goes_on_while_it_can_and_then_ends_the_reply(bench, path, fields):
    """The bare server exits when the grammar has only end tokens left, or in newer builds turns the request down."""
    thinking_off = {"chat_template_kwargs": {"enable_thinking": False}} if path == CHAT else {}
    asked = {"model": "thinker", "grammar": 'root ::= "a"{1,6}', "ignore_eos": True, "max_tokens": 20, "temperature": 0}
    response = bench.proxy.post(path, json=asked | fields | thinking_off)
    if bench.setup.server == "llamacpp-newest" and "logprobs" not in fields:
        assert "EOG tokens cannot be banned" in response.json()["error"]["message"]
        return
    assert response.status_code == 200, response.text
    (reply,) = response.json().get("choices", [response.json()])
    assert (reply.get("message", reply).get("content") or reply["text"]) == "aaaaaa"
    assert reply.get("finish_reason", "stop") == "stop"
    assert bench.upstream.get("/health").status_code == 200


@llamacpp
@pytest.mark.parametrize("stream", [False, True])
def test_llamacpps_own_route_has_true_entries_or_none(bench, stream):
    ids = bench.oracle.encode_chat(ASKED)
    asked = {"prompt": ids, "n_predict": 8, "temperature": 0, "n_probs": 2, "stream": stream, "stop": ["ital of F"]}
    sent = documents_of(bench.proxy.post("/completion", json=asked))
    entries = [entry for event in sent for entry in event.get("completion_probabilities", ())]
    assert_true_rows(bench.oracle, ids, [(entry["logprob"], entry["id"], None) for entry in entries])
    assert all(bytes(entry["bytes"]) == bench.oracle.pieces[entry["id"]] for entry in entries)

    fragment = bench.oracle.pieces.index(b"\xf0")
    response = bench.proxy.post(
        "/completion", json=asked | {"grammar": 'root ::= "\U0001f999"', "logit_bias": [[fragment, 50]]}
    )
    assert '"param":"n_probs"' in response.text
