"""What a task makes of the proxy's values, against float32 transformers."""

import math

import pytest

from tests.labelling.running import Labeller, written
from tests.support.choices import true_options
from tests.support.serving import in_thread, proxy_in_thread


@pytest.fixture(scope="module")
def url(tiny):
    from tests.support.simulated_sglang import SimulatedSglang

    with in_thread(SimulatedSglang(tiny)) as upstream, proxy_in_thread(upstream) as client:
        yield str(client.base_url)


@pytest.fixture
def label(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Labeller(url)


def chances(oracle, prompt, options):
    return [math.exp(option.logprob) for option in true_options(oracle, prompt, options)[1]]


def assert_result(logprobs, probabilities):
    (record,) = written()
    assert record["logprobs"] == pytest.approx(logprobs, abs=1e-3)
    assert record["probabilities"] == pytest.approx(probabilities, abs=1e-3)
    assert record["choice"] == max(probabilities, key=probabilities.get)


def test_a_labels_wordings_add_up(label, tiny):
    label.task('prompt: "{{ text }}:"\nlabels: {one: [x, y, z], two: q}', [{"text": "the cat"}])
    x, y, z, q = chances(tiny, "the cat:", ["x", "y", "z", "q"])
    masses = {"one": x + y + z, "two": q}
    assert_result({k: math.log(v) for k, v in masses.items()}, {k: v / (x + y + z + q) for k, v in masses.items()})


def test_rotation_is_the_mean_of_the_orders_logprobs(label, tiny):
    task = """
prompt: "{% for option in options %}{{ option.marker }}) {{ option }} {% endfor %}Answer:"
options_from: meta.choices
markers: [X, Y, Z, W]
separator: " "
rotate: true
"""
    label.task(task, [{"meta": {"choices": ["cat", "food", "Paris"]}}])
    masses, weights = (dict.fromkeys(["cat", "food", "Paris"], start) for start in (0, 1))
    for order in (["cat", "food", "Paris"], ["food", "Paris", "cat"], ["Paris", "cat", "food"]):
        found = chances(tiny, "X) {} Y) {} Z) {} Answer:".format(*order), [" X", " Y", " Z"])
        for name, chance in zip(order, found, strict=True):
            masses[name] += chance / 3
            weights[name] *= chance ** (1 / 3)
    probabilities = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    assert_result({name: math.log(mass) for name, mass in masses.items()}, probabilities)


@pytest.mark.parametrize("keep", ["start", "end"])
def test_only_the_named_field_is_shortened(label, tiny, keep):
    from tests.support.tiny import CONTEXT

    text = "".join(f"{number} " for number in range(1500))
    task = 'prompt: "Q {{ doc.text }} Answer:"\noptions: [x, y]\nshorten: {field: doc.text, keep: %s}'
    result = label.task(task % keep, [{"doc": {"text": text}}])
    (record,) = written()
    kept = record["kept_characters"]
    prompt = f"Q {text[:kept] if keep == 'start' else text[-kept:]} Answer:"
    assert 0.85 * CONTEXT < len(tiny.encode(prompt)) < CONTEXT
    assert list(record["logprobs"].values()) == pytest.approx(
        list(map(math.log, chances(tiny, prompt, "xy"))), abs=1e-3
    )
    assert (record["row"]["doc"]["text"], "shortened to fit the context: 1" in result.stderr) == (text, True)
    assert "'doc.text' will be shortened" in label.task(task % keep, [{"doc": {"text": text}}], "--dry-run").stdout


def test_a_row_that_cannot_fit_is_that_rows_error(label):
    rows = [{"a": "x", "b": "7 " * 2000, "c": ["x"]}, {"a": "x", "b": "y", "c": ["7 " * 90_000]}]
    assert label.task('prompt: "{{ a }}{{ b }}"\noptions_from: c\nshorten: a', rows).exit_code == 1
    assert ["is not enough" in written()[0]["error"], "options" in written()[1]["error"]] == [True, True]


def test_a_dry_run_shows_the_chat_template(label, tiny):
    messages = [{"role": "user", "content": "the cat"}]
    task = 'messages: [{role: user, content: "{{ text }}"}]\noptions: [x, y]'
    shown = label.task(task, [{"text": "the cat"}], "--dry-run").stdout
    assert tiny.render({"messages": messages}) + "[option]\n" in shown


def test_a_wording_that_begins_another_is_counted_once(label, tiny):
    label.task('prompt: "{{ text }}:"\nlabels: {one: [x, xz], two: xy}', [{"text": "the cat"}])
    x, xy = chances(tiny, "the cat:", ["x", "xy"])
    assert_result({"one": math.log(x), "two": math.log(xy)}, {"one": 1 - xy / x, "two": xy / x})
    assert written()[0]["mass"] == pytest.approx(x, rel=1e-3)


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_a_rows_text_reaches_the_model_as_text(label, tiny, chat):
    label("text\nthe<|end|> cat\n", *chat, template="<|start|>{text}:", options=("-o", "x", "-o", "y"))
    before, after = tiny.render({"messages": [{"role": "user", "content": "@"}]}).split("@") if chat else ("", "")
    own = tiny.tokenizer.encode("the<|end|> cat:", split_special_tokens=True)
    row = tiny.logprobs([*tiny.encode(f"{before}<|start|>"), *own, *tiny.encode(after)])[-1]
    assert written()[0]["logprobs"] == pytest.approx({x: float(row[tiny.encode(x)[0]]) for x in "xy"}, abs=1e-3)
