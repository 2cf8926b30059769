"""The simulator shows TGI's documented faults and rules, and its raw values are those of plain transformers."""

import copy
import json
import socket
import threading
import time

import httpx
import pytest
import torch
import uvicorn
from starlette.testclient import TestClient

from tests.support.tgi import VERSIONS, create_app, load

pytestmark = pytest.mark.model
OLD, NEW = VERSIONS
PROMPT = "The capital of France is"
CHAT = {"model": "tgi", "messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 1}
YES = {"grammar": {"type": "regex", "value": "( yes| no)"}}


@pytest.fixture(scope="module")
def loaded():
    return load()


@pytest.fixture(scope="module")
def serve(loaded):
    return lambda version=NEW, **options: TestClient(create_app(*loaded, version=version, **options))


@pytest.fixture(scope="module")
def old(serve):
    return serve(OLD)


@pytest.fixture(scope="module")
def new(serve):
    return serve(NEW)


@pytest.fixture(params=["old", "new"])
def either(request):
    return request.getfixturevalue(request.param)


def post(client, inputs=PROMPT, path="/generate", **parameters):
    return client.post(path, json={"inputs": inputs, "parameters": {"max_new_tokens": 1, "details": True} | parameters})


def details(client, inputs=PROMPT, **parameters):
    return post(client, inputs, **parameters).raise_for_status().json()["details"]


def chat(client, **fields):
    return client.post("/v1/chat/completions", json=CHAT | fields)


def events(response):
    data = [block.removeprefix("data:").strip() for block in response.text.split("\n\n")[:-1]]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def column(tokens, key):
    return [token[key] for token in tokens]


@torch.no_grad()
def logits(loaded, ids):
    return loaded[0](torch.tensor([ids])).logits[0]


def test_raw_values_match_transformers_whatever_came_before(loaded, old):
    for prompt in (PROMPT, PROMPT + " Paris. It", "The capital of Peru is"):
        reply = details(old, prompt, max_new_tokens=3, top_n_tokens=5, decoder_input_details=True)
        tokens = reply["prefill"] + reply["tokens"]
        ids = column(tokens, "id")
        truth = logits(loaded, ids).log_softmax(-1)[:-1]
        assert ids[:-3] == loaded[1].encode(prompt)
        expected = [None, *truth[range(len(truth)), ids[1:]].tolist()]
        assert column(tokens, "logprob") == pytest.approx(expected, abs=2e-4)
        assert column(reply["top_tokens"][-1], "id") == truth[-1].topk(5).indices.tolist()


def test_top_p_leaves_one_alternative_at_zero(either):
    (entry,) = chat(either, top_p=0.5, logprobs=True, top_logprobs=3).json()["choices"][0]["logprobs"]["content"]
    assert entry == {"token": "The", "logprob": 0, "top_logprobs": [{"token": "The", "logprob": 0}]}


def test_values_come_after_penalties_and_temperature(loaded, new):
    ids = loaded[1].encode(PROMPT + " the capital of")
    scores = logits(loaded, ids)[-1]
    for id in set(ids):
        scores[id] = (scores[id] * 1.1 if scores[id] < 0 else scores[id] / 1.1) - 0.5 * ids.count(id) / len(ids)
    options = {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "temperature": 0.7, "top_k": 4, "top_n_tokens": 5}
    (row,) = details(new, PROMPT + " the capital of", **options)["top_tokens"]
    assert column(row, "logprob") == pytest.approx((scores / 0.7).topk(4).values.log_softmax(-1).tolist(), abs=2e-4)


def test_the_fallback_reports_raw_alternatives(serve, new):
    reply = details(serve(flash=False), top_p=0.3, top_n_tokens=3, decoder_input_details=True)
    raw = details(new, top_n_tokens=3)["top_tokens"][0]
    assert column(reply["top_tokens"][0], "logprob") == pytest.approx(column(raw, "logprob"), abs=2e-4)
    assert (reply["tokens"][0]["logprob"], len(reply["prefill"])) == (0, 5)


def test_prefill_needs_its_flag(serve, new):
    assert details(new, decoder_input_details=True)["prefill"] == []
    assert len(details(serve(enable_prefill_logprobs=True), decoder_input_details=True)["prefill"]) == 5


def test_a_grammar_masks_the_values(new):
    reply = details(new, max_new_tokens=9, top_n_tokens=5, **YES)
    assert set(column(reply["top_tokens"][0], "text")) <= {" ", " y", " ye", " yes", " n", " no"}
    assert reply["tokens"][-1] == {"id": 2, "text": "<|im_end|>", "logprob": 0, "special": True}
    assert reply["finish_reason"] == "eos_token"
    assert details(new, max_new_tokens=reply["generated_tokens"], **YES)["finish_reason"] == "length"


def test_a_stop_must_end_a_token_and_is_kept(new):
    assert post(new, max_new_tokens=3, stop=["ris"]).json()["generated_text"] == " Paris"
    assert details(new, max_new_tokens=3, stop=["Par"])["finish_reason"] == "length"


def test_fragments_are_held_until_their_character_is_whole(new):
    reply = post(new, "🦙" * 6, max_new_tokens=4, top_n_tokens=1).json()
    assert column(reply["details"]["tokens"], "text") == ["", "", "🦙", ""]
    assert reply["details"]["top_tokens"][0][0]["text"] == "\ufffd"
    assert reply["generated_text"] == ""


def test_rounds_overshoot_or_end_early(serve):
    assert details(serve(round_tokens=2), max_new_tokens=3)["generated_tokens"] == 4
    tight = serve(round_tokens=2, max_input_tokens=7, max_total_tokens=8)
    assert details(tight, max_new_tokens=3)["generated_tokens"] == 2


def test_tokenize_slices_by_version(old, new):
    assert column(post(new, "é 🦙 ok", "/tokenize").json(), "text") == ["é", " 🦙", "🦙", "🦙", " ok"]
    assert column(post(old, "é 🦙 ok", "/tokenize").json(), "text") == ["é ", "🦙 ok", " ok", " ok", ""]


def test_old_drops_a_doubled_bos_that_its_header_counts(old):
    response = post(old, "<|im_start|><|im_start|>user", decoder_input_details=True)
    assert (response.headers["x-prompt-tokens"], len(response.json()["details"]["prefill"])) == ("3", 2)
    assert post(old, "<|im_start|>").status_code == 424


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"temperature": 0}, "`temperature` must be strictly positive"),
        ({"top_p": 0.99999999}, "`top_p` must be > 0.0 and < 1.0"),
        ({"top_n_tokens": 20}, "`top_n_tokens` must be >= 0 and <= 5. Given: 20"),
        ({"max_new_tokens": 0}, "`max_new_tokens` must be strictly positive"),
    ],
)
def test_validation_is_422_or_an_event(either, parameters, message):
    error = {"error": f"Input validation error: {message}", "error_type": "validation"}
    whole, streamed = post(either, **parameters), post(either, path="/generate_stream", **parameters)
    assert (whole.status_code, whole.json()) == (422, error)
    assert (streamed.status_code, events(streamed)) == (200, [error])


def test_wrong_types_are_plain_text(either):
    for response in (chat(either, logit_bias={}), chat(either, stop="."), post(either, stop=None, seed=-1)):
        assert (response.status_code, response.headers["content-type"]) == (422, "text/plain; charset=utf-8")


def test_a_stream_says_what_the_whole_reply_says(either):
    options = {"max_new_tokens": 3, "top_n_tokens": 2, "do_sample": True, "seed": 7}
    (whole,) = post(either, path="/", **options).json()
    streamed = events(post(either, path="/generate_stream", **options))
    assert column(streamed, "token") == whole["details"]["tokens"]
    assert column(streamed, "top_tokens") == whole["details"]["top_tokens"]
    assert PROMPT + streamed[-1]["generated_text"] == whole["generated_text"]


def test_chat_streams_end_by_version(old, new):
    fields = {"stream": True, "temperature": 0, "max_tokens": 20, "stream_options": {"include_usage": True}}
    *chunks, counts, done = events(chat(new, **fields))
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")
    assert counts["usage"] == {"prompt_tokens": 37, "completion_tokens": len(chunks), "total_tokens": 37 + len(chunks)}
    assert events(chat(old, **fields))[-1]["choices"][0]["finish_reason"] == "eos_token"
    assert events(chat(new, stream=True, top_p=1))[0]["error"]["http_status_code"] == 422


def test_completions_have_no_logprobs(either):
    body = {"model": "tgi", "prompt": [PROMPT, PROMPT], "max_tokens": 2, "temperature": 0, "logprobs": 1, "echo": True}
    reply = either.post("/v1/completions", json=body).json()
    assert reply["choices"][0] == {"index": 0, "text": " Paris.", "logprobs": None, "finish_reason": "length"}
    assert reply["usage"]["total_tokens"] == 14
    chunks = events(either.post("/v1/completions", json=body | {"stream": True}))
    assert [chunk["choices"][0]["index"] for chunk in chunks[:4]] == [0, 1, 0, 1]


def test_the_template_keeps_whitespace_and_continues_an_assistant(loaded, old):
    tokenizer = copy.copy(loaded[1])
    tokenizer.chat_template = "{% for m in messages %}\n{{ m.content }}|{% endfor %}"
    client = TestClient(create_app(loaded[0], tokenizer, version=NEW))
    body = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b "}]}
    assert client.post("/chat_tokenize", json=body).json()["templated_text"] == "\na|\nb"
    assert old.post("/chat_tokenize", json=body).status_code == 404


def test_what_is_not_simulated_is_501(new):
    assert chat(new, tools=[{"type": "function"}], stream=True).status_code == 501
    assert post(new, path="/generate_stream", grammar={"type": "regex", "value": "a+"}).status_code == 501


def test_the_key_guards_generation_and_calls_are_recorded(serve):
    client = serve(api_key="key")
    assert client.get("/info").json()["version"] == "3.3.6-dev0"
    assert client.post("/tokenize", json={"inputs": "a"}).status_code == 401
    assert client.app.state.calls == [("/info", None), ("/tokenize", {"inputs": "a"})]
    assert client.post("/tokenize", json={"inputs": "a"}, headers={"authorization": "Bearer key"}).is_success


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_work_stops_when_the_client_leaves(loaded, path):
    app = create_app(*loaded, version=NEW)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        request = httpx.Request("POST", "http://127.0.0.1", json={"inputs": "1, 2, 3, 4,", "parameters": {}})
        head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        with socket.create_connection(listener.getsockname()) as connection:
            connection.sendall(f"{head}\r\n".encode() + request.content)
            thread.start()
            deadline = time.monotonic() + 30
            while not app.state.shard.generated_tokens and time.monotonic() < deadline:
                time.sleep(0.01)
        server.should_exit = True  # uvicorn waits for its handlers, so one that kept going would be counted
        thread.join(30)
    assert 0 < app.state.shard.generated_tokens < 10
