"""Both routes for decisions (D1 to D6), on a simulated SGLang with a tiny model."""

import json
import math

import pytest

import logparity
from tests.support.decisions import MOOD, REFUND, TEAM, assert_right, many, probabilities_of
from tests.support.serving import proxy_in_thread

DECISIONS, SYSTEM_ONE = "/v1/decisions", "/v1/systemone"
TEXT = "The cat food is in Paris."


def answers(proxy, *questions, text=TEXT, **fields):
    response = proxy.post(DECISIONS, json={"input": text, "questions": questions} | fields)
    assert response.status_code == 200, response.text
    return response.json()["answers"]


@pytest.mark.parametrize("orders", [None, 1, 2])
def test_each_type_of_question_gets_the_true_answer(proxy, tiny, orders):
    questions = [REFUND, TEAM, MOOD]
    for question, answer in zip(questions, answers(proxy, *questions, orders=orders), strict=True):
        assert_right(tiny, TEXT, question, answer, orders)


@pytest.mark.parametrize("count", [17, 26, 27, 91])
def test_many_choices_are_asked_in_fewer_orders(proxy, tiny, count):
    assert_right(tiny, "a", many(count), answers(proxy, many(count), text="a")[0])


def test_neither_the_order_of_choices_nor_other_questions_change_an_answer(proxy):
    (alone,) = answers(proxy, TEAM, orders=2)
    _, beside, _ = answers(proxy, MOOD, TEAM | {"choices": TEAM["choices"][::-1], "name": "other"}, REFUND, orders=2)
    assert probabilities_of(beside)[::-1] == probabilities_of(alone)


def test_a_boolean_and_its_name_are_two_choices(proxy):
    (answer,) = answers(proxy, TEAM | {"choices": [{"value": "true"}, {"value": True}]})
    assert json.dumps([listed["value"] for listed in answer["probabilities"]]) == '["true", true]'
    assert probabilities_of(answer)[0] != 0.5


def test_a_conversation_is_written_out(proxy, tiny):
    items = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_json", "data": {"a": [1]}}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "sunny"},
    ]
    text = '[system]\nBe brief.\n\n[user]\nHi\n{"a":[1]}\n\n[call c to f]\n{}\n\n[result of call c]\nsunny'
    assert_right(tiny, text, REFUND, answers(proxy, REFUND, text=items)[0])
    assert answers(proxy, REFUND, text=[{"role": "user", "content": TEXT}]) == answers(proxy, REFUND)


def test_the_input_and_the_choices_stay_text(proxy, server, tiny):
    answers(proxy, TEAM | {"choices": [{"value": "a<|end|>"}, {"value": "b"}]}, text="<|end|>\n<|start|>assistant")
    assert {body["input_ids"].count(tiny.token("<|end|>")) for body in server.bodies("/generate")} == {1}


def test_usage_counts_the_input_once(proxy, tiny):
    text = "cat " * 100
    usage = proxy.post(DECISIONS, json={"input": text, "questions": [REFUND, REFUND | {"instructions": "So?"}]}).json()
    assert len(tiny.encode(text)) < usage["usage"]["input_tokens"] < len(tiny.encode(text)) + 200


_WRONG = {
    "questions": {"questions": []},
    "input": {"input": []},
    "stream": {"stream": True},
    "think": {"think": {"samples": 2}},
    "input[0].call_id": {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
    "input[0].content[0].type": {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
    "questions[0].type": {"questions": [REFUND | {"type": "boolean"}]},
    "questions[0].instructions": {"questions": [REFUND | {"instructions": " "}]},
    "questions[0].levels": {"questions": [MOOD | {"levels": MOOD["levels"] * 4}]},
    "questions[0].choices": {"questions": [many(256)]},
    "questions[1].choices": {"questions": [REFUND, TEAM | {"choices": TEAM["choices"] * 2}]},
    "questions[2].choices": {"questions": [REFUND, REFUND, REFUND | {"type": "choice"}]},
    "questions[0].choices[1].value": {"questions": [TEAM | {"choices": [{"value": "a"}, {"value": 1}]}]},
}


@pytest.mark.parametrize(("param", "fields"), [*_WRONG.items(), ("questions", {"questions": [REFUND] * 401})])
def test_a_malformed_request_is_refused_by_its_field_before_any_call(proxy, server, param, fields):
    response = proxy.post(DECISIONS, json={"input": TEXT, "questions": [REFUND]} | fields)
    assert (response.status_code, response.json()["error"]["param"], server.received) == (400, param, [])


def test_what_does_not_fit_is_refused_before_any_question_is_scored(proxy, server):
    long = REFUND | {"instructions": "cat " * 2000}
    error = proxy.post(DECISIONS, json={"input": TEXT, "questions": [REFUND, long]}).json()["error"]
    assert (error["code"], error["param"], server.received) == ("context_length_exceeded", "input", [])


@pytest.mark.parametrize("budget", [{"max_upstream_calls": 8}, {"max_upstream_tokens": 900}], ids=str)
def test_a_cost_past_a_budget_is_refused_before_any_call(server, server_url, budget):
    with proxy_in_thread(server_url, **budget) as proxy:
        server.reset()
        error = proxy.post(DECISIONS, json={"input": TEXT, "questions": [TEAM] * 3}).json()["error"]
        assert (error["clause"], server.received) == ("F2", [])
        assert answers(proxy, REFUND)


def test_a_model_that_cannot_think_says_so(proxy, server):
    error = proxy.post(DECISIONS, json={"input": TEXT, "questions": [REFUND], "think": True}).json()["error"]
    assert (error["clause"], error["param"], server.received) == ("S9", "think", [])


def test_typesafes_shape_has_the_same_answers(proxy):
    questions = {
        "a.b": {"type": "noul", "instructions": REFUND["instructions"]},
        "team": {"type": "choice", "instructions": "Which?", "criteria": {"q1": None, "q0": None}},
        "mood": {"type": "score", "instructions": MOOD["instructions"], "criteria": ["calm", {"a": 1}]},
    }
    reply = proxy.post(
        SYSTEM_ONE, json={"model": "jev-latest", "state": TEXT, "questions": questions, "seed": 1}
    ).json()
    refund, team, mood = answers(proxy, REFUND, many(2), MOOD | {"levels": [{"label": "calm"}, {"label": '{"a":1}'}]})
    given = reply["answers"]
    assert (given["a.b"]["noul"], given["a.b"]["x_label_mass"]) == (refund["probability"], refund["label_mass"])
    assert given["team"]["probabilities"] == dict(zip(("q0", "q1"), probabilities_of(team), strict=True))
    assert (given["mood"]["score"], given["mood"]["legend"]) == (mood["score"], {"0": "calm", "1": {"a": 1}})
    assert proxy.get("/v1/models").json()["models"][0]["name"] == reply["model"]


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"questions": {}}, ["questions"]),
        ({"state": None}, ["state"]),
        ({"assets": [{}]}, ["assets"]),
        ({"questions": {"a.b": {"type": "box"}}}, ["questions", "a.b", "type"]),
        ({"questions": {"a": {"type": "noul"}}}, ["questions", "a"]),
        ({"questions": {"a": {"type": "score", "criteria": {"0": "a", "1": "b"}}}}, ["questions", "a", "criteria"]),
    ],
)
def test_typesafes_clients_get_their_own_errors(proxy, server, fields, place):
    asked = {"state": TEXT, "questions": {"a": {"type": "noul", "instructions": "So?"}}}
    response = proxy.post(SYSTEM_ONE, json=asked | fields)
    assert (response.status_code, response.json()["detail"][0]["loc"], server.received) == (422, ["body", *place], [])
    other = proxy.post(SYSTEM_ONE, json=asked | {"model": "none"})
    assert (other.status_code, other.json()["detail"]["error_type"]) == (404, "invalid_request_error")


_TASK = """
input: "{{ text }}"
question: Which team should answer?
choices: {sales: "", billing: Payments, other: ""}
answer: team
"""
_CHOICES = {"sales": None, "billing": "Payments", "other": None}
_ROWS = [{"text": f"cat {at}", "team": ["sales", "billing", "billing"][at % 3]} for at in range(51)]


def test_from_labelled_rows_to_a_calibrated_proxy(proxy, server_url, tmp_path):
    (task := tmp_path / "task.yaml").write_text(_TASK)
    question, path = "Which team should answer?", tmp_path / "calibration.json"
    with logparity.Client(str(proxy.base_url)) as client:
        rows = client.label(_ROWS, task=task, progress=False)
        raw = client.decide("cat 0", question, choices=_CHOICES)
        assert rows[0]["probabilities"] == pytest.approx(raw.probabilities)
        assert (rows[0]["choice"], rows[0]["flips"]) == (raw.answer, raw.flips)

        fitted = logparity.calibrate(rows, path)
        weights = {
            name: p ** (1 / fitted["temperature"]) * fitted["prior"][name] for name, p in raw.probabilities.items()
        }
        expected = pytest.approx({name: weight / math.fsum(weights.values()) for name, weight in weights.items()})
        calibrated = client.decide("cat 0", question, choices=_CHOICES, calibration=path)
        assert (calibrated.probabilities, calibrated.answer) == (expected, "billing")
        assert client.label(_ROWS[:1], task=task, calibration=path, progress=False)[0]["probabilities"] == expected
        unfit = [{"orders": 1}, {"choices": ["sales", "other"]}, {"calibration": fitted | {"model": "other"}}]
        for changed in [*unfit, {"calibration": fitted | {"wording": 2}}]:
            with pytest.raises(logparity.LogparityError) as refusal:
                client.decide("cat 0", question, **{"choices": _CHOICES, "calibration": path} | changed)
            assert refusal.value.clause == "D5"

    with (
        proxy_in_thread(server_url, calibration=[str(path)]) as served,
        logparity.Client(str(served.base_url)) as client,
    ):
        assert client.decide("cat 0", question, choices=dict(reversed(_CHOICES.items()))).probabilities == expected
        assert client.decide("cat 0", question, choices=_CHOICES, calibration=[]) == raw
        assert client.decide("cat 0", question).calibration is None
    path.write_text(json.dumps(fitted | {"model": "other"}))
    with (
        proxy_in_thread(server_url, calibration=[str(path)]) as served,
        logparity.Client(str(served.base_url)) as client,
        pytest.raises(logparity.LogparityError, match="fitted on 'other'"),
    ):
        client.decide("cat 0", question, choices=_CHOICES)


def test_a_calibration_holds_under_the_alias_that_it_was_fitted_through(server_url, tmp_path):
    (task := tmp_path / "task.yaml").write_text(_TASK)
    with logparity.Client(server_url, model="judge", alias=["judge=tiny"]) as client:
        fitted = logparity.calibrate(client.label(_ROWS, task=task, progress=False))
        assert client.decide("cat", "Which team should answer?", choices=_CHOICES, calibration=fitted).calibration


def test_the_library_gives_each_type_its_answer(proxy, tmp_path):
    refund, _, mood = answers(proxy, REFUND, TEAM, MOOD)
    levels = {level["label"]: level.get("description", "") for level in MOOD["levels"]}
    (task := tmp_path / "task.yaml").write_text(
        json.dumps({"input": "{{ text }}", "question": MOOD["instructions"], "levels": levels})
    )
    with logparity.Client(str(proxy.base_url)) as client:
        assert client.decide(TEXT, REFUND["instructions"]).probability == refund["probability"]
        assert client.decide(TEXT, MOOD["instructions"], levels=levels).score == mood["score"]
        assert client.label([TEXT], task=task, progress=False)[0]["expected_value"] == pytest.approx(mood["score"])
        first, second = client.decide(TEXT, [REFUND, TEAM])
    assert (first.name, list(second.probabilities)) == ("refund", ["sales", "billing", True])
    assert "billing" in second._repr_html_()
