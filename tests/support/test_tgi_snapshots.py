"""The simulator, and the adapter on it, against the replies that TGI's own tests keep of the real server.

They were made on GPUs in 16 bits, and passed through a client library, which adds null fields. None has alternatives.
"""

import json

import pytest

from tests.support.checkouts import checkout
from tests.support.oracle import GPT2, oracle_for
from tests.support.serving import client_for, in_thread, proxy_in_thread
from tests.support.tgi import create_app
from tests.support.wire import CHAT, LEGACY, events

pytestmark = pytest.mark.model
_FOLDER = "integration-tests/models/__snapshots__/"
_FLOAT16 = 0.07  # two snapshots of one request differ by half of this
_QUESTION = "What is deep learning?"


@pytest.fixture(scope="module")
def snapshots(pytestconfig):
    """By name, the replies or events of each."""
    repository = checkout(pytestconfig, "huggingface/text-generation-inference")
    paths = [path for path in repository.files_under(_FOLDER) if path.endswith(".json")]
    documents = {path.removeprefix(_FOLDER): json.loads(repository.read(path)) for path in paths}
    return {name: each if isinstance(each, list) else [each] for name, each in documents.items()}


def simulating(oracle, **options):
    return in_thread(create_app(oracle.model, oracle.tokenizer, version="3.3.7", model_id=oracle.name, **options))


def generate(server, text=_QUESTION, **parameters):
    asked = {"inputs": text, "parameters": {"max_new_tokens": 10, "details": True} | parameters}
    return server.post("/generate", json=asked).json()


def shape(value, path=""):
    """Where a document has a value of which type. A finish reason and an object's name count as their own types."""
    if isinstance(value, dict):
        return {found for name, inner in value.items() for found in shape(inner, f"{path}.{name}")}
    if isinstance(value, list):
        return {found for inner in value for found in shape(inner, f"{path}[]")}
    is_name = path.endswith(("finish_reason", ".object"))
    return set() if value is None else {(path, value if is_name else type(value).__name__)}


def test_on_gpt2_the_simulator_says_what_tgi_said(snapshots):
    with simulating(oracle_for(GPT2)) as url, client_for(url) as server:
        ours = generate(server, decoder_input_details=True)
    theirs = [reply for name, replies in snapshots.items() if name.startswith("test_flash_gpt2/") for reply in replies]
    assert len(theirs) == 5
    for reply in theirs:
        details = {name: value for name, value in reply["details"].items() if value is not None} | {"seed": None}
        near = [token | {"logprob": pytest.approx(token["logprob"], abs=_FLOAT16)} for token in details["tokens"]]
        assert ours == reply | {"details": details | {"tokens": near}}


def test_on_gpt2_the_proxy_gives_tgis_values(snapshots):
    (reply,) = snapshots["test_flash_gpt2/test_flash_gpt2.json"]
    with simulating(oracle_for(GPT2)) as url, proxy_in_thread(url) as proxy:
        asked = {"prompt": _QUESTION, "max_tokens": 10, "temperature": 0, "logprobs": 0}
        (choice,) = proxy.post(LEGACY, json=asked).json()["choices"]
    tokens = reply["details"]["tokens"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == (reply["generated_text"], [t["text"] for t in tokens])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([t["logprob"] for t in tokens], abs=_FLOAT16)


def test_the_simulator_has_the_shapes_of_the_snapshots_and_no_others(snapshots, oracle):
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    completion = {"prompt": "1, 2, 3,", "max_tokens": 2, "temperature": 0}
    with simulating(oracle, enable_prefill_logprobs=True) as url, client_for(url) as server:
        ours = [
            generate(server, "1, 2, 3,", max_new_tokens=2, decoder_input_details=True, do_sample=True, seed=0),
            generate(server, "1, 2, 3,", stop=[","]),
            generate(server, oracle.render(chat), max_new_tokens=30),
        ]
        for path, asked in ((CHAT, chat | {"max_tokens": 2}), (CHAT, chat | {"max_tokens": 30}), (LEGACY, completion)):
            ours.append(server.post(path, json=asked).json())
            streamed = server.post(path, json=asked | {"stream": True, "stream_options": {"include_usage": True}})
            ours += events(streamed.text)[:-1]
    theirs = shape([reply for replies in snapshots.values() for reply in replies])
    assert shape(ours) == {(path, kind) for path, kind in theirs if "tool_calls" not in path}


def test_the_rules_that_the_adapter_relies_on_hold_in_every_snapshot(snapshots):
    native = [reply["details"] for replies in snapshots.values() for reply in replies if "details" in reply]
    assert len(native) > 250
    for details in native:
        tokens, prefill = details["tokens"], details["prefill"]
        assert len(tokens) == details["generated_tokens"]
        assert details["finish_reason"] != "eos_token" or tokens[-1]["special"]  # so the end token is listed
        assert all((token["logprob"] or 0) <= 0 for token in (*prefill, *tokens))
        assert [token["logprob"] is None for token in prefill] == [place == 0 for place in range(len(prefill))]
