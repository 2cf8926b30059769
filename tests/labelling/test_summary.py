"""Accuracy, confusion, calibration and the warning about the options' share."""

import json
import math
from pathlib import Path

import pytest

from tests.labelling.running import jsonl, written
from tests.support.instant_choices import reply


@pytest.fixture(autouse=True)
def _scripted(server):
    """A prompt is the first option's probability, and the share that both hold."""

    async def answer(body):
        first, mass = map(float, body["prompt"].split())
        return reply(body["options"], [first, 1 - first], [math.log(first * mass), math.log((1 - first) * mass)])

    server.before = answer


def summary():
    return json.loads(Path("summary.json").read_text())


def test_accuracy_confusion_and_calibration(label):
    rows = [(0.95, "a"), (0.95, " A"), (0.95, "a"), (0.95, "b"), (0.35, "b"), (0.35, "a"), (0.5, ""), (0.5, "c")]
    content = "text,truth\n" + "".join(f"{first} 0.9,{truth}\n" for first, truth in rows) + ",a\n"
    result = label(content, "--answer", "truth", "--json", "summary.json")
    answers = summary()["answers"]
    assert [summary()[key] for key in ("version", "rows", "labelled", "bad", "low_mass")] == [1, 9, 8, 1, 0]
    assert [answers[key] for key in ("judged", "unanswered", "unmatched", "correct")] == [6, 1, 1, 4]
    assert answers["accuracy_interval"] == pytest.approx([0.300, 0.903], abs=1e-3)  # Wilson's, for 4 of 6
    assert [tuple(cell.values()) for cell in answers["confusion"]] == [(0, 0, 3), (0, 1, 1), (1, 0, 1), (1, 1, 1)]
    assert [(found["rows"], found["accuracy"]) for found in answers["calibration"]] == [(2, 0.5), (4, 0.75)]
    assert answers["calibration_error"] == pytest.approx((2 * 0.15 + 4 * 0.2) / 6)
    assert all(part in result.stderr for part in ("Accuracy 66.7%", "answer \\ choice", "90% to 100%", 'such as "c"'))
    assert (result.stderr.count("Warning"), "no better than the baseline" in result.stderr) == (1, True)

    label(content, "--answer", "truth", "--json", "summary.json")
    assert (summary()["answers"], summary()["resumed"]) == (answers, 9)


def test_the_confusion_table_has_a_row_for_each_answer_and_a_column_for_each_choice(label):
    result = label("text,truth\n0.9 1,b\n0.9 1,b\n0.1 1,b\n", "--answer", "truth", "--json", "summary.json")
    cells = [{"answer": 1, "choice": 0, "rows": 2}, {"answer": 1, "choice": 1, "rows": 1}]
    assert summary()["answers"]["confusion"] == cells
    assert [line.split() for line in result.stderr.splitlines()[1:3]] == [["a", "0", "0"], ["b", "2", "1"]]


def test_an_index_is_never_taken_for_an_option_of_the_same_digits(label):
    rows = [{"text": "0.9 1", "x": "1", "y": "0", "truth": truth} for truth in (0, 0.0, "1", 2)]
    flags = ["--answer-index", "truth", "--json", "summary.json"]
    label(jsonl(rows), *flags, name="rows.jsonl", options=("-o", "{x}", "-o", "{y}"))
    assert [record["answer"] for record in written()] == ["1", "1", "0", "index 2"]
    assert [summary()["answers"][key] for key in ("judged", "correct", "labels")] == [3, 2, ["#0", "#1"]]


@pytest.mark.parametrize(("rows", "warnings"), [(2, 1), (80, 2)])
def test_little_probability_draws_a_warning_and_in_a_long_run_an_early_one(label, rows, warnings):
    said = label("text\n0.5 0.9\n" + "0.5 0.01\n" * (rows - 1)).stderr
    assert (said.count("Warning: in"), f"in {rows - 1} of {rows} rows" in said) == (warnings, True)
    assert said.count('In line 3 it expects " the" 60.7%.') == warnings


def test_the_summary_names_its_prompt_and_data_and_lists_the_worst_rows(label):
    content = "text,truth\n0.9 1,b\n0.6 1,b\n0.99 1,b\n0.8 1,a\n" + "0.55 1,b\n" * 12
    result = label(content, "--answer", "truth", "--json", "summary.json", "--html", "page.html")
    worst = summary()["worst_rows"]
    assert [summary()[key] for key in ("model", "prompt", "inputs")] == ["instant", "{text}", ["rows.csv"]]
    assert [row["line"] for row in worst] == [4, 2, 3, *range(6, 13)]
    first = {"input": None, "line": 4, "text": "0.99 1", "answer": "b", "choice": "a"}
    assert worst[0] == first | {"answer_probability": pytest.approx(0.01)}
    for shown in (result.stderr, Path("page.html").read_text()):
        assert all(part in shown for part in ("0.99 1", "1.0%", "{text}", "Data: rows.csv", "Model: instant"))


def test_labels_stay_text_in_the_terminal_and_the_page(label):
    options = ("-o", "<script>", "-o", "[red]\x1b")
    result = label("text,truth\n0.9 1,<script>\n", "--answer", "truth", "--html", "page.html", options=options)
    page = Path("page.html").read_text()
    assert ("&lt;script&gt;" in page, "<script>" in page, "<circle" in page) == (True, False, True)
    assert ("[red]\\x1b" in result.stderr, "\x1b" in result.stderr) == (True, False)
