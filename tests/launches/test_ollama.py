"""What Ollama's own OpenAI route takes from a request and from a Modelfile, and the limits of its later releases."""

import random
from contextlib import contextmanager

import pytest

from tests.live.targets import launched, ollama_on_llama_server
from tests.support.oracle import SMOL
from tests.support.serving import SERVERS, client_for, proxy_in_process
from tests.support.wire import CHAT, LEGACY, events
from tests.zoo.cases import OCTOPUS, user
from tests.zoo.servers import Setup

real, stand_in = pytest.mark.server("ollama"), pytest.mark.server("ollama-0.33")
SNOW = [user("Is snow cold?")]


@contextmanager
def clients(launch):
    with (
        launch as upstream,
        proxy_in_process("--no-access-log", "--upstream", upstream) as url,
        client_for(url) as proxy,
        client_for(upstream) as server,
    ):
        yield proxy, server


def said(client, model, **fields):
    response = client.post(CHAT, json={"model": model} | fields)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice["message"].get("reasoning") or "", choice["message"]["content"] or "", choice["finish_reason"]


@real
@pytest.mark.parametrize("is_own_engine", [True, False])
def test_runs_of_one_character_are_listed_as_the_server_splits_them(oracle, is_own_engine):
    chance, otherwise = random.Random(0), 0
    runs = [chance.choice("=-} \n*a") * chance.randint(1, 21) for _ in range(80)]
    texts = [f"x = {first}{second} y" for first, second in zip(runs[::2], runs[1::2], strict=True)]
    with clients(launched("ollama", variables={"OLLAMA_NEW_ENGINE": str(int(is_own_engine))})) as (proxy, _):
        for text in texts:
            ids = proxy.post("/tokenize", json={"prompt": text}).json()["tokens"]
            otherwise += ids != oracle.encode(text)
            asked = {"prompt": text, "max_tokens": 1, "temperature": 0, "logprobs": 1}
            response = proxy.post(LEGACY, json=asked)
            assert response.status_code == 200, (text, response.text)
            value = max(response.json()["choices"][0]["logprobs"]["top_logprobs"][0].values())
            assert value == pytest.approx(float(oracle.logprobs(ids)[-1].max()), abs=0.02), text
    print(f"\n{otherwise} of {len(texts)} texts are split otherwise than by the model's tokenizer")
    assert bool(otherwise) == is_own_engine


@real
def test_the_reasoning_object_is_honoured():
    setup = Setup("ollama", "thinker")
    oracle, asked = setup.oracle(), {"messages": SNOW, "max_tokens": 3, "temperature": 0}
    off, on = {"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "low"}, "reasoning_effort": "none"}
    with clients(setup.upstream()) as (proxy, server):
        assert said(server, "thinker", **asked, **off) == ("", "Yes, snow", "length")
        for fields in (off, on, {"reasoning": {}, "reasoning_effort": "none"}):
            for asking in ({}, {"logprobs": True}):
                assert said(proxy, "thinker", **asked, **fields, **asking) == said(server, "thinker", **asked, **fields)
        reply = proxy.post(CHAT, json=asked | off | {"logprobs": True, "max_tokens": 1}).json()
        ids = oracle.encode_chat({"messages": SNOW, "reasoning_effort": "none"})
        assert proxy.post("/tokenize", json={"messages": SNOW} | off).json()["tokens"] == ids
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    truth = float(oracle.logprobs(ids)[-1].max())
    assert (entry["token"], entry["logprob"]) == ("Yes", pytest.approx(truth, abs=setup.tolerance))


@real
@pytest.mark.parametrize(
    ("line", "sampling"),
    [
        ("presence_penalty 30", {"temperature": 0}),
        ("frequency_penalty 30", {"temperature": 0}),
        ("num_predict 2", {"temperature": 0, "max_tokens": None}),
        ("seed 7", {"temperature": 2}),
    ],
)
def test_a_modelfiles_parameter_holds_as_on_the_bare_server(line, sampling):
    """`pieces` runs on the runner that has penalties."""
    asked = {"messages": [user("What is the capital of France?")], "max_tokens": 6} | sampling
    with clients(Setup("ollama", "pieces").upstream(f"PARAMETER {line}")) as (proxy, server):
        bare = said(server, "pieces", **asked)
        name = line.split()[0].replace("num_predict", "max_tokens")
        assert said(server, "pieces", **asked | {name: 5 if name == "max_tokens" else 0}) != bare
        assert said(proxy, "pieces", **asked) == said(proxy, "pieces", **asked, logprobs=True) == bare


@real
def test_fields_that_cannot_be_honoured_are_refused_with_their_cause():
    with clients(Setup("ollama", "thinker").upstream()) as (proxy, server):
        shown = {"model": "thinker", "messages": SNOW, "_debug_render_only": True}
        ours, bare = (client.post(CHAT, json=shown).json() for client in (proxy, server))
        assert ours["_debug_info"] == bare["_debug_info"]
        for path, fields, param, cause in (
            (LEGACY, {"prompt": OCTOPUS, "logprobs": 0, "suffix": "."}, "suffix", "template"),
            (CHAT, {"messages": SNOW, "logprobs": True, "_debug_render_only": True}, "_debug_render_only", "nothing"),
            (CHAT, {"messages": SNOW, "logprobs": True, "reasoning": "none"}, "reasoning", "object"),
        ):
            error = proxy.post(path, json=fields).json()["error"]
            assert (error["param"], cause in error["message"]) == (param, True)


@stand_in
@pytest.mark.parametrize("flags", [(), ("--names-repeats", "--version", "0.0.0")], ids=["30", "100"])
def test_the_repeat_limit_is_named(flags):
    """A build without a version also shows that the runner is found by probing."""
    asked = {"prompt": " green" * 13, "max_tokens": 110, "temperature": 0, "repetition_penalty": 0.1}
    with clients(ollama_on_llama_server(SMOL, SERVERS / "gguf-F32/model.gguf", *flags)) as (proxy, _):
        for logprobs in (0, None):
            whole = proxy.post(LEGACY, json=asked | {"logprobs": logprobs}).json()["error"]
            streamed = events(proxy.post(LEGACY, json=asked | {"logprobs": logprobs, "stream": True}).text)[-1]["error"]
            for error in (whole, streamed):
                assert (error["code"], "repeat limit" in error["message"]) == ("unsupported_by_backend", True)
        cut = {"prompt": "I love it 😀 Great 😀 Nice", "logprobs": 2, "max_tokens": 1, "temperature": 0}
        assert "clause V2" in proxy.post(LEGACY, json=cut).json()["error"]["message"]
