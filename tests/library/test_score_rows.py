"""`logparity score --input`."""

import csv
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from logparity._datasets.scoring import ScoringPlan
from logparity._datasets.stage import Stage, prepare
from logparity._measuring.text_score import Method
from logparity._requests import background
from logparity._requests.address import Address
from tests.command.running import failure, run, write_rows
from tests.command.test_score import truth
from tests.labelling.running import written
from tests.library.test_calls import CHAT
from tests.support.serving import proxy_in_thread, wait_until


@pytest.fixture
def score(proxied, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(rows, *flags, output="out.jsonl", url=proxied):
        write_rows(Path("rows.jsonl"), rows)
        return run("score", "--input", "rows.jsonl", "--output", output, "--url", url, *flags)

    return command


def test_each_row_has_the_models_values_or_a_named_error(score, tiny):
    rows = [{"text": "The cat sat 🦙"}, {"messages": CHAT}, {"text": " "}, {"text": "a"}, {"other": 1}]
    result = score(rows, "--alternatives", 20, "--json", "summary.json", "--html", "page.html")
    records, summary = written(), json.loads(Path("summary.json").read_text())
    assert (result.exit_code, ["error" in record for record in records]) == (1, [False, False, True, True, True])
    all_ids = (tiny.encode(rows[0]["text"]), tiny.encode_chat({"messages": CHAT, "add_generation_prompt": False}))
    for record, ids in zip(records, all_ids, strict=False):
        true, best = truth(tiny, ids), tiny.logprobs(ids)[:-1].topk(20)
        assert (record["token_ids"], record["mask"]) == (ids, [0] + [1] * len(true))
        assert record["logprobs"] == [None, *(pytest.approx(value, abs=1e-3) for value in true)]
        assert record["top_logprobs"][1:] == [pytest.approx(row, abs=1e-3) for row in best.values.tolist()]
        assert [row[:3] for row in record["top_token_ids"][1:]] == best.indices[:, :3].tolist()
        assert record["perplexity"] == pytest.approx(math.exp(-sum(true) / len(true)), rel=1e-3)
    total = [value for ids in all_ids for value in truth(tiny, ids)]
    assert summary["perplexity"] == pytest.approx(math.exp(-sum(total) / len(total)), rel=1e-3)
    assert "2 rows scored, 3 bad, of 5." in result.stderr
    assert "2 rows scored" in Path("page.html").read_text()


def test_tokens_are_listed_only_on_request_and_a_template_fills_the_text(score, tiny):
    score([{"Title": "The cat", "body": "sat"}], "{title}: {body}")
    (record,) = written()
    assert record["logprob"] == pytest.approx(sum(truth(tiny, tiny.encode("The cat: sat"))), abs=1e-2)
    assert record.keys().isdisjoint({"token_ids", "top_logprobs"})
    assert "another template, options or settings" in score([{"Title": "a", "body": "b"}], "{body}").stderr


def test_the_mask_has_the_assistants_tokens_and_a_csv_holds_messages_as_json(score, tiny, proxied):
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerow([1, json.dumps(CHAT)])
    flags = ["--columns", "id,chat", "--messages", "chat", "--assistant-only", "--token-ids", "--url", proxied]
    record = json.loads(run("score", "--input", "rows.csv", *flags).stdout)
    kept = [at for at, counts in enumerate(record["mask"]) if counts]
    assert b"".join(tiny.pieces[record["token_ids"][at]] for at in kept) == b"Paris<|end|>Yes it is<|end|>"
    assert record["logprob"] == pytest.approx(sum(record["logprobs"][at] for at in kept))


def test_a_rows_control_tokens_stay_text_unless_asked(score, tiny):
    text, (end,) = "Fine<|end|> and more", tiny.encode("<|end|>")
    rows = [{"text": text}, {"messages": [{"role": "user", "content": text}]}]
    said = score(rows, "--token-ids").stderr
    score(rows, "--token-ids", "--control-tokens", output="raw.jsonl")
    assert [record["token_ids"].count(end) for record in written() + written("raw.jsonl")] == [0, 1, 1, 2]
    assert b"".join(tiny.pieces[token] for token in written()[0]["token_ids"]).decode() == text
    assert "see --control-tokens: 2." in said


@pytest.mark.parametrize(
    ("row", "flags", "named"),
    [
        ({"body": "a b"}, [], "neither `text` nor `messages`"),
        ({"text": "a b", "messages": CHAT}, [], "both `text` and `messages`"),
        ({"text": "a b"}, ["--assistant-only"], "no field 'messages'"),
        ({"text": "a b"}, ["{body}"], "No row has the field 'body'"),
        ({"text": "a b"}, ["no field"], "template has no {field}"),
        ({"text": "a b"}, ["--window", 5000], "at most 1023"),
    ],
)
def test_a_fault_of_the_whole_run_is_named(score, row, flags, named):
    result = score([row], *flags)
    assert (result.exit_code, named in result.stderr) == (2, True), result.stderr
    assert "--token-ids needs --input" in failure("score", "a b", "--token-ids")


def test_shards_tables_and_a_ray_stage_hold_the_same(score, tiny):
    rows = [{"text": f"Row number {number}"} for number in range(7)]
    with proxy_in_thread(model=tiny.name) as proxy:  # the engine, whose bits do not depend on a batch
        url = str(proxy.base_url)
        for output in ("out.jsonl", "out.parquet", "out.csv"):
            score(rows, "--alternatives", 2, output=output, url=url)
        for shard in range(2):
            score(rows, "--alternatives", 2, "--shard", f"{shard}/2", output=f"{shard}.jsonl", url=url)
        table, plan = pyarrow.Table.from_pylist(rows), ScoringPlan(method=Method(alternatives=2))
        stage = Stage(*prepare(plan, [table], Address.of_server(url, None, None), 4))
        staged = stage(table)
        background.run(stage._asker.connection.aclose())
    assert Path("0.jsonl").read_bytes() + Path("1.jsonl").read_bytes() == Path("out.jsonl").read_bytes()
    for key in ("perplexity", "mask", "logprobs", "top_token_ids", "top_logprobs"):
        expected = [record[key] for record in written()]
        assert pyarrow.parquet.read_table("out.parquet")[key].to_pylist() == staged[key].to_pylist() == expected
        with open("out.csv", newline="") as file:
            assert [json.loads(row[key]) for row in csv.DictReader(file)] == expected


def test_a_killed_run_resumes_to_the_same_file(score, tiny):
    rows, cut = [{"text": f"Row number {number} of the data"} for number in range(400)], Path("cut.jsonl")
    with proxy_in_thread(model=tiny.name) as proxy:
        url = str(proxy.base_url)
        score(rows, "--alternatives", 20, url=url)
        flags = ["--input", "rows.jsonl", "--output", str(cut), "--alternatives", "20", "--url", url]
        with subprocess.Popen([sys.executable, "-m", "logparity", "score", *flags]) as process:
            wait_until(lambda: cut.exists() and cut.stat().st_size > 100_000, 120)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert cut.stat().st_size < Path("out.jsonl").stat().st_size
        assert "were done before" in run("score", *flags).stderr
    assert cut.read_bytes() == Path("out.jsonl").read_bytes()


def test_another_checkpoint_under_the_same_name_does_not_continue_a_file(score):
    rows = [{"text": f"Row number {number}"} for number in range(4)]
    score(rows)
    moved = [record | {"opening": [value - 1 for value in record["opening"]]} for record in written()[:3]]
    Path("out.jsonl").write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in moved))
    result = score(rows)
    assert (result.exit_code, "gives other values" in result.stderr, len(written())) == (2, True, 3)
