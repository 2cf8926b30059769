"""Other projects' unmodified clients, pointed at the proxy. What each reports is held against float32 transformers."""

import json
import math
import statistics
from itertools import chain
from pathlib import Path

import openai
import pytest

from tests.clients.harness import harness
from tests.clients.running import report, result_of
from tests.sidecar.probing import metric
from tests.support.choices import true_options
from tests.support.serving import ROOT

QUESTION_FILE = Path(__file__).with_name("questions.jsonl")
QUESTIONS = [json.loads(line) for line in QUESTION_FILE.read_text().splitlines()]
FRANCE = "What is the capital of France?"
ASKED = {"messages": [{"role": "user", "content": FRANCE}]}
SELECTS = [
    ["Answer:\n", ["A", "B"]],
    ["The letter after A is A", ["A", " B"]],  # the prompt ends with a choice's own text
    ["The capital of France is ", ["Paris", "Parma city"]],
    ["The capital of France is Par", ["is", "ma city"]],  # the same texts, cut elsewhere
    ["Hello", [" world", " there"]],
]


def test_lm_evaluation_harness(target, proxy, upstream, oracle, tmp_path):
    asked = [(f"Question: {q['question']}\nAnswer:", [f" {choice}" for choice in q["choices"]]) for q in QUESTIONS]
    truth = [[option.logprob for option in true_options(oracle, *question)[1]] for question in asked]
    accuracy = statistics.fmean(row.index(max(row)) == q["answer"] for row, q in zip(truth, QUESTIONS, strict=True))
    expected = [value for row in truth for value in row]
    result = harness(proxy.base_url, oracle.name, QUESTION_FILE, tmp_path / "proxied")
    assert result == (accuracy, pytest.approx(expected, abs=1e-2))
    report(f"lm-eval, accuracy {accuracy}", result[1], expected, 1e-2)
    if target.name == "llamacpp":
        print(
            "without the proxy:",
            harness(upstream, oracle.name, QUESTION_FILE, tmp_path / "direct", "tokenizer_backend=huggingface"),
        )


@pytest.mark.parametrize("release", ["sglang", "sglang-0.3.0"])
def test_sglangs_client(target, proxy, oracle, release):
    shims, given, true = str(ROOT / "scripts/servers/shims"), [], []
    printed = result_of(release, "with_sglang.py", proxy.base_url, json.dumps(SELECTS), PYTHONPATH=shims)
    assert printed["generated"] == [" Paris", " Paris"]
    assert "SmolLM2" in printed["model"]
    for (prompt, choices), meta in zip(SELECTS, printed["selected"], strict=True):
        truth = true_options(oracle, prompt, choices)[1]
        given += meta["normalized_prompt_logprobs"]
        true += [statistics.fmean(option.values) for option in truth]
        own = [rows[1:] if release == "sglang-0.3.0" else rows for rows in meta["input_token_logprobs"]]
        assert [[row[1] for row in rows] for rows in own] == [option.ids for option in truth]
    assert printed["selected"][0]["normalized_prompt_logprobs"][0] == pytest.approx(-4.51, abs=0.01)
    report(release, given, true, target.tolerance)


def id_of(oracle, entry):
    return oracle.by_bytes[bytes(entry.get("bytes") or entry["token"].encode())]


def beside_the_truth(oracle, entries, conversation=ASKED):
    """Every value in chat's or a response's entries, and what each should be."""
    prompt, ids = oracle.encode_chat(conversation), [id_of(oracle, entry) for entry in entries]
    given, true = [], []
    for entry, token, row in zip(entries, ids, oracle.logprobs(prompt + ids)[len(prompt) - 1 :], strict=False):
        given += [entry["logprob"], *(other["logprob"] for other in entry["top_logprobs"])]
        true += [float(row[token]), *row.topk(len(entry["top_logprobs"])).values.tolist()]
    return given, true


def assert_answered(client, target, oracle, text, entries):
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace").strip() == text.strip()
    assert {len(entry["top_logprobs"]) for entry in entries} == {5}
    report(client, *beside_the_truth(oracle, entries), target.tolerance)


@pytest.fixture
def sdk(proxy):
    with openai.OpenAI(base_url=f"{proxy.base_url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_sdks_chat(target, sdk, oracle):
    options = {"temperature": 0.7, "max_tokens": 16, "logprobs": True, "top_logprobs": 5}
    (choice,) = sdk.chat.completions.create(model=oracle.name, **ASKED, **options).choices
    assert_answered("openai, chat", target, oracle, choice.message.content, choice.logprobs.model_dump()["content"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK calls this API so
def test_the_sdks_completions(target, sdk, oracle):
    prompt = oracle.encode("The capital of France is")
    options = {"temperature": 0.7, "max_tokens": 8, "logprobs": 0, "echo": True}
    listed = sdk.completions.create(model=oracle.name, prompt=prompt, **options).choices[0].logprobs
    ids = [oracle.by_legacy_name[name] for name in listed.tokens]
    truth = [float(row[token]) for row, token in zip(oracle.logprobs(ids), ids[1:], strict=False)]
    report("openai, completions", listed.token_logprobs[1:], truth, target.tolerance)


def test_the_sdks_responses(target, sdk, oracle):
    asked = {"model": oracle.name, "input": FRANCE, "temperature": 0.7, "max_output_tokens": 16}
    asked |= {"include": ["message.output_text.logprobs"], "top_logprobs": 5}
    with sdk.responses.stream(**asked) as stream:
        *_, last = stream
    for name, response in (("Responses", sdk.responses.create(**asked)), ("Responses, streamed", last.response)):
        entries = response.output[0].content[0].model_dump(include={"logprobs"})["logprobs"]
        assert_answered(f"openai, {name}", target, oracle, response.output_text, entries)


@pytest.mark.parametrize(("client", "program"), [("dspy", "with_dspy.py"), ("inspect-ai", "with_inspect.py")])
def test_a_client_of_the_responses_api(target, proxy, oracle, client, program):
    before = metric(proxy, "requests_total", route="/v1/responses", status="200")
    result = result_of(client, program, f"{proxy.base_url}/v1", oracle.name, FRANCE)
    assert_answered(client, target, oracle, result["text"], result["entries"])
    assert metric(proxy, "requests_total", route="/v1/responses", status="200") > before


def test_guidance(target, proxy, oracle):
    results = result_of("guidance", "with_guidance.py", f"{proxy.base_url}/v1", oracle.name, FRANCE, target.name)
    entries = []
    for result in results.values():
        assert result["text"] == "".join(token for token, _ in result["tokens"])
        # guidance reports 2.718 to the power of a logprob.
        entries.append(
            [{"token": token, "logprob": math.log(p, 2.718), "top_logprobs": []} for token, p in result["tokens"]]
        )
    given, true = zip(*(beside_the_truth(oracle, own) for own in entries), strict=True)
    report("guidance", [*chain(*given)], [*chain(*true)], target.tolerance)
    assert results.get("select", {"text": "The city of"})["text"].startswith("The city of")


def test_deepevals_g_eval(target, proxy, oracle):
    result = result_of("deepeval", "with_deepeval.py", f"{proxy.base_url}/v1")
    (exchange,) = result["exchanges"]
    entries = exchange["reply"]["choices"][0]["logprobs"]["content"]
    place = max(at for at, entry in enumerate(entries) if entry["token"].isdecimal())
    before = oracle.encode_chat({"messages": [flattened(m) for m in exchange["request"]["messages"]]})
    row = oracle.logprobs(before + [id_of(oracle, entry) for entry in entries[:place]])[-1].exp()
    weights = {digit: p for digit in range(10) if (p := float(row[oracle.token(str(digit))])) >= 0.01}
    assert len(weights) > 1
    weighted = sum(digit * p for digit, p in weights.items()) / sum(weights.values())
    report("deepeval", [result["score"]], [weighted / 10], target.tolerance)


def flattened(message):
    content = message["content"]
    return message if isinstance(content, str) else message | {"content": "".join(part["text"] for part in content)}
