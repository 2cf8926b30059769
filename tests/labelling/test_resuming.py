"""However a run is stopped, the same command finishes its output."""

import csv
import gzip
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.labelling.running import A_OR_B, FILES, jsonl, save, texts, written

CLEAN = 'id,text\n1,Good café\n2,"Bad, very\nbad"\n'
OUT, REWRITE = Path("out.jsonl"), Path("out.jsonl.mending")


def test_another_runs_output_is_left_as_it_is(label, server):
    label(CLEAN)
    before, others = OUT.read_bytes(), (CLEAN.replace("Good", "Fine"), CLEAN.replace(" café", ""), "id,text\n")
    for result in (label(CLEAN, "-o", "c"), label(CLEAN, template="{text}!"), *map(label, others)):
        assert (result.exit_code, OUT.read_bytes()) == (2, before)
    server.model = "another"
    assert (label(CLEAN + "3,more\n").exit_code, OUT.read_bytes()) == (2, before)
    OUT.write_text("my notes")
    assert (label(CLEAN).exit_code, OUT.read_text()) == (2, "my notes")


def test_a_line_cut_anywhere_is_written_again(label, server):
    label(CLEAN)
    whole = OUT.read_bytes()
    for length in (0, 3, 40, whole.index(b"\n") + 1, len(whole) - 1, len(whole)):
        OUT.write_bytes(whole[:length])
        server.prompts.clear()
        assert label(CLEAN).exit_code == 0
        assert (OUT.read_bytes(), len(server.prompts)) == (whole, 2 - whole[:length].count(b"\n"))


def test_naming_the_encoding_finishes_the_same_output(label, server):
    content = (FILES / "cp1252.csv").read_bytes() + b"3,last\n"
    assert "--encoding cp1252" in label(content).stderr
    result = label(content, "--encoding", "cp1252")
    assert (result.exit_code, texts(), server.prompts[2:]) == (0, ["plain", "café", "last"], ["café"])
    assert "3 rows labelled, 0 bad, of 3; 2 were done before." in result.stderr
    assert not REWRITE.exists()


@pytest.mark.parametrize(("row", "expected"), [('2,"x,\ny"\n', ["a", "x,\ny", "z"]), ("", ["a", "z"])])
def test_a_bad_row_can_be_corrected_or_removed(label, server, row, expected):
    label("id,text\n1,a\n2,x,y\n3,z\n")
    assert label(f"id,text\n1,a\n{row}3,z\n").exit_code == 0
    assert (texts(), sorted(server.prompts)) == (expected, sorted(expected))


@pytest.mark.parametrize(
    ("name", "flags", "asked"),
    [
        ("header_word.csv", ["{word}"], ["Word"]),
        ("python_json.jsonl", ["{text}"], ["hi"]),
        ("cp1252.csv", ["{text}", "--encoding", "cp1252"], ["café"]),
        ("quote_swallow.tsv", ["{text}", "--quoting", "none"], ['"Best pizza in town', "cold soup", 'pizza was 12"']),
        ("more.csv", ["{text}", "--input", FILES / "python_json.jsonl"], ["hi", "hi"]),
    ],
)
def test_the_first_releases_output_gains_what_it_lost(label, server, name, flags, asked):
    command, stored = [*flags, *A_OR_B, "--input", FILES / name], (FILES / name).with_suffix(".out").read_bytes()
    label.run(*command, "--output", "fresh")
    for length in (0, 30, stored.index(b"\n") + 1, len(stored) - 1, len(stored)):
        OUT.write_bytes(stored[:length])
        server.prompts.clear()
        assert label.run(*command, "--output", OUT).exit_code < 2
        assert OUT.read_bytes() == Path("fresh").read_bytes()
    assert sorted(server.prompts) == asked


def test_the_first_releases_jsonl_is_resumed_under_any_name(label):
    shutil.copy(FILES / "header_word.out", "out.csv")
    assert label.run("{word}", *A_OR_B, "--input", FILES / "header_word.csv", "--output", "out.csv").exit_code == 0
    assert texts("out.csv", "word") == ["apple", "Word", "pear"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [("qa.jsonl", ["Q: {q} A: ", "-o", "{a}", "-o", "{b}"]), ("paren.csv", ["{id} {Review (en)}", *A_OR_B])],
)
def test_results_for_unfilled_braces_are_not_taken_for_right_ones(label, name, flags):
    OUT.write_bytes(stored := (FILES / name).with_suffix(".out").read_bytes())
    result = label.run(*flags, "--input", FILES / name, "--output", OUT)
    assert (result.exit_code, "was left unfilled" in result.stderr, OUT.read_bytes()) == (2, True, stored)


def save_rows(name, rows):
    """In cp1252, so that `é` makes a bad row until the encoding is named."""
    if ".jsonl" in name:
        text = "".join(json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in rows)
    else:
        writer = csv.writer(file := io.StringIO(), delimiter="\t" if ".tsv" in name else ",")
        writer.writerows([("n", "text"), *(("n", row) for row in rows)])
        text = file.getvalue()
    save(name, gzip.compress(text.encode("cp1252")) if name.endswith(".gz") else text.encode("cp1252"))
    return ["--input", name]


KINDS = [".csv", ".tsv", ".jsonl", ".csv.gz"]
WORDS = ["same", "Text", "café", "", 'a "b", c', "two\nlines"]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    files=st.lists(
        st.tuples(st.sampled_from(KINDS), st.lists(st.sampled_from(WORDS), max_size=6)), min_size=1, max_size=3
    ),
    cuts=st.tuples(*[st.floats(0, 1)] * 3),
)
def test_every_row_comes_out_once_wherever_the_files_are_cut(label, files, cuts):
    """A kill leaves some first part of the file that was being written."""

    def cut(path, share):
        os.truncate(path, round(share * path.stat().st_size))

    inputs = [flag for at, (kind, rows) in enumerate(files) for flag in save_rows(f"{at}{kind}", rows)]
    command = ["{text}", *A_OR_B, *inputs, "--output", OUT]
    OUT.unlink(missing_ok=True)
    label.run(*command)
    first = OUT.read_bytes()
    cut(OUT, cuts[0])
    label.run(*command)
    assert OUT.read_bytes() == first

    cut(OUT, cuts[1])
    interrupted = OUT.read_bytes()
    label.run(*command, "--encoding", "cp1252")
    whole = OUT.read_bytes()
    assert texts() == [row or None for _, rows in files for row in rows]
    OUT.rename(REWRITE)
    cut(REWRITE, cuts[2])
    OUT.write_bytes(interrupted)
    label.run(*command, "--encoding", "cp1252")
    assert (OUT.read_bytes(), REWRITE.exists()) == (whole, False)


@pytest.mark.parametrize(("seed", "output"), [(0, "out.jsonl"), (1, "out.csv")])
def test_every_row_comes_out_once_after_real_kills(label, server, seed, output):
    chance = random.Random(seed)
    files = {f"{at}{kind}": chance.choices(WORDS, k=150) for at, kind in enumerate(KINDS)}
    command = ["{text}", *A_OR_B, *(flag for name, rows in files.items() for flag in save_rows(name, rows))]

    def killed(*flags):
        fatal = len(server.prompts) + chance.randrange(1, 90)

        async def kill(_):
            if len(server.prompts) == fatal:
                process.kill()

        server.before = kill
        arguments = [sys.executable, "-m", "logparity", "choose", "--url", server.url, "--output", output]
        with subprocess.Popen([*arguments, *command, *flags], stderr=subprocess.DEVNULL) as process:
            status = process.wait()
        server.before = None
        return status == -signal.SIGKILL

    named = ["--encoding", "cp1252"]
    assert [killed(), killed(), killed(), killed(*named), killed(*named)] == [True] * 5
    label.run(*command, *named, "--output", output)
    label.run(*command, *named, "--output", f"whole-{output}")
    assert Path(output).read_bytes() == Path(f"whole-{output}").read_bytes()
    journal = output if output.endswith(".jsonl") else f"{output}.journal"
    assert texts(journal) == [row or None for rows in files.values() for row in rows]


def test_two_runs_cannot_write_one_file(label, server):
    import fcntl

    with OUT.open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run is writing" in label(CLEAN).stderr


def test_an_input_that_grows_during_the_run_is_noticed(label, server):
    async def grow(_):
        server.before = None
        with open("rows.jsonl", "a") as file:  # noqa: ASYNC230
            file.write(jsonl([{"text": "late"}]))

    server.before = grow
    result = label(jsonl([{"text": "x" * 900}] * 100), "--concurrency", 1, name="rows.jsonl")
    assert (result.exit_code, "input changed" in result.stderr, len(written())) == (2, True, 101)
