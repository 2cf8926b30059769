"""No schema may end the server or hold it up. It runs as a process here, so that a crash fails only these tests."""

import asyncio
import json
import re
import subprocess
import sys

import jsonschema
import pytest

from logparity_contract.vocabulary import Vocabulary
from logparity_engine.grammar import Grammars, Schema, Source
from logparity_engine.grammar_trial import excess
from tests.localengine.support import tiny
from tests.support.formats import TEMPLATES, tokenizer_with
from tests.support.responses import RESPONSES, as_response_request
from tests.support.serving import client_for, proxy_in_process
from tests.support.wire import CHAT

pytestmark = pytest.mark.model


def chain(length, link):
    links = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "integer"}}, "properties": {"a": {"$ref": "#/$defs/d0"}}}


def array_of(item):
    return {"type": "array", "items": item}


def holding(value):
    return {"type": "object", "properties": {"a": value}, "required": ["a"], "additionalProperties": False}


def matching(pattern):
    return {"type": "string", "pattern": pattern}


EXCESSIVE = {
    "arrays": (chain(5000, array_of), "too deep"),
    "references": (chain(20_000, lambda link: link), "too deep"),
    "anyOf": (chain(5000, lambda link: {"anyOf": [link, {"type": "null"}]}), "too deep"),
    "allOf": (chain(5000, lambda link: {"allOf": [link, {"minimum": 0}]}), "too deep"),
    "properties": ({"properties": {f"p{at}": {} for at in range(40_000)}}, "too deep|to compile"),
    "patterns that meet": (holding({"allOf": [matching(f"^[ab]*a[ab]{{{n}}}$") for n in range(20, 60)]}), "to compile"),
    "pattern properties": ({"patternProperties": {f"^a{at}x": {} for at in range(3000)}}, "to compile"),
    "copies": (
        {"$defs": {"a": {"const": "a" * 600_000}}, "anyOf": [{"$ref": "#/$defs/a", "type": "string"}] * 5000},
        "MiB to compile",
    ),
    "a long pattern": (holding(matching("^zz" + "a?" * 20_000)), "a pattern of 40003 characters"),
    "a long pattern for keys": ({"patternProperties": {"a?" * 2000: {}}}, "a pattern of 4000 characters"),
    "many patterns": ({"anyOf": [matching(f"^{at}" + "a?" * 1000) for at in range(20)]}, "characters in all"),
    "a nested pattern": (holding(matching("(" * 600 + "a" + ")*" * 600)), "nested"),
    "products": ({"allOf": [{"anyOf": [{"required": [f"{n}{at}"]} for n in "ab"]} for at in range(30)]}, "too large"),
    "bytes": (holding({"const": "a" * 2**20}), "the limit is 1048576"),
}
TREE = holding(array_of({"$ref": "#"}) | {"maxItems": 2})
ORDINARY = {
    "a tree": TREE,
    "mutual": holding({"$ref": "#/$defs/a"})
    | {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/b"}, {"type": "null"}]}, "b": array_of({"$ref": "#/$defs/a"})}},
    "300 links": chain(300, array_of) | {"type": "object", "additionalProperties": False},
    "300 properties": holding({}) | {"properties": {name: {"type": "null"} for name in ["a", *map(str, range(299))]}},
}

# A virtual machine can take seconds to hand out fresh memory. This spends them in the kernel, once the limits are set.
SLOW_KERNEL = """
import os, sys

def stall(event, arguments):
    if event == "import" and arguments[0] == "llguidance":
        with open("/dev/zero", "rb", buffering=0) as zeros:
            buffer = bytearray(2**24)
            while os.times().system < {seconds}:
                zeros.readinto(buffer)

sys.addaudithook(stall)
"""


AS_ON_WINDOWS = """
import signal, sys

sys.modules["resource"] = None
for name in ("SIGBUS", "SIGVTALRM", "SIGXCPU", "ITIMER_VIRTUAL", "setitimer"):
    delattr(signal, name)
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), tokenizer_with(TEMPLATES["no tools"])
    tiny(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with proxy_in_process("--model", folder, "--device", "cpu", "--no-access-log") as url, client_for(url) as client:
        yield client


def ask(client, schema, param="response_format", **fields):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 300, "seed": 0} | fields
    if param == "tools":
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        return client.post(CHAT, json=request | {"tools": [tool], "tool_choice": "required"})
    request["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    if param == "text.format":
        return client.post(RESPONSES, json=as_response_request(request))
    return client.post(CHAT, json=request)


@pytest.mark.parametrize(
    ("name", "param"),
    [*((name, "response_format") for name in EXCESSIVE), ("arrays", "text.format"), ("arrays", "tools")],
)
def test_an_excessive_schema_is_refused_by_its_cause(client, name, param):
    schema, words = EXCESSIVE[name]
    sent = ask(client, schema, param)
    assert (sent.status_code, sent.json()["error"]["param"]) == (400, param)
    assert re.search(words, sent.json()["error"]["message"])
    assert ask(client, TREE, max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("schema", "seconds", "words"),
    [(TREE, 2.5, "^None$"), (EXCESSIVE["copies"][0], 2.5, "MiB to compile"), (TREE, 1000, "seconds to compile")],
    ids=["ordinary", "copies", "endless"],
)
def test_the_kernels_time_changes_no_verdict_but_is_bounded(tmp_path, monkeypatch, schema, seconds, words):
    (tmp_path / "sitecustomize.py").write_text(SLOW_KERNEL.format(seconds=seconds))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    source = Source("start: @reply", {"reply": Schema(schema)}, "response_format")
    assert re.search(words, str(excess(source.as_json().encode())))


def test_the_engine_loads_and_tries_grammars_without_the_limits_that_windows_lacks(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_WINDOWS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    schemas = (TREE, EXCESSIVE["arrays"][0])
    sources = [Source("start: @reply", {"reply": Schema(schema)}, "response_format").as_json() for schema in schemas]
    program = (
        "import sys, logparity_engine.engine; from logparity_engine.grammar_trial import excess; "
        "print(*map(excess, sys.stdin.buffer.read().splitlines()), sep='\\n')"
    )
    result = subprocess.run([sys.executable, "-c", program], input="\n".join(sources), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-500:]
    ordinary, deep = result.stdout.splitlines()
    assert (ordinary, "too deep" in deep) == ("None", True)


@pytest.mark.parametrize("end", [256, 257])
def test_each_of_a_models_end_tokens_may_end_a_grammar(end):
    vocabulary = Vocabulary([*(bytes([byte]) for byte in range(256)), b"<end>", b"<eot>"], {256, 257})
    grammar = asyncio.run(Grammars(vocabulary, {256, 257}).compile(Source('start: "a"', {}, "response_format"))).start()

    def allows(token):
        return bool(grammar.allowed()[token // 32] >> token % 32 & 1)

    assert not allows(end)
    grammar.accept(ord("a"))
    assert allows(end)
    grammar.accept(end)
    assert (allows(end), allows(ord("a"))) == (True, False)


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_schema_is_enforced(client, name):
    choices = ask(client, ORDINARY[name], n=3, logit_bias={"]": 50, "}": 50}).json()["choices"]
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), ORDINARY[name])
    assert len(choices) == 3


@pytest.mark.parametrize(
    ("schema", "start"),
    [({"const": "ab" * 400_000}, '"abab'), (matching("^((c{1000}){1000}){1000}$"), '"cccc')],
    ids=["const", "pattern"],
)
def test_text_without_a_choice_is_not_worked_out_ahead(client, schema, start):
    assert ask(client, schema, max_tokens=8).json()["choices"][0]["message"]["content"].startswith(start)


def test_a_mask_that_is_too_costly_fails_its_request_alone(client):
    sent = ask(client, matching("^xy" + "a?" * 1000 + "$"))
    assert (sent.status_code, sent.json()["error"]["param"]) == (400, "response_format")
    assert ask(client, TREE, max_tokens=1).status_code == 200
