"""A rerun never mixes two models, and never loses what the user has."""

import asyncio
import json
import os
import stat
from pathlib import Path

import pyarrow.parquet
import pytest

from logparity._datasets import run_watch
from tests.labelling.running import A_OR_B, jsonl, save, texts, written
from tests.support.serving import free_port

ROWS = "text,truth\none,a\ntwo,b\nthree,a\n"
OUT = Path("out.jsonl")
NO_PROXY = ("--url", f"http://127.0.0.1:{free_port()}")


def cut_to(lines, path=OUT):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:lines]))


@pytest.mark.parametrize("kept", [1, 3], ids=["interrupted", "finished"])
@pytest.mark.parametrize("change", [{"model": "another"}, {"shift": 0.5}], ids=["name", "checkpoint"])
def test_another_model_is_refused(label, server, kept, change):
    label(ROWS)
    cut_to(kept)
    before = OUT.read_bytes()
    vars(server).update(change)
    result = label(ROWS, "--answer", "truth")
    assert (result.exit_code, "labelled by 'instant'" in result.stderr, OUT.read_bytes()) == (2, True, before)
    assert "Accuracy" not in result.stderr


def test_a_servers_noise_is_no_other_model(label, server):
    label(ROWS)
    cut_to(2)
    server.shift = 0.08
    assert label(ROWS).exit_code == 0


def test_a_finished_run_is_summed_up_without_a_proxy_under_its_own_models_name(label):
    label(ROWS)
    result = label(ROWS, *NO_PROXY, "--answer", "truth", "--json", "summary.json", "--html", "page.html")
    assert (result.exit_code, "was not held against" in result.stderr) == (0, True)
    assert json.loads(Path("summary.json").read_text())["model"] == "instant"
    assert all("Model: instant" in shown for shown in (result.stderr, Path("page.html").read_text()))
    assert label(ROWS, *NO_PROXY, "--model", "another").exit_code == 2


def test_shards_of_two_checkpoints_are_not_summed_up_as_one(label, server):
    content = "text\n" + "".join(f"row {number}\n" for number in range(90))
    for shard, server.shift in enumerate((0, 2, 0)):
        label(content, "--shard", f"{shard}/3", output=f"{shard}")
    OUT.write_bytes(b"".join(Path(f"{shard}").read_bytes() for shard in range(3)))
    assert "other values" in label(content).stderr


@pytest.mark.parametrize(("seconds", "fewest_kept"), [(0, 15), (1000, 0)], ids=["on the way", "at the end"])
def test_a_checkpoint_that_is_loaded_during_a_run_leaves_no_row(label, server, monkeypatch, seconds, fewest_kept):
    async def load_another(body):
        server.shift += 2 * (body["prompt"] == "row 30")

    monkeypatch.setattr(run_watch, "SECONDS_BETWEEN_CHECKS", seconds)
    server.before = load_another
    result = label("text\n" + "".join(f"row {number}\n" for number in range(60)), "--concurrency", 1)
    assert (result.exit_code, "changed during the run" in result.stderr) == (2, True)
    assert all(record["logprobs"]["a"] == -len(record["row"]["text"]) for record in written())
    assert len(written()) >= fewest_kept


def edit(path):
    if path.suffix == ".parquet":
        table = pyarrow.parquet.read_table(path)
        pyarrow.parquet.write_table(table.append_column("note", [["mine"] * len(table)]), path)
    else:
        path.write_bytes(path.read_bytes().replace(b'"one"', b'"one, checked"'))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_export_that_was_edited_is_left_as_it_is(label, name):
    label(ROWS, output=name)
    edit(output := Path(name))
    edited = output.read_bytes()
    again = label(ROWS, "--html", "page.html", output=name)
    assert (again.exit_code, "has been changed" in again.stderr, output.read_bytes()) == (0, True, edited)
    longer = label(ROWS + "four,b\n", output=name)
    assert (longer.exit_code, "move out." in longer.stderr, output.read_bytes()) == (2, True, edited)
    output.rename("mine")
    assert (label(ROWS + "four,b\n", output=name).exit_code, output.exists()) == (0, True)


def test_an_export_that_is_edited_during_a_run_is_left_as_it_is(label, server):
    async def meanwhile(_):
        save("out.csv", "mine")

    label(ROWS, output="out.csv")
    server.before = meanwhile
    assert (label(ROWS + "four,b\n", output="out.csv").exit_code, Path("out.csv").read_text()) == (2, "mine")


@pytest.mark.parametrize("content", ['{"version":"1.0","model":{}}', '{"version":1,"task":"0123456789ab","line":2'])
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.jsonl.mending"])
def test_another_programs_file_is_never_emptied(label, content, name):
    save(name, content)
    assert (label(ROWS, output=name.removesuffix(".mending")).exit_code, Path(name).read_text()) == (2, content)


def test_a_summary_is_not_taken_for_a_line_that_was_cut_short(label):
    label(ROWS, "--json", "summary.json")
    save("summary.json", content := Path("summary.json").read_text().strip())
    assert (label(ROWS, output="summary.json").exit_code, Path("summary.json").read_text()) == (2, content)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_rewriting_keeps_permissions_and_links(label, server, name):
    modes = set()

    def note_modes():
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in Path().rglob("*") if "out." in path.name)

    Path("elsewhere").mkdir()
    (target := Path("elsewhere", name)).touch(0o600)
    os.symlink(target, name)
    label(ROWS, output=name)
    server.before = lambda _: asyncio.to_thread(note_modes)
    assert label(ROWS + "four,b\n", "--answer", "truth", output=name).exit_code == 0
    assert (Path(name).is_symlink(), "four" in target.read_text()) == (True, True)
    assert modes | {stat.S_IMODE(target.stat().st_mode)} == {0o600}


def test_a_row_that_the_servers_limit_refused_is_asked_again(label, server):
    content = f"text\none\n{'x' * 2000}\n{'y' * 9000}\n"
    label(content)
    before = OUT.stat().st_ino
    assert (label(content).exit_code, OUT.stat().st_ino) == (1, before)
    server.context = 3000
    assert (label(content).exit_code, texts()) == (1, ["one", "x" * 2000, None])


def test_an_interrupted_rewriting_keeps_its_work_past_a_bad_row(label, server):
    content = f"text\n{'x' * 2000}\n{'y' * 9000}\none\ntwo\nthree\n"
    label(content)
    cut_to(2)
    server.context, server.failures = 3000, []
    label(content, output="whole.jsonl")
    Path("out.jsonl.mending").write_bytes(Path("whole.jsonl").read_bytes())
    cut_to(4, Path("out.jsonl.mending"))
    server.prompts.clear()
    label(content)
    assert (server.prompts, OUT.read_bytes()) == (["three"], Path("whole.jsonl").read_bytes())


def test_a_known_answer_can_be_corrected(label, server):
    label(ROWS, "--answer", "truth")
    server.prompts.clear()
    assert label(ROWS.replace("two,b", "two,a"), "--answer", "truth").exit_code == 0
    assert ([record["answer"] for record in written()], written()[1]["row"]["truth"]) == (["a"] * 3, "a")
    assert server.prompts == []


def test_indexes_from_one_give_no_accuracy_until_that_is_said(label, server):
    content = "text,truth\none,1\ntwo,2\n"
    refused = label(content, "--answer-index", "truth")
    assert (refused.exit_code, "--first-index 1" in refused.stderr, server.prompts) == (2, True, [])
    assert label(content, "--answer-index", "truth", "--first-index", 1).exit_code == 0
    assert [record["answer"] for record in written()] == ["a", "b"]
    unclear = ("text,truth\nx,1\n", "--answer-index", "truth")
    assert [label(*unclear, *flags, output="2").exit_code for flags in ((), ("--first-index", 0))] == [2, 0]


ODD_TAGS = ["[/INST]", "[gMASK]", "]~b]", "[e~[", "]~!b[", "[|user|]", "◁think▷", "\u3008|EOS|\u3009"]


@pytest.mark.parametrize(
    ("options", "rows", "again"),
    [
        (("-o", "1", "-o", "10"), ["one", "two"], ["one", "two"]),
        ((*A_OR_B, "--terminator", '"'), ["one"], ["one"]),
        (A_OR_B, ["one", "a <|im_end|> b"], ["a <|im_end|> b"]),
        (A_OR_B, ["[1]", *ODD_TAGS], sorted(ODD_TAGS)),
    ],
    ids=["overlap", "terminator", "control token", "other families"],
)
def test_what_an_earlier_release_miscounted_is_labelled_again(label, server, options, rows, again):
    content = jsonl({"text": row} for row in rows)
    label(content, name="rows.jsonl", options=options)
    whole = OUT.read_bytes()
    save(OUT, jsonl({key: value for key, value in record.items() if key != "mass"} for record in written()))
    assert "Warning: An earlier release" in label(content, *NO_PROXY, name="rows.jsonl", options=options).stderr
    server.prompts.clear()
    label(content, name="rows.jsonl", options=options)
    assert (OUT.read_bytes(), sorted(server.prompts)) == (whole, again)
