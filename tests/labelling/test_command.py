"""Flags, templates and inputs."""

import gzip
import json
import os
import threading
from pathlib import Path

import pytest
from xopen import xopen

from tests.labelling.running import A_OR_B, FILES, jsonl, save, texts, written


def test_options_are_filled_from_the_row(label, server):
    content = (FILES / "qa.jsonl").read_bytes()
    assert label(content, name="qa.jsonl", template="Q: {q} A: ", options=("-o", "{a}", "-o", "{b}")).exit_code == 0
    assert sorted(body["options"] for body in server.bodies) == [["Oslo", "Rome"], ["Paris", "Rome"]]
    assert [list(record["probabilities"]) for record in written()] == [["Paris", "Rome"], ["Oslo", "Rome"]]


CONVERSATION = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [{"type": "text", "text": "Yo"}]}]


def test_messages_come_from_the_row_and_stay_text(label, server):
    rows = jsonl(
        [{"chat": CONVERSATION}, {"chat": json.dumps(CONVERSATION)}, {"chat": [{"content": "Hi"}]}, {"chat": 3}]
    )
    result = label(rows, "--messages", "chat", "--system", "Judge.", name="rows.jsonl", template="Polite?")
    assert (result.exit_code, server.bodies[0], ["error" in one for one in written()]) == (
        1,
        server.bodies[1],
        [False, False, True, True],
    )
    assert [message["content"] for message in server.bodies[0]["messages"]] == ["Judge.", "Hi", "Yo", "Polite?"]
    assert server.bodies[0]["literal"] == {"messages[1]": [[0, 2]], "messages[2]": [[0, 2]]}

    Path("out.jsonl").unlink()
    turns = "[{role: system, content: Judge.}, {role: user, content: 'Polite?'}]"
    assert (
        label.task(f"messages: {turns}\nmessages_from: chat\noptions: [a, b]", [{"chat": CONVERSATION}]).exit_code == 0
    )
    assert server.bodies[-1] == server.bodies[0]
    assert label.run(*A_OR_B, "--messages", "chat", "--input", "rows.jsonl").exit_code == 0
    assert [message["content"] for message in server.bodies[-1]["messages"]] == ["Hi", "Yo"]


def test_any_name_of_the_header_is_a_field_everywhere(label, server):
    flags = ["--system", "{Q1: why?}", "--normalize", "unconditional", "--baseline-prompt", "{id}:"]
    assert label((FILES / "paren.csv").read_bytes(), *flags, template="{id} {Review (en)}").exit_code == 0
    (body,) = server.bodies
    assert [message["content"] for message in body["messages"]] == ["because", "1 good"]
    assert body["baseline_prompt"] == "1:"


def test_braces_that_name_no_field_stay_text_and_are_pointed_out(label, server):
    options = ["\\boxed{A}", '{"a": {"b": 1}}']
    template = '{text} {{x}} {Text (en)} {"mood": '
    result = label("text\n{text}\n", template=template, options=("-o", options[0], "-o", options[1]))
    assert (server.prompts, server.bodies[0]["options"]) == (['{text} {x} {Text (en)} {"mood": '], options)
    assert all(f"{name} names no field" in result.stderr for name in ("{A}", "{Text (en)}"))


def test_several_files_patterns_and_packings(label):
    Path("parts").mkdir()
    save("parts/0.csv", "")
    save("parts/1.csv.gz", gzip.compress(b"text\na\n") + gzip.compress(b"b\n"))
    with xopen("parts/2.jsonl.zst", "wt", threads=0) as file:
        file.write(jsonl([{"text": "c"}]))
    save("last[1].tsv", "id\ttext\n1\td\n")
    result = label.run("{text}", *A_OR_B, "--input", "parts/*", "--input", "last[1].tsv", "--output", "out.jsonl")
    assert (result.exit_code, texts()) == (0, ["a", "b", "c", "d"])
    assert [(record["input"], record["line"]) for record in written()] == [
        ("parts/1.csv.gz", 2),
        ("parts/1.csv.gz", 3),
        ("parts/2.jsonl.zst", 1),
        ("last[1].tsv", 2),
    ]


@pytest.mark.parametrize("content", [b"text\na\nb\n", gzip.compress(b'{"text": "a"}\n{"text": "b"}\n', mtime=0)])
def test_standard_input_and_output(label, content):
    result = label.run("{text}", *A_OR_B, "--input", "-", input=content)
    assert [json.loads(line)["row"] for line in result.stdout.splitlines()] == [{"text": "a"}, {"text": "b"}]


def test_a_named_pipe(label):
    os.mkfifo("pipe")
    threading.Thread(target=save, args=("pipe", "text\na\n"), daemon=True).start()
    assert label.run("{text}", *A_OR_B, "--input", "pipe", "--output", "out.jsonl").exit_code == 0
    assert texts() == ["a"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--input", "*.jsonl"], "takes in out.jsonl"),
        (["--input", "**/*.jsonl"], "takes in out.jsonl"),
        (["--input", "./rows.csv"], "twice"),
        (["--input", "*.tsv"], "No file matches"),
        (["--input", "."], "not a file"),
        (["--shard", "3/3"], "0/3, 1/3 and 2/3"),
        (["--shard", "1"], "I/N"),
        (["-o", "a"], "listed twice"),
        (["--delimiter", "ab"], "one character"),
        (["--encoding", "nonesuch"], "nonesuch"),
        (["--task", "task.yaml"], "cannot be given with --task"),
        (["--json", "rows.csv"], "takes in rows.csv"),
        (["--output", "no/out.jsonl"], "Cannot write"),
        (["--url", "localhost"], "must look like"),
    ],
)
def test_a_wrong_flag_is_named_before_any_work(label, server, flags, named):
    result = label("text\na\n", *flags)
    assert (result.exit_code, named in result.output, server.prompts) == (2, True, []), result.output


def test_a_flag_that_would_do_nothing_is_refused(label):
    assert "--shard needs --input" in label.run("Hi", *A_OR_B, "--shard", "0/2").stderr
    assert "--system cannot be given with --task" in label.task("", [], "--system", "Judge.").stderr


@pytest.mark.parametrize("shards", [3, 11])
def test_shards_in_order_are_the_whole(label, server, shards):
    content = "id,text\n" + "".join(f"{number},{'row' * (number % 4)}\n" for number in range(10))
    label(content)
    asked = len(server.prompts)
    for shard in range(shards):
        label(content, "--shard", f"{shard}/{shards}", output=f"{shard}.jsonl")
    assert b"".join(Path(f"{shard}.jsonl").read_bytes() for shard in range(shards)) == Path("out.jsonl").read_bytes()
    assert len(server.prompts) == 2 * asked


def test_one_prompt_prints_a_table_in_which_text_stays_text(label):
    result = label.run("Hi {there}", "-o", "[bold]a", "-o", "\x1b[2Jb")
    assert all(part in result.output for part in ("[bold]a", "\\x1b[2Jb", "100.0%", "█", 'It expects " the" 60.7%'))
    assert "\x1b" not in result.output
