"""Rotation, the summary's figures and calibration, on a stand-in whose habits are known."""

import csv
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics
from typer.testing import CliRunner

import logparity
from logparity._cli import app
from tests.labelling.running import jsonl, save, written
from tests.support.instant_choices import reply

ROTATED = """
prompt: "{{ text }}|{% for option in options %}{{ option }} {% endfor %}"
options: [a, b, c]
markers: [A, B, C]
rotate: true
"""
PLAIN = 'prompt: "{{ text }}"\noptions: [a, b, c]\nanswer: known\n'


def shares(scores):
    return [math.exp(score) / sum(map(math.exp, scores)) for score in scores]


def answering(server, scores_of):
    async def answer(body):
        chances = shares(scores_of(body["prompt"]))
        return reply(body["options"], chances, list(map(math.log, chances)), server.model)

    server.before = answer


def likes_the_first_place(prompt):
    return [{"a": 0, "b": 1, "c": 0.5}[name] + 4 * (at == 0) for at, name in enumerate(prompt.split("|")[1].split())]


def test_rotation_cancels_a_liking_for_a_place(label, server):
    answering(server, likes_the_first_place)
    result = label.task(ROTATED, [{"text": "x"}])
    (record,) = written()
    assert list(record["probabilities"].values()) == pytest.approx(shares([0, 1, 0.5]))
    assert (record["choice"], record["flips"]) == ("b", pytest.approx(2 / 3))
    assert "chooses otherwise 66.7% of the time" in result.output


def test_a_place_that_always_wins_is_named(label, server):
    answering(server, likes_the_first_place)
    result = label.task(ROTATED.replace("rotate: true", ""), [{"text": str(at)} for at in range(40)])
    assert '"a" is chosen in 40 of 40 rows' in result.output


def test_rows_whose_orders_were_averaged_otherwise_are_labelled_again(label, server):
    answering(server, likes_the_first_place)
    rows = [{"text": str(at)} for at in range(3)]
    label.task(ROTATED, rows)
    whole = Path("out.jsonl").read_bytes()
    old = [{key: value for key, value in record.items() if key != "flips"} for record in written()[:2]]
    save("out.jsonl", jsonl(record | {"probabilities": {"a": 0.3, "b": 0.4, "c": 0.3}} for record in old))
    assert "orders of 2 rows" in label.task(ROTATED, rows).output
    assert Path("out.jsonl").read_bytes() == whole


def drawn(count, labels="abc", sharpness=3, lean=2):
    """Rows whose answers follow known chances, and a model that is too sure of them and leans to the first label."""
    chance, rows, scores = random.Random(0), [], {}
    for number in range(count):
        true = [chance.gauss(0, 1.5) for _ in labels]
        rows.append({"text": str(number), "known": chance.choices(labels, shares(true))[0]})
        scores[str(number)] = [sharpness * score + lean * (at == 0) for at, score in enumerate(true)]
    return rows, scores.__getitem__


def summary_of(label, task, rows, *flags):
    result = label.task(task, rows, "--json", "summary.json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(Path("summary.json").read_text()), result.output


@pytest.mark.parametrize("labels", ["ab", "abc"])
def test_the_summarys_figures_are_scikit_learns(label, server, labels):
    rows, scores_of = drawn(300, labels)
    answering(server, scores_of)
    summary, _ = summary_of(label, PLAIN.replace("a, b, c", ", ".join(labels)), rows, "--precision", "0.8")
    answers, known = summary["answers"], np.array([row["known"] for row in rows])
    chances = np.array([shares(scores_of(row["text"])) for row in rows])
    chosen = np.array(list(labels))[chances.argmax(axis=1)]
    assert answers["baseline"]["accuracy"] == max(np.mean(known == name) for name in labels)
    assert answers["f1"] == pytest.approx(metrics.f1_score(known, chosen, average="macro"))
    assert answers["brier"] == pytest.approx(metrics.brier_score_loss(known, chances))
    auc = pytest.approx(metrics.roc_auc_score(known == "a", chances[:, 0]), abs=1e-4) if labels == "ab" else None
    assert (answers["auc"], answers["beats_baseline"], len(answers["coverage"])) == (auc, True, 10)
    for kept in [*answers["coverage"], answers["for_precision"]["reached"]]:
        is_kept = chances.max(axis=1) >= kept["threshold"]
        assert (kept["rows"], kept["accuracy"]) == (is_kept.sum(), pytest.approx(np.mean((known == chosen)[is_kept])))
    running = np.cumsum((known == chosen)[np.argsort(-chances.max(axis=1))]) / np.arange(1, 301)
    assert answers["for_precision"]["reached"]["rows"] == pytest.approx(np.flatnonzero(running >= 0.8)[-1] + 1, abs=1)


def test_a_model_at_chance_is_called_so_however_well_it_is_calibrated(label, server):
    rows, scores_of = drawn(200, sharpness=0, lean=0.01)
    answering(server, scores_of)
    summary, printed = summary_of(label, PLAIN, rows)
    assert (summary["answers"]["calibration_error"] < 0.1, summary["answers"]["beats_baseline"]) == (True, False)
    assert "no better than the baseline" in printed
    assert "no better than knowing how common" in calibrate("out.jsonl").output


def test_a_rubric_has_an_expected_value(label, server):
    answering(server, lambda _: [0, 0, math.log(2)])
    summary, _ = summary_of(label, PLAIN.replace("a, b, c", "1, 2, 10"), [{"text": "x", "known": 2}])
    assert written()[0]["expected_value"] == summary["expected_value"] == pytest.approx(5.75)
    assert summary["answers"]["mean_absolute_error"] == pytest.approx(3.75)


def calibrate(*arguments):
    result = CliRunner().invoke(app, ["calibrate", *arguments], env={"COLUMNS": "200"})
    assert "Traceback" not in result.output, result.output
    return result


@pytest.fixture
def rows(label, server):
    rows, scores_of = drawn(600)
    answering(server, scores_of)
    label.task(PLAIN, rows)
    return rows


def test_the_fit_finds_the_models_temperature_and_lean_without_a_request(rows, server):
    server.before, server.failures = None, [500] * 100
    assert calibrate("out.jsonl").exit_code == 0
    fitted = json.loads(Path("calibration.json").read_text())
    assert (fitted["version"], fitted["model"], len(server.failures)) == (1, "instant", 100)
    assert fitted["temperature"] == pytest.approx(3, rel=0.15)
    assert math.log(fitted["prior"]["a"] / fitted["prior"]["b"]) == pytest.approx(-2 / 3, abs=0.3)
    before, after = fitted["report"]["before"], fitted["report"]["after"]
    assert after["log_loss"] < 0.8 * before["log_loss"]
    assert after["calibration_error"] < 0.06 < before["calibration_error"]


def test_the_gain_is_measured_on_rows_that_the_fit_has_not_seen(label, server):
    names, chance = [f"l{at}" for at in range(40)], random.Random(0)
    answering(server, lambda _: [0] * 40)
    label.task(
        PLAIN.replace("a, b, c", ", ".join(names)), [{"text": at, "known": chance.choice(names)} for at in range(60)]
    )
    assert "does not lower the log loss" in calibrate("out.jsonl", "out.jsonl").output


def test_a_calibration_is_put_on_a_finished_run_and_taken_off(label, rows):
    raw = Path("out.jsonl").read_bytes()
    calibrate("out.jsonl")
    fitted = json.loads(Path("calibration.json").read_text())
    summary, _ = summary_of(label, PLAIN, rows, "--calibration", "calibration.json")
    assert (summary["resumed"], summary["calibration"]) == (600, written()[0]["calibration"])
    assert summary["answers"]["calibration_error"] < 0.06
    assert logparity.calibrate("out.jsonl") == fitted
    label.task(PLAIN, rows)
    assert Path("out.jsonl").read_bytes() == raw


def test_a_table_says_that_it_is_calibrated_and_can_be_fitted_again(label, rows):
    calibrate("out.jsonl")
    for flags, has_column in (((), False), (("--calibration", "calibration.json"), True), ((), False)):
        assert label.run("--task", "task.yaml", "--input", "rows.jsonl", "--output", "out.csv", *flags).exit_code == 0
        assert ("calibration" in next(csv.reader(Path("out.csv").read_text().splitlines()))) == has_column
    assert logparity.calibrate("out.csv") == logparity.calibrate("out.jsonl")


def test_a_calibration_is_refused_for_another_task_or_model(label, server, rows):
    calibrate("out.jsonl")
    Path("out.jsonl").unlink()
    assert "another question" in label.task(PLAIN + "terminator: .", rows, "--calibration", "calibration.json").output
    server.model = "other"
    assert "not on 'other'" in label.task(PLAIN, rows, "--calibration", "calibration.json").output
    assert written() == []
    served = CliRunner().invoke(app, ["serve", "--upstream", server.url, "--calibration", "calibration.json"])
    assert (served.exit_code, "not fitted on wording 1" in served.output) == (2, True)


def test_what_cannot_be_calibrated_is_named(rows):
    records = written()
    save("few.jsonl", jsonl(records[:49]))
    save("mixed.jsonl", jsonl([*records[:99], records[99] | {"model": "other"}]))
    save("same.jsonl", jsonl(record | {"answer": "a"} for record in records))
    causes = {
        "few": "there are 49",
        "mixed": "line 100, is of another model",
        "same": "same known",
        "rows": "not a result",
    }
    for name, cause in causes.items():
        result = calibrate(f"{name}.jsonl")
        assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert "is no calibration" in calibrate("out.jsonl", "--output", "out.jsonl").output
    assert written() == records


def test_a_task_that_thinks_tells_models_apart_without_its_thoughts(label, server):
    chance = random.Random(0)

    async def answer(body):
        chances = shares([chance.gauss(0, 5) if "think" in body else 0, 0])
        thought = {"reasoning": "Hm", "reasoning_cut": body["think"]["max_tokens"] == 9} if "think" in body else {}
        return reply(body["options"], chances, [math.log(one) - server.shift for one in chances], **thought)

    server.before = answer
    task = 'input: "{{ text }}"\nquestion: Is it so?\nthink: {max_tokens: 9, temperature: 1}\n'
    rows = [{"text": str(at)} for at in range(8)]
    assert [summary_of(label, task, rows)[0][key] for key in ("thoughts_cut", "resumed")] == [8, 8]
    assert (written()[0]["reasoning"], list(written()[0]["probabilities"])) == ("Hm", ["true", "false"])
    server.shift = 1
    assert "other values" in label.task(task, rows).output


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("question: So?", "needs `input`"),
        ('input: "{{ text }}"\nquestion: "So {{ text }}?"', "same for every row"),
        ('input: "{{ text }}"\nquestion: So?\noptions: [a, b]', "`options` cannot go with `question`"),
        ('input: "{{ text }}"\nquestion: So?\nchoices: [a, a]', "has one twice"),
        (PLAIN + "choices: [a, b]", "`choices` needs `question`"),
        (PLAIN + "think: true", "need `messages`"),
    ],
)
def test_a_task_with_keys_that_do_not_agree_is_refused(label, task, cause):
    assert cause in label.task(task, [{"text": "x"}]).output


def test_a_known_answer_of_yes_or_no_is_read_as_people_write_it(label):
    rows = [{"text": "x", "known": known} for known in (True, "TRUE", "Yes", 1.0, "no", 0, "maybe")]
    label.task('input: "{{ text }}"\nquestion: So?\nanswer: known', rows)
    assert [record["answer"] for record in written()] == [*["true"] * 4, "false", "false", "maybe"]


def test_the_task_that_was_calibrated_labels_rows_without_known_answers(label, rows):
    calibrate("out.jsonl")
    label.task(PLAIN, rows, "--calibration", "calibration.json")
    expected = written()[0]["probabilities"]
    Path("out.jsonl").unlink()
    new = [{"text": rows[0]["text"]}]
    assert "leave `answer` out" in label.task(PLAIN, new).stderr
    assert "no field 'nown'" in label.task(PLAIN, new, "--calibration", "calibration.json", "--answer", "nown").stderr
    result = label.task(PLAIN, new, "--calibration", "calibration.json")
    assert (result.exit_code, "no accuracy" in result.output) == (0, True), result.output
    assert written()[0]["probabilities"] == expected
