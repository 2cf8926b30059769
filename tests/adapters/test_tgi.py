"""On the simulator: no live TGI was run. Emulation and the scorer are tested here too, as TGI needs them most."""

import math
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import transformers

from logparity_contract.errors import SetupError
from tests.live.cases import chat
from tests.support.choices import assert_right
from tests.support.episodes import largest_gap, samples_of
from tests.support.judge import violations
from tests.support.oracle import Oracle
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.tgi import VERSIONS, create_app
from tests.support.tgi.native import Native
from tests.support.wire import CHAT, LEGACY, events

FRANCE = {"prompt": "The capital of France is", "logprobs": 3, "max_tokens": 3, "temperature": 0}


@contextmanager
def tgi(oracle, version="3.3.7", proxy=(), **options):
    app = create_app(oracle.model, oracle.tokenizer, version=version, model_id=oracle.name, **options)
    with in_thread(app) as url, proxy_in_thread(url, **dict(proxy)) as client:
        client.get("/capabilities")
        app.state.calls.clear()
        yield client, app.state.calls


@pytest.fixture(scope="module")
def plain(oracle):
    """3.3.7 as it starts without flags: five alternatives, and no prompt scores."""
    with tgi(oracle) as running:
        yield running


def generation_calls(calls):
    return [body for path, body in calls if path.startswith("/generate")]


@pytest.mark.parametrize("version", VERSIONS)
def test_top_p_leaves_the_alternatives_as_they_are_in_two_calls(oracle, version):
    request = chat(max_tokens=1, temperature=1, seed=0).request(oracle)
    with tgi(oracle, version) as (proxy, calls):
        truncated = proxy.post(CHAT, json=request | {"top_p": 0.5})
        assert len(generation_calls(calls)) == 2
        replies = (truncated, proxy.post(CHAT, json=request))
    assert violations(oracle, request | {"top_p": 0.5}, truncated.text) == {}
    first, second = (reply.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for reply in replies)
    assert (len(first), first) == (3, second)


def test_a_pick_outside_the_list_gets_its_value_without_prefill(oracle, plain):
    request = FRANCE | {"prompt": "I like", "logprobs": 5, "temperature": 2, "top_k": 50, "seed": 3}
    response = plain[0].post(LEGACY, json=request)
    assert violations(oracle, request, response.text) == {}
    assert any(len(top) == 6 for top in response.json()["choices"][0]["logprobs"]["top_logprobs"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"logprobs": 6}, "--max-top-n-tokens"),
        ({"prompt": "The capital of France is walrus", "echo": True}, "--scorer"),
        ({"logit_bias": {" dog": 100}}, "(clause B1)"),
        ({"logit_bias": {" Paris": -100}, "temperature": 1}, "temperature above 0"),
        ({"presence_penalty": 1, "temperature": 1, "top_p": 0.9}, "(clause F5)"),
        ({"prompt": [68, 88, 85]}, "(clause L4)"),  # "The", letter by letter
        ({"min_p": 0.1}, "min_p"),
    ],
)
def test_refusals_name_their_cause(plain, fields, named):
    error = plain[0].post(LEGACY, json=FRANCE | fields).json()["error"]
    assert (error["code"], named in error["message"]) == ("unsupported_by_backend", True), error


def test_neutral_values_never_reach_the_server(oracle, plain):
    request = FRANCE | {"temperature": 1, "top_p": 1, "presence_penalty": 0, "min_p": 0, "top_k": 0, "seed": -1}
    plain[1].clear()
    assert violations(oracle, request, plain[0].post(LEGACY, json=request).text) == {}
    assert len(generation_calls(plain[1])) == 1


def test_a_ban_costs_one_call_for_each_changed_pick(oracle, plain):
    request = FRANCE | {"logit_bias": {" Paris": -100}}
    plain[1].clear()
    response = plain[0].post(LEGACY, json=request)
    assert violations(oracle, request, response.text) == {}
    assert (response.headers["x-logparity-repairs"], len(generation_calls(plain[1]))) == (
        "rewrite-bias, rebuild, emulate-bias",
        2,
    )


def test_a_repetition_penalty_and_a_grammar_leave_values_raw(oracle):
    with tgi(oracle, "2.0.4") as (proxy, _):
        for fields in ({"repetition_penalty": 1.5}, {"grammar": {"type": "regex", "value": " Rome| Oslo"}}):
            reply = proxy.post(LEGACY, json=FRANCE | {"max_tokens": 1} | fields)
            assert violations(oracle, FRANCE | {"max_tokens": 1, "tools": None}, reply.text) == {}


def test_the_fallback_models_raw_lists_are_not_taken_for_processed_ones(oracle):
    request = FRANCE | {"temperature": 2, "top_k": 50, "seed": 3}
    with tgi(oracle, flash=False) as (proxy, _):
        assert violations(oracle, request, proxy.post(LEGACY, json=request).text) == {}
        assert proxy.post(LEGACY, json=request | {"logprobs_mode": "sampling"}).status_code == 400


def test_a_miss_found_late_is_an_event_or_a_mark(oracle, plain):
    """The story opens as every story does, and then draws a token that is not among the five listed."""
    sampled = {"temperature": 1, "repetition_penalty": 1.01, "max_tokens": 30, "stream": True}
    requests = (FRANCE | sampled | {"prompt": "Once upon a time", "seed": seed} for seed in range(8))
    for request in requests:
        if (response := plain[0].post(LEGACY, json=request)).status_code == 200:
            break
    first, *_, last = events(response.text)
    assert (len(first["choices"]), last["error"]["code"]) == (1, "unsupported_by_backend")
    with tgi(oracle, proxy={"on_inexact": "mark"}) as (marking, _):
        assert events(marking.post(LEGACY, json=request).text)[-2]["logparity"]["inexact"]


def test_a_key_is_checked_although_the_model_list_is_open(tiny):
    with tgi(tiny, api_key="k", proxy={"upstream_api_key": "k"}) as (proxy, _):
        statuses = [
            proxy.get("/tokenizer_info", headers={"authorization": f"Bearer {key}"}).status_code for key in "kx"
        ]
    assert statuses == [200, 401]


def test_an_emulated_penalty_samples_from_openais_distribution(oracle, plain):
    """The second token's frequencies, given the first, against the true ones with and without the penalty."""
    request = {
        "prompt": "yes, yes, no no no no no no no no no no no no no no no",
        "max_tokens": 2,
        "temperature": 0.7,
        "frequency_penalty": 2,
        "n": 100,
        "seed": 1,
    }
    texts = Counter(choice["text"] for choice in plain[0].post(LEGACY, json=request).json()["choices"])
    no, draws = oracle.token(" no"), sum(count for text, count in texts.items() if text.startswith(" no"))
    logits = oracle.logits([*oracle.encode(request["prompt"]), no])[-1]
    penalised, free = (float(oracle.sampling_logits(logits, request, seen).softmax(-1)[no]) for seen in ([no], []))
    spread = 3 * math.sqrt(draws * penalised * (1 - penalised))
    assert abs(texts[" no no"] - draws * penalised) < spread < abs(texts[" no no"] - draws * free)


PICTURED = "See ![](data:image/png;base64,AAAA) and"


@pytest.mark.parametrize("version", VERSIONS)
def test_text_that_a_vision_model_would_read_as_an_image_gets_no_values(tiny, version):
    plain = {"prompt": PICTURED, "max_tokens": 2, "temperature": 0}
    asking = [
        (LEGACY, plain | {"logprobs": 1}),
        (LEGACY, plain | {"logprobs": 1, "echo": True, "max_tokens": 0}),
        ("/v1/choices", {"prompt": PICTURED, "options": [" a", " b"]}),
    ]
    with tgi(tiny, version, reads_images=True) as (proxy, _):
        for path, request in asking:
            error = proxy.post(path, json=request).json()["error"]
            assert (error["code"], "as an image" in error["message"]) == ("unsupported_by_backend", True)
        assert proxy.post(LEGACY, json=plain).status_code == 200
    with tgi(tiny, version) as (proxy, _):
        assert violations(tiny, asking[0][1], proxy.post(LEGACY, json=asking[0][1]).text) == {}


def test_a_chat_with_such_text_gets_no_values_either(oracle):
    with tgi(oracle, reads_images=True) as (proxy, _):
        assert "as an image" in proxy.post(CHAT, json=chat(say=PICTURED).request(oracle)).json()["error"]["message"]


def test_a_reply_to_a_prompt_of_another_length_is_an_error(tiny, monkeypatch):
    with tgi(tiny) as (proxy, _):
        monkeypatch.setattr(Native, "_with_images", lambda _, text: f"{text} and more")
        assert "(clause T4)" in proxy.post(LEGACY, json=FRANCE).json()["error"]["message"]


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.5, "logprobs_mode": "temperature", "seed": 1}])
def test_a_neighbours_top_p_does_not_shorten_a_list_in_float16(tiny, tmp_path, fields):
    confident, request = Oracle(altered(tiny, tmp_path, 4)), FRANCE | {"logprobs": 5, "max_tokens": 1} | fields
    with tgi(confident, has_neighbour=True) as (proxy, _):
        response = proxy.post(LEGACY, json=request)
    assert response.status_code == 200, response.text
    assert violations(confident, request, response.text) == {}
    assert min(min(top.values()) for top in response.json()["choices"][0]["logprobs"]["top_logprobs"]) < -18


def test_a_value_that_has_overflowed_is_refused(tiny, monkeypatch):
    """TGI writes NaN as null, as it did in its own snapshots of a quantized model."""
    with tgi(tiny) as (proxy, _):
        monkeypatch.setattr("tests.support.tgi.shard.wire_float", lambda _: None)
        assert "(clause V3)" in proxy.post(LEGACY, json=FRANCE).json()["error"]["message"]


def test_an_encoder_decoder_model_gets_values_only_from_the_generating_pass(tiny):
    """Its reply does not continue its prompt, so a longer prompt scores nothing."""
    with tgi(tiny, is_encoder_decoder=True) as (proxy, _):
        assert violations(tiny, FRANCE, proxy.post(LEGACY, json=FRANCE).text) == {}
        for fields in ({"echo": True}, {"temperature": 0.5}, {"logit_bias": {"5": -100}}):
            assert proxy.post(LEGACY, json=FRANCE | fields).json()["error"]["code"] == "unsupported_by_backend"


def altered(oracle, folder, noise):
    model = transformers.AutoModelForCausalLM.from_pretrained(oracle.name)
    torch.manual_seed(1)
    with torch.no_grad():
        model.lm_head.weight += noise * torch.randn_like(model.lm_head.weight)
    model.save_pretrained(folder)
    oracle.tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_lora_adapter_has_its_own_values_and_an_unknown_name_gets_none(tiny, tmp_path):
    adapted = Oracle(altered(tiny, tmp_path, 0.1))
    request = {"prompt": "The cat", "echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0}
    with tgi(tiny, lora_adapters={"pirate": adapted.model}, enable_prefill_logprobs=True) as (proxy, _):
        base, named, mistyped = (
            proxy.post(LEGACY, json=request | {"model": name}) for name in (tiny.name, "pirate", "pirat")
        )
        assert [model["id"] for model in proxy.get("/v1/models").json()["data"]] == [tiny.name, "pirate"]
    assert violations(tiny, request, base.text) == violations(adapted, request, named.text) == {}
    assert "V1" in violations(tiny, request, named.text)
    assert mistyped.json()["error"]["code"] == "model_not_found"


ASK = {"prompt": "The cat", "options": [" food", "🦙"]}


def test_a_scorer_scores_what_the_upstream_cannot(tiny):
    echo = {"prompt": "The cat 🦙", "echo": True, "logprobs": 2, "max_tokens": 0}
    with proxy_in_thread(model=tiny.name) as engine:
        for scorer, label in [("local", "scorer=local"), (str(engine.base_url), "scorer=remote")]:
            with tgi(tiny, proxy={"scorer": scorer}) as (proxy, calls):
                response = proxy.post("/v1/choices", json=ASK)
                assert_right(tiny, ASK, response.json())
                assert label in response.headers["x-logparity-repairs"]
                assert not generation_calls(calls)
                if scorer == "local":
                    assert violations(tiny, echo, proxy.post(LEGACY, json=echo).text) == {}


def test_a_scorer_with_slightly_other_weights_is_inexact(tiny, tmp_path):
    settings = {"scorer": "local", "scorer_model": altered(tiny, tmp_path, 0.02)}
    with tgi(tiny, proxy=settings) as (proxy, _):
        assert "more than its noise" in proxy.post("/v1/choices", json=ASK).json()["error"]["message"]
    with tgi(tiny, proxy=settings | {"on_inexact": "mark"}) as (proxy, _):
        reply = proxy.post("/v1/choices", json=ASK).json()
    assert reply["logparity"] == {"inexact": ["S3"]}
    assert_right(Oracle(settings["scorer_model"]), ASK, reply)


def test_a_scorer_with_another_model_ends_the_start(tiny, tiny_sentencepiece, tmp_path):
    for model, problem in [(altered(tiny, tmp_path, 3), "another model"), (tiny_sentencepiece, "vocabulary")]:
        with pytest.raises(SetupError, match=problem), tgi(tiny, proxy={"scorer": "local", "scorer_model": model}):
            pass


def test_a_trajectory_goes_on_only_where_the_text_gives_its_ids(oracle, tmp_path):
    """The bias has the model write `a` twice, which is one token as text."""
    messages, biased = [], {"logit_bias": {str(oracle.token("a")): 100}, "max_tokens": 2}
    with tgi(oracle, proxy={"trajectories": tmp_path / "runs.db", "scorer": "local"}) as (proxy, _):
        for fields in ({"max_tokens": 3}, biased, {"max_tokens": 1}):
            messages.append({"role": "user", "content": "What is the capital of France?"})
            reply = proxy.post("/trajectories/one" + CHAT, json={"messages": messages, "temperature": 0} | fields)
            messages.append({"role": "assistant", "content": reply.json()["choices"][0]["message"]["content"]})
        found = samples_of(proxy, "one")
    assert [turn["opens_segment"] for turn in found["turns"]] == ["start", None, "retokenized"]
    assert largest_gap(oracle, found["samples"]) <= 1e-3
