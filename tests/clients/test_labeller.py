"""The docs' multiple-choice task, against lm-evaluation-harness and float32 transformers."""

import json
import re

from tests.clients.harness import harness
from tests.clients.running import report
from tests.labelling.running import Labeller, save, written
from tests.support.choices import true_options
from tests.support.serving import ROOT


def test_the_docs_task_gives_the_harness_log_likelihoods(proxy, oracle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tasks.md").read_text()
    rows, task = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("jsonl", "yaml"))
    save("quiz.jsonl", rows)
    save("quiz.yaml", task)
    files = ["--task", "quiz.yaml", "--input", "quiz.jsonl", "--output", "out.jsonl", "--json", "summary.json"]
    result = Labeller(str(proxy.base_url)).run(*files)
    print(f"\n{result.stderr}")
    assert result.exit_code == 0
    ours = [value for record in written() for value in record["logprobs"].values()]

    accuracy, theirs = harness(proxy.base_url, oracle.name, tmp_path / "quiz.jsonl", tmp_path / "harness")
    assert json.loads((tmp_path / "summary.json").read_text())["answers"]["accuracy"] == accuracy
    report("choose against lm-eval", ours, theirs, 1e-3)

    true = []
    for row in map(json.loads, rows.splitlines()):
        options = [f" {choice}" for choice in row["choices"]]
        true += [option.logprob for option in true_options(oracle, f"Question: {row['question']}\nAnswer:", options)[1]]
    report("choose against transformers", ours, true, 1e-3)
