"""The checker on real models: the bundled engine as the server and as the reference."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from logparity._cli import app
from logparity._client.engine_reference import EngineReference
from logparity_conformance import replay
from tests.support.oracle import GPT2, SMOL, oracle_for
from tests.support.serving import free_port, proxy_in_thread
from tests.zoo.servers import model_folder

pytestmark = pytest.mark.model


def report_on(model, folder, *options):
    with proxy_in_thread(model=model) as client:
        arguments = ["check", str(client.base_url), "--strict", "--json", str(folder / "out.json"), *options]
        result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    return json.loads((folder / "out.json").read_text())


def test_the_engine_is_conformant(tmp_path):
    verdicts = {case["id"]: case["verdict"] for case in report_on(SMOL, tmp_path)["cases"]}
    needing_thought_or_calls = {"C3.count", "C3.spelling", "C3.same-message", "V5.reasoning", "V5.call"}
    assert len({case for case, verdict in verdicts.items() if verdict != "pass"} - needing_thought_or_calls) <= 5, (
        verdicts
    )


def test_a_model_that_thinks_leaves_few_cases_undecided(tmp_path):
    cases = report_on(str(model_folder("thinker")), tmp_path)["cases"]
    undecided = {case["id"]: case["reason"] for case in cases if case["verdict"] != "pass"}
    assert len(undecided) <= 3, undecided


def test_a_model_without_chat_is_checked_on_completions_and_matches_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "REPLAYED", replay.REPLAYED[:4])  # enough for a verdict, in a third of the time
    report = report_on(GPT2, tmp_path, "--only", "V1.temperature,C1.shape", "--reference", GPT2)
    verdicts = {case["id"]: case["verdict"] for case in report["cases"]}
    assert (verdicts["C1.shape"], verdicts["V1.temperature"], verdicts["V1.reference"]) == ("refused", "pass", "pass")
    assert report["servers"][0]["reference"]["verdict"] == "same"


def test_the_reference_gives_the_values_of_transformers():
    oracle, messages = oracle_for(SMOL), [{"role": "user", "content": "Name a river."}]

    async def scored():
        reference = await EngineReference.load(SMOL)
        context = await reference.chat_ids(messages)
        ids = context + await reference.text_ids("The Nile", special_tokens=False)
        return context, ids, await reference.score(ids, len(context))

    context, ids, entries = asyncio.run(scored())
    assert context == oracle.encode_chat({"messages": messages})
    assert [entry.picked.text for entry in entries] == ["The", " Nile"]
    for entry, token, row in zip(entries, ids[-2:], oracle.logprobs(ids)[-3:-1], strict=True):
        assert entry.picked.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [other.logprob for other in entry.top] == pytest.approx(row.topk(20).values.tolist(), abs=1e-3)


def test_a_reference_that_does_not_load_is_a_usage_error(tmp_path):
    result = CliRunner().invoke(app, ["check", f"http://127.0.0.1:{free_port()}", "--reference", str(tmp_path)])
    assert (result.exit_code, "Check --reference" in result.stderr) == (2, True)
