"""Prompts with pictures on a real server, held against float32 transformers. `-s` prints the largest differences."""

import json
import subprocess
import sys

import pytest

from tests.images.smolvlm import SIDE
from tests.live.verifying import refused_clause
from tests.support.choices import assert_right
from tests.support.judge import Judge
from tests.support.pictures import asking, drawn, url_of
from tests.support.serving import client_for
from tests.support.wire import reply_of

RED, BLUE = (url_of(drawn(colour, SIDE)) for colour in ("red", "blue"))
QUESTION = "What colour is the circle?"
COLOURS = ["Red", "Blue", "Green"]
_SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
_SCHEMA |= {"additionalProperties": False}
# " Re" and "d" are tokens, and their text is one other token.
_SPLIT_ODDLY = {"logit_bias": {" Re": 60, "d": 59}, "frequency_penalty": 2, "presence_penalty": 2, "max_tokens": 2}


def _bound_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


# Cases with the same picture are neighbours, since llama.cpp takes long to read one that it has not just read.
CHATS = {
    "greedy": {},
    "streamed": {"stream": True},
    # Its first token is `{`, which in a text would merge with the colon that ends the prompt.
    "an object by a schema": _bound_to(_SCHEMA) | {"max_tokens": 20},
    "a number by a schema": _bound_to({"enum": [12, 34]}) | {"stream": True},
    "an unlikely pick among 20": {"top_logprobs": 20, "logit_bias": {" banana": 100}, "max_tokens": 1},
    "tokens that no text gives": _SPLIT_ODDLY | {"top_logprobs": 20},
    "chosen tokens": {"logprob_token_ids": [100, 200], "top_logprobs": 0, "max_tokens": 2},
    "ids and the prompt's values": {"return_token_ids": True, "prompt_logprobs": 1, "n": 2, "max_tokens": 1},
    "two pictures": {"messages": asking("Are they alike?", RED, BLUE), "max_tokens": 2},
    "another picture": {"messages": asking(QUESTION, BLUE)},
    "only text": {"messages": [{"role": "user", "content": QUESTION}]},
}
CHOICES = {
    "a picture after the text": {
        "messages": [{"role": "user", "content": asking(QUESTION, RED)[0]["content"][::-1]}],
        "options": COLOURS,
    },
    "blue": {"messages": asking(QUESTION, BLUE), "options": COLOURS},
    "red": {"messages": asking(QUESTION, RED), "options": COLOURS},
    "a begun answer": {
        "messages": [*asking(QUESTION, RED), {"role": "assistant", "content": "It is"}],
        "options": [" red", " dark blue"],
        "terminator": ".",
    },
}
REFUSALS = {
    "vllm": {"an object by a schema": "V1", "tokens that no text gives": "V1"},
    "llamacpp": {"tokens that no text gives": "F5", "chosen tokens": "V9", "ids and the prompt's values": "C5"},
}


def tolerance_of(server):
    """With a picture, the bare llama.cpp is itself 0.007 from transformers."""
    return 1e-2 if server == "llamacpp" else 1e-3


class _Measuring(Judge):
    largest = 0.0

    def close(self, given, true):
        self.largest = max(self.largest, abs(given - float(true)))
        return super().close(given, true)

    def ending(self, ids, text, finish):
        """A server's parser may take white space and a code fence from around an answer in JSON (C3)."""
        spelled = self.text(ids)
        unfenced = spelled.strip().removeprefix("```json").removesuffix("```").strip()
        super().ending(ids, spelled if "response_format" in self.request and unfenced == text else text, finish)


@pytest.mark.parametrize("name", CHOICES)
def test_choices(server, proxy, seeing, name):
    response = proxy.post("/v1/choices", json=CHOICES[name])
    assert response.status_code == 200, response.text
    reply = response.json()
    # This template opens an answer with a space, which its generation prompt lacks.
    asked = CHOICES[name] | {"messages": [*CHOICES[name]["messages"], {"role": "assistant", "content": ""}][:2]}
    truth = assert_right(seeing.look(asked), asked, reply, tolerance_of(server))
    largest = max(abs(option["logprob"] - true.logprob) for option, true in zip(reply["options"], truth, strict=True))
    print(f"{name}: {largest:.1e}, {reply['usage']}")


def test_the_bare_server_is_as_near(server, upstream, seeing):
    """So a tolerance is the server's own error, and hides none of the proxy's."""
    if upstream is None:
        pytest.skip("there is no server")
    request = {"messages": asking(QUESTION, RED), "logprobs": True, "top_logprobs": 20, "temperature": 0}
    with client_for(upstream) as bare:
        reply = bare.post("/v1/chat/completions", json=request | {"max_tokens": 1, "model": "vlm"}).json()
    truth = seeing.look(request).logprobs(seeing.encode_chat(request))[-1].topk(20).values.tolist()
    values = [other["logprob"] for other in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    print(f"the bare server: {max(abs(value - true) for value, true in zip(values, truth, strict=True)):.1e}")
    assert values == pytest.approx(truth, abs=tolerance_of(server))


@pytest.mark.parametrize("name", CHATS)
def test_chat(server, proxy, seeing, name):
    request = {"messages": asking(QUESTION, RED), "logprobs": True, "top_logprobs": 5, "temperature": 0}
    request |= {"max_tokens": 3} | CHATS[name]
    response = proxy.post("/v1/chat/completions", json=request)
    assert refused_clause(request, response) == REFUSALS.get(server, {}).get(name), response.text[-500:]
    if response.status_code == 200:
        judge, reply = _Measuring(seeing.look(request), request, tolerance_of(server)), reply_of(request, response.text)
        violations = judge.judge(reply)
        print(f"{name}: {judge.largest:.1e}, {reply['choices'][0]['message']['content']!r}")
        assert violations == {}


def test_tokenize_gives_the_ids_that_the_model_reads(server, proxy, seeing):
    request = {"messages": asking(QUESTION, RED)}
    response = proxy.post("/tokenize", json=request)
    if server == "llamacpp":
        assert refused_clause(request, response) == "B3"
    else:
        assert response.json()["tokens"] == seeing.look(request).encode_chat(request)


def test_choose_labels_a_folder_of_pictures(proxy, tmp_path):
    pictures = tmp_path / "pictures"
    for colour in ("Red", "Blue"):
        (pictures / colour).mkdir(parents=True)
        (pictures / colour / "disc.png").write_bytes(drawn(colour, SIDE))
    (pictures / "Red/cut short.png").write_bytes(drawn("red", SIDE)[:100])
    options = [f"--option={colour}" for colour in COLOURS]
    flags = ["--input", pictures, "--answer", "folder", "--url", str(proxy.base_url)]
    done = subprocess.run(
        [sys.executable, "-m", "logparity", "choose", QUESTION, *options, *flags], capture_output=True
    )
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(result["answer"], result.get("choice")) for result in results] == [
        ("Blue", "Blue"),
        ("Red", None),
        ("Red", "Red"),
    ], done.stderr.decode()
    assert done.returncode == 1  # for the damaged one
