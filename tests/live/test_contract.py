"""Every reply through the proxy, against float32 transformers."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.live.cases import CASES, FRANCE, MIXED_TEXT, TOOL, chat
from tests.live.verifying import send, verify, verify_case
from tests.support.readme import assert_first_example_prints_what_it_shows
from tests.support.serving import client_for
from tests.support.wire import CHAT, LEGACY, reply_of

_MIXED = {
    "chat temperature": True,
    "chat fragments": False,
    "chat stop inside a token": True,
    "legacy sampled": True,
    "legacy two prompts twice": False,
    "echo": True,
    "echo only": False,
    "echo as a harness sends it": False,
}


@pytest.mark.parametrize("name", CASES)
def test_case(target, proxy, oracle, name):
    verify_case(target, proxy, oracle, name)


def test_eight_mixed_requests_at_once(target, proxy, oracle):
    cases = [(name, stream) for name, stream in _MIXED.items() if target.runs(CASES[name])]
    cases = (cases * 2)[:8]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda case: send(proxy, oracle, *case), cases))
    for (name, _), (request, response) in zip(cases, results, strict=True):
        verify(target, oracle, name, request, response)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["chat greedy", "legacy greedy", "legacy text bias"])
def test_text_is_the_same_without_logprobs(target, proxy, oracle, name, stream):
    if name in target.refusals or not target.runs(CASES[name]):
        pytest.skip("this target does not serve it")
    asked = CASES[name].request(oracle, stream=stream)
    plain = {key: value for key, value in asked.items() if "logprobs" not in key}
    choices = [reply_of(body, proxy.post(CASES[name].path, json=body).text)["choices"][0] for body in (asked, plain)]
    with_logprobs, without = (choice.get("text") or choice["message"]["content"] for choice in choices)
    assert without == with_logprobs
    assert not choices[1].get("logprobs")


def test_the_official_client_reads_a_stream(target, proxy, oracle):
    if "chat two choices" in target.refusals:
        pytest.skip("this target gives no logprobs")
    with openai.OpenAI(base_url=f"{proxy.base_url}/v1", api_key=target.key or "none", max_retries=0) as client:
        name = client.models.list().data[0].id
        if not target.has_template:
            with pytest.raises(openai.BadRequestError, match="chat template"):
                client.chat.completions.create(model=name, messages=[{"role": "user", "content": "Hi"}])
            return
        with client.chat.completions.stream(model=name, **CASES["chat two choices"].body) as stream:
            choices = stream.until_done().current_completion_snapshot.choices
    assert len(choices) == 2
    for choice in choices:
        assert choice.message.role == "assistant"
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_the_readmes_first_example(target, proxy):
    if target.name not in ("vllm", "sglang", "llamacpp"):
        pytest.skip("the README's output is for these servers, and for the engine in tests/command")
    assert_first_example_prints_what_it_shows(str(proxy.base_url))


def test_tokenizer_routes(target, proxy, oracle):
    ids = proxy.post("/tokenize", json={"prompt": MIXED_TEXT}).json()["tokens"]
    assert ids == oracle.encode(MIXED_TEXT)
    assert proxy.post("/detokenize", json={"tokens": ids}).json()["prompt"] == MIXED_TEXT
    assert proxy.get("/tokenizer_info").json()["eos_token"] == oracle.tokenizer.eos_token
    if target.has_template:
        conversation = {"messages": CASES["chat several turns"].body["messages"]}
        assert proxy.post("/tokenize", json=conversation).json()["tokens"] == oracle.encode_chat(conversation)
    listed = proxy.get("/vocabulary").json()
    assert listed["size"] == len(oracle.pieces)
    assert [token["bytes"] for token in listed["tokens"]] == [
        None if token in oracle.special else list(piece) for token, piece in enumerate(oracle.pieces)
    ]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (LEGACY, {"prompt": [1, 2, 10**6]}, "prompt"),
        (LEGACY, {"prompt": ""}, "prompt"),
        (LEGACY, {"prompt": "", "logprobs": 0}, "prompt"),
        (LEGACY, {"prompt": "word " * 9000}, "prompt"),
        (LEGACY, {"prompt": FRANCE, "max_tokens": 10**6, "stream": True}, "max_tokens"),
        (LEGACY, {"prompt": FRANCE, "logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 9000}]}, "messages"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "word " * 9000}], "logprobs": True, "stream": True},
            "messages",
        ),
    ],
)
def test_bad_input_is_named_and_the_server_lives(target, proxy, path, body, param):
    if "logprobs" in body and "chat greedy" in target.refusals:
        pytest.skip("this target refuses logprobs before it reads the prompt")
    if param == "max_tokens" and target.name.startswith(("llama", "ollama")):
        pytest.skip("these servers end a reply at their context, so the proxy does too")
    if target.name.startswith("mlx-lm") and (param == "max_tokens" or len(str(body)) > 9000):
        pytest.skip("this server sets its context no limit")
    if body == {"prompt": ""} and target.name.startswith("llamacpp"):
        pytest.skip("the bare server serves it, so the proxy does too (F7)")
    response = proxy.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text
    assert proxy.post(LEGACY, json={"prompt": FRANCE, "max_tokens": 1}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_ends_at_the_context_where_the_server_lets_it(target, proxy, oracle, stream):
    if target.name not in ("llamacpp", "ollama", "ollama-0.33"):
        pytest.skip("other servers refuse this")
    request = {"prompt": oracle.encode("1, 2, 3, " * 300)[:2045], "max_tokens": 10**6, "logprobs": 0, "temperature": 0}
    request |= {"stream": stream}
    (choice,) = reply_of(request, proxy.post(LEGACY, json=request).text)["choices"]
    assert (len(choice["logprobs"]["tokens"]), choice["finish_reason"]) == (3, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_sglang_rejects_is_named(target, proxy, stream):
    if target.name != "sglang":
        pytest.skip("only SGLang answers that with a reply of one token")
    response = proxy.post(LEGACY, json={"prompt": FRANCE, "logprobs": 0, "ebnf": "{not a grammar", "stream": stream})
    assert (response.status_code, "grammar" in response.json()["error"]["message"].lower()) == (400, True), (
        response.text
    )


def test_mlx_lm_is_not_blamed_for_a_grammar_or_a_bias_that_nobody_asked_for(target, proxy, oracle):
    if target.name != "mlx-lm":
        pytest.skip("other servers have grammars, or can score")
    offering = chat(tools=[TOOL | {"function": TOOL["function"] | {"strict": False}}]).request(oracle)
    assert verify(target, oracle, "offered tools", offering, proxy.post(CHAT, json=offering))
    error = proxy.post(CHAT, json=chat(presence_penalty=0.5).request(oracle)).json()["error"]
    assert "values change with penalties" in error["message"]


def test_the_middleware_keeps_the_servers_key_and_routes(target, upstream, proxy):
    if not target.key:
        pytest.skip("only for a server that holds the middleware")
    body = {"prompt": FRANCE, "options": ["a", "b"], "tokens": [1], "text": FRANCE}
    with client_for(upstream) as stranger:
        for path in (LEGACY, "/v1/choices", "/tokenize", "/detokenize", "/generate"):
            assert stranger.post(path, json=body).status_code == 401
        for path in ("/v1/models", "/vocabulary", "/tokenizer_info", "/capabilities", "/get_model_info"):
            assert stranger.get(path).status_code == 401
        assert "vllm:" in stranger.get("/metrics").text
    assert proxy.get("/capabilities").json()["models"][0]["backend"] == "vllm"
