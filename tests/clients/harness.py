"""Runs a multiple-choice task in lm-evaluation-harness."""

import json
import re
import statistics

from tests.clients.running import install, run
from tests.support.serving import SERVERS


def harness(url, model, questions, folder, *arguments):
    """The accuracy and each option's log-likelihood, or the error that the harness ended with."""
    install("lm-eval")
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(questions)}},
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
