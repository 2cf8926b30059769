"""What the library can be asked, and how its results show themselves."""

import asyncio
import dataclasses
import itertools
import json
import math
from pathlib import Path

import numpy
import pandas
import pyarrow
import pytest

import logparity
from tests.command.test_score import truth
from tests.library.test_ways import values
from tests.support.choices import true_options
from tests.support.instant_choices import InstantChoices
from tests.support.serving import in_thread

CHAT = [
    {"role": "user", "content": "Answer"},
    {"role": "assistant", "content": "Paris"},
    {"role": "user", "content": "Paris"},
    {"role": "assistant", "content": "Yes it is"},
]


def test_a_list_gives_a_list_in_order(direct, tiny):
    text, chat, short = direct.score(["The cat", CHAT, "a"])
    assert values(text) == pytest.approx(truth(tiny, tiny.encode("The cat")), abs=1e-3)
    ids = tiny.encode_chat({"messages": CHAT, "add_generation_prompt": False})
    assert chat.logprob == pytest.approx(sum(truth(tiny, ids)), abs=1e-2)
    assert (math.isnan(short.perplexity), direct.score([])) == (True, [])
    with pytest.raises(logparity.LogparityError, match=r"Item 1: .* no message of the assistant's"):
        direct.score([CHAT, "text"], assistant_only=True)


def test_results_can_be_written_as_json(direct):
    score = json.loads(json.dumps(dataclasses.asdict(direct.score("The café"))))
    assert bytes(byte for token in score["tokens"] for byte in token["bytes"]).decode().endswith("The café")
    choices = json.loads(json.dumps(dataclasses.asdict(direct.choose("The", [" cat", " dog"]))))
    assert [option["text"] for option in choices["options"]] == [" cat", " dog"]


def test_windows(direct, tiny):
    ids = tiny.encode(text := "One two three four five six seven")
    later = [truth(tiny, ids[at - 3 : at + 1])[-1] for at in range(4, len(ids))]
    assert values(direct.score(text, window=4, stride=1)) == pytest.approx(truth(tiny, ids[:4]) + later, abs=1e-3)
    with pytest.raises(logparity.LogparityError, match="at most 1023"):
        direct.score(text, window=5000)


def test_only_the_assistants_tokens_count(direct, tiny):
    score = direct.score(CHAT, assistant_only=True)
    assert "".join(token.text for token in score.tokens if token.counted) == "Paris<|end|>Yes it is<|end|>"
    true = truth(tiny, [token.id for token in score.tokens])
    counted = [value for value, token in zip(true, score.tokens[1:], strict=True) if token.counted]
    assert score.perplexity == pytest.approx(math.exp(-sum(counted) / len(counted)), rel=1e-3)


def test_a_labels_wordings_add_up(direct, tiny):
    letters = list("abcdefgh")
    true = dict(zip(letters, (one.logprob for one in true_options(tiny, "The cat ", letters, "")[1]), strict=True))
    # The two nearest in value, since a far smaller one would vanish in the sum.
    pair = list(min(itertools.combinations(letters, 2), key=lambda two: abs(true[two[0]] - true[two[1]])))
    third = next(letter for letter in letters if letter not in pair)
    choices = direct.choose("The cat ", {"eats": pair, "other": third}, top_logprobs=3)
    first, second, other = (one.logprob for one in true_options(tiny, "The cat ", [*pair, third], "")[1])
    eats = numpy.logaddexp(first, second)
    assert [one.logprob for one in choices.options] == pytest.approx([eats, other], abs=1e-3)
    assert math.log(choices.probabilities["eats"] / choices.probabilities["other"]) == pytest.approx(
        eats - other, abs=1e-3
    )
    assert [one.text for one in choices.options[0].wordings] == pair
    context = tiny.encode("The cat ")[: -1 if choices.healed else None]
    assert [token.id for token in choices.top_logprobs] == tiny.logprobs(context)[-1].topk(3).indices.tolist()
    with pytest.raises(TypeError, match="needs a wording"):
        direct.choose("a", {"yes": 1})


ROWS = [{"text": "The cat", "truth": "is"}, {"text": None, "truth": "is"}, {"text": "A dog", "truth": "eats"}]


@pytest.mark.parametrize("kind", [list, iter, pandas.DataFrame, pyarrow.Table.from_pylist])
def test_labelling_takes_any_rows_and_gives_rows_that_pandas_reads(direct, kind):
    labels = {"eats": [" food", " meal"], "is": " is"}
    rows = direct.label(kind(ROWS), "{text}", labels, answer="truth")
    frame, alone = pandas.DataFrame(rows), direct.choose("A dog", labels)
    assert (frame["error"].notna().tolist(), frame["choice"][2]) == ([False, True, False], alone.best.text)
    assert rows[2]["probabilities"] == pytest.approx(alone.probabilities, abs=1e-4)
    assert (rows.summary["answers"]["judged"], rows.to_pandas()["row.text"][2]) == (2, "A dog")


def test_a_data_frame_keeps_its_index_and_odd_values_are_plain(direct):
    odd = {"n": pandas.array([1, None], "Int64"), "at": pandas.to_datetime(["2024-01-02", None])}
    frame = pandas.DataFrame({"text": ["a b", "c d"], "list": [numpy.arange(2)] * 2, **odd}, index=["x", "y"])
    rows = direct.score_rows(frame)
    assert frame.join(rows.to_pandas()["perplexity"])["perplexity"]["y"] == rows[1]["perplexity"]
    assert rows[1]["row"] == {"text": "c d", "list": [0, 1], "n": None, "at": None}


def test_a_cancelled_run_stops_and_is_resumed(tmp_path):
    server, output = InstantChoices(), tmp_path / "out.jsonl"
    texts = [f"row {number}" for number in range(50)]

    async def cancelled(url):
        async with logparity.AsyncClient(url) as client:
            running = asyncio.ensure_future(client.label(texts, "{text}", ["a", "b"], output=output, concurrency=1))
            loop = asyncio.get_running_loop()

            async def at_the_tenth(body):
                if len(server.prompts) == 10:
                    loop.call_soon_threadsafe(running.cancel)
                    await asyncio.sleep(0.5)

            server.before = at_the_tenth
            with pytest.raises(asyncio.CancelledError):
                await running

    with in_thread(server) as url, logparity.Client(url) as client:
        asyncio.run(cancelled(url))
        server.before = None
        rows = client.label(texts, "{text}", ["a", "b"], output=output)
    assert ([row["row"]["text"] for row in rows], rows.summary["resumed"]) == (texts, 10)


def test_a_fault_of_the_run_is_the_librarys_error(direct, tmp_path):
    with pytest.raises(logparity.LogparityError, match="No row has the field 'review'") as raised:
        direct.label(ROWS, "{review}", ["a", "b"])
    assert raised.value.code == "invalid_input"
    with pytest.raises(TypeError, match="'outptu'"):
        direct.score_rows(ROWS, outptu=tmp_path / "x")


def test_compare_returns_its_result(direct, proxied, tiny):
    same = logparity.compare(direct, proxied, ["The cat sat", CHAT])
    assert (same.kl < 1e-6, same.why_it_fails(1e-4), same.details["prompts"]) == (True, None, 2)
    with logparity.Client.load(tiny.name, dtype="bfloat16") as rounded:
        other = logparity.compare(direct, rounded)
    assert ("above the limit" in other.why_it_fails(1e-7), "8 bits" in other.verdict) == (True, True)
    assert "<iframe sandbox" in other._repr_html_()

    ids = tiny.encode("The cat sat on the mat")
    rollout = {"prompt_token_ids": ids[:2], "token_ids": numpy.array(ids[2:]), "logprobs": truth(tiny, ids)[1:]}
    assert logparity.compare_rollouts([rollout], direct).kl < 1e-6


def test_check_has_a_verdict_for_a_server_and_one_for_its_repairs(bare):
    with logparity.Client(bare, model="tiny") as client:
        report = logparity.check(bare, client, model="tiny", only="L3.echo")
    assert report.verdicts == {bare: "not_conformant", f"{bare} through logparity": "conformant"}
    assert (report.passed, len(report.details["servers"])) == (False, 2)
    assert "<h1>logparity check</h1>" in report.to_html()


def test_text_stays_text_in_a_notebook(direct):
    text = '<img src=x> " onclick="x \x1b'
    score, choices = direct.score(text, alternatives=2), direct.choose("a", [text, "b"])
    labelled = direct.label([{"text": text, "truth": "a"}], "{text}", ["a", text], answer="truth")
    for shown in (result._repr_html_() for result in (score, choices, labelled)):
        assert not any(raw in shown for raw in ("<img", '" onclick="', "\x1b"))
    assert score._repr_html_().count("<span") == len(score.tokens)
    assert f"width: {round(100 * choices.best.probability, 1)}%" in choices._repr_html_()


def test_files_are_read_as_the_command_reads_them(direct, tmp_path):
    (tmp_path / "rows.csv").write_text("1;The cat\n")
    rows = direct.score_rows(str(tmp_path / "*.csv"), columns=["id", "text"], output=tmp_path / "out.parquet")
    assert pandas.read_parquet(tmp_path / "out.parquet")["logprob"].tolist() == [rows[0]["logprob"]]
    assert json.loads(Path(tmp_path / "out.parquet.journal").read_text()) == rows[0]
