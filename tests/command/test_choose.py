import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from logparity._cli import app
from logparity._labelling import asking
from tests.support.instant_choices import InstantChoices
from tests.support.serving import in_thread, wait_until

TEMPLATE = 'Review: {text}\nAnswer as {"mood": '
CLEAN = 'id,text\n1,Good café\n2,"Bad, very\nbad"\n'
PROMPTS = [TEMPLATE.replace("{text}", text) for text in ("Good café", "Bad, very\nbad")]


@pytest.fixture
def server():
    instant = InstantChoices()
    with in_thread(instant) as instant.url:
        yield instant


@pytest.fixture
def label(server, tmp_path):
    def invoke(content, *options, name="rows.csv", template=TEMPLATE):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        files = ["--input", str(tmp_path / name), "--output", str(tmp_path / "out.jsonl")]
        result = CliRunner().invoke(
            app, ["choose", template, "-o", "a", "-o", "b", "--url", server.url, *files, *options]
        )
        assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
        return result

    return invoke


def written(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        'sep=;\nid;text\n1;Good café\n;\n\n2;"Bad, very\nbad"',
        'Reviews of 2024\n\n ID \t TEXT \t\n1\tGood café\t\n2\t"Bad, very\nbad"\t\n',
        '\ufeff{"Text": "Good café"}\r\n\r\n{"Text": "Bad, very\\nbad"}',
    ],
)
def test_files_as_people_save_them(label, server, content):
    assert label(content).exit_code == 0
    assert sorted(server.prompts) == sorted(PROMPTS)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", "empty"),
        ("id,review\n1,x\n", "no header with 'text'"),
        ("text,text\n1,2\n", "twice"),
        ('text\n"open\nb\nc\n', "line 2: a quote"),
        ('[\n{"text": "a"}\n]', "one JSON document"),
        (b"PK\x03\x04", "spreadsheet"),
    ],
)
def test_a_fault_of_the_whole_file_is_named_before_any_work(label, server, content, named):
    result = label(content, name="rows.json" if content[:1] == "[" else "rows.csv")
    assert (result.exit_code, named in result.output, server.prompts) == (2, True, []), result.output


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        (
            "rows.jsonl",
            b'{"text": "a"}\n{"text": \n[1]\n{"other": 1}\n{"text": "caf\xe9"}\n{"text": "%s"}\n{"text": "z"}',
            1,
        ),
        ("rows.csv", b"id,text\n1,a\n2,x,y\n3\n4,\n5,caf\xe9\n6,%s\n7,z", 2),
    ],
)
def test_a_bad_row_is_reported_and_the_rest_go_on(label, tmp_path, name, content, first):
    result = label(content % (b"x" * 2000), name=name)
    records = written(tmp_path)
    assert result.exit_code == 1
    assert [(record["line"], "error" in record) for record in records] == [(first + i, 0 < i < 6) for i in range(7)]
    assert all(f"line {first + i}:" in result.output for i in range(1, 6))


def test_a_passing_failure_is_retried_and_a_lasting_one_stops_the_run(label, server, tmp_path, monkeypatch):
    monkeypatch.setattr(asking, "_PAUSES", (0, 0))
    server.failures = [503] * 10
    assert (label(CLEAN).exit_code, written(tmp_path)) == (2, [])
    server.failures = [503, 429]
    assert label(CLEAN).exit_code == 0
    assert ["choice" in record for record in written(tmp_path)] == [True, True]


def test_another_runs_output_is_left_as_it_is(label, tmp_path):
    label(CLEAN)
    before = (tmp_path / "out.jsonl").read_bytes()
    for result in (label(CLEAN, "-o", "c"), label(CLEAN, template="{text}!"), label(CLEAN.replace("Good", "Fine"))):
        assert (result.exit_code, (tmp_path / "out.jsonl").read_bytes()) == (2, before)
    (tmp_path / "out.jsonl").write_text("my notes")
    assert (label(CLEAN).exit_code, (tmp_path / "out.jsonl").read_text()) == (2, "my notes")


def test_a_line_cut_anywhere_is_written_again(label, server, tmp_path):
    label(CLEAN)
    whole = (tmp_path / "out.jsonl").read_bytes()
    for length in (0, 3, 40, whole.index(b"\n") + 1, len(whole) - 1, len(whole)):
        (tmp_path / "out.jsonl").write_bytes(whole[:length])
        server.prompts.clear()
        assert label(CLEAN).exit_code == 0
        assert ((tmp_path / "out.jsonl").read_bytes(), len(server.prompts)) == (whole, 2 - whole[:length].count(b"\n"))


def test_a_killed_run_resumes_to_the_same_file(server, tmp_path):
    (tmp_path / "rows.csv").write_text("text\n" + "".join(f"row {number}\n" for number in range(600)))

    def start(name):
        options = ["-o", "a", "-o", "b", "--url", server.url, "--input", "rows.csv", "--output", name]
        return subprocess.Popen([sys.executable, "-m", "logparity", "choose", "{text}", *options], cwd=tmp_path)

    with start("killed") as process:
        wait_until(lambda: len(server.prompts) > 200)
        process.kill()
    assert 0 < (tmp_path / "killed").read_bytes().count(b"\n") < 600
    assert (start("killed").wait(), start("whole").wait()) == (0, 0)
    assert (tmp_path / "killed").read_bytes() == (tmp_path / "whole").read_bytes()


def test_one_prompt_prints_a_table_in_which_text_stays_text(server):
    result = CliRunner().invoke(app, ["choose", "Hi", "-o", "[bold]a", "-o", "\x1b[2Jb", "--url", server.url])
    assert all(part in result.output for part in ("[bold]a", "\\x1b[2Jb", "1.0000", "█"))
    assert "\x1b" not in result.output
