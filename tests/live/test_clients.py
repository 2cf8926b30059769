"""Other projects' real clients, pointed at the proxy. They are installed beside the servers, on --clients."""

import json
import os
import re
import statistics
import subprocess
from pathlib import Path

import pytest

from tests.support.choices import true_options
from tests.support.serving import ROOT, SERVERS

HERE = Path(__file__).parent / "clients"
QUESTIONS = [json.loads(line) for line in (HERE / "questions.jsonl").read_text().splitlines()]
OFFLINE = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1"}
SELECTS = [
    ["Answer:\n", ["A", "B"]],
    ["The letter after A is A", ["A", " B"]],  # the prompt ends with a choice's own text
    ["The capital of France is ", ["Paris", "Parma city"]],
    ["The capital of France is Par", ["is", "ma city"]],  # the same texts, cut elsewhere
    ["Hello", [" world", " there"]],
]


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | OFFLINE | variables
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)


def harness(url, model, folder, *arguments):
    """The accuracy and each option's log-likelihood, or the error that the harness ended with."""
    assert run(ROOT / "scripts/servers/serve", "lm-eval", "--install").returncode == 0
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(HERE / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    folder.mkdir()
    (folder / "small.yaml").write_text(json.dumps(task))
    settings = ",".join([f"model={model}", f"base_url={url}/v1/completions", *arguments])
    options = ["--model", "local-completions", "--model_args", settings, "--tasks", "small", "--include_path", folder]
    result = run(SERVERS / "lm-eval/bin/lm_eval", *options, "--batch_size", 3, "--log_samples", "--output_path", folder)
    if result.returncode:
        return re.findall(r"^\w*(?:Error|Exception)\b.*", result.stderr, re.MULTILINE)[-1:] or result.stderr[-500:]
    samples = [json.loads(line) for line in next(folder.rglob("samples_*.jsonl")).read_text().splitlines()]
    values = [float(value) for sample in samples for value, _ in sample["filtered_resps"]]
    return statistics.fmean(sample["acc"] for sample in samples), values


def test_lm_evaluation_harness(clients, target, proxy, upstream, oracle, tmp_path):
    if not target.scores:
        pytest.skip("this target cannot score")
    asked = [(f"Question: {q['question']}\nAnswer:", [f" {choice}" for choice in q["choices"]]) for q in QUESTIONS]
    truth = [[option.logprob for option in true_options(oracle, *question)[1]] for question in asked]
    accuracy = statistics.fmean(row.index(max(row)) == q["answer"] for row, q in zip(truth, QUESTIONS, strict=True))
    expected = [value for row in truth for value in row]
    result = harness(proxy.base_url, oracle.name, tmp_path / "proxied")
    assert result == (accuracy, pytest.approx(expected, abs=1e-2))
    gap = max(abs(given - true) for given, true in zip(result[1], expected, strict=True))
    print(f"accuracy {accuracy}, largest difference {gap:.1e}")
    if target.name == "llamacpp":
        print(
            "without the proxy:", harness(upstream, oracle.name, tmp_path / "direct", "tokenizer_backend=huggingface")
        )


@pytest.mark.parametrize("release", ["sglang", "sglang-0.3.0"])
def test_sglangs_client(clients, target, proxy, oracle, release):
    if not (target.scores and target.has_template):
        pytest.skip("this target cannot score, or is another model")
    assert run(ROOT / "scripts/servers/serve", release, "--install").returncode == 0
    command = [SERVERS / release / "bin/python", HERE / "select_with_sglang.py", proxy.base_url, json.dumps(SELECTS)]
    result = run(*command, PYTHONPATH=str(ROOT / "scripts/servers/shims"))
    assert result.returncode == 0, result.stderr[-3000:]
    printed = json.loads(result.stdout.splitlines()[-1])
    assert printed["generated"] == [" Paris", " Paris"]
    assert "SmolLM2" in printed["model"]
    for (prompt, choices), meta in zip(SELECTS, printed["selected"], strict=True):
        truth = true_options(oracle, prompt, choices)[1]
        means = [statistics.fmean(option.values) for option in truth]
        assert meta["normalized_prompt_logprobs"] == pytest.approx(means, abs=target.tolerance)
        own = [rows[1:] if release == "sglang-0.3.0" else rows for rows in meta["input_token_logprobs"]]
        assert [[row[1] for row in rows] for rows in own] == [option.ids for option in truth]
    assert printed["selected"][0]["normalized_prompt_logprobs"][0] == pytest.approx(-4.51, abs=0.01)
