"""Every row of a file ends as a result or a named error."""

import csv
import gzip
import io
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from logparity._files.dialects import Header, TextFormat
from logparity._files.tables import TextRows
from tests.labelling.running import FILES, texts, written

CLEAN = 'id,text\n1,Good café\n2,"Bad, very\nbad"\n'
TEXTS = ["Good café", "Bad, very\nbad"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-32")),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        'sep=;\nid;text\n1;Good café\n;\n\n2;"Bad, very\nbad"',
        'Reviews of 2024\n\n ID \t TEXT \t\n1\tGood café\t\n2\t"Bad, very\nbad"\t\n',
        'Price (EUR, net)|text\n3,5|Good café\n4,5|"Bad, very\nbad"\n',
        '\ufeff{"Text": "Good café"}\r\n\r\n{"Text": "Bad, very\\nbad"}',
    ],
)
def test_files_as_people_save_them(label, server, content):
    assert label(content).exit_code == 0
    assert sorted(server.prompts) == sorted(TEXTS)


def test_a_csv_is_read_where_the_detector_is_not_installed(label, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "clevercsv.detect", None)
    assert label('id;text\n1;Good café\n2;"Bad, very\nbad"\n').exit_code == 0
    assert sorted(server.prompts) == sorted(TEXTS)
    assert "Say which with --delimiter" in label("a;text;b,text,c\n1;2;3\n", output="other.jsonl").stderr


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("one.csv", 'text\nGood, cheap\nBad\n"A; b"\n""\n', ["Good, cheap", "Bad", "A; b", None]),
        ("one.tsv", "text\nGood, cheap\n", ["Good, cheap"]),
        ("short.csv", "text\n1,Good\n2,Bad\n", [None, None]),
        ("path.csv", 'id,text\n1,"C:\\dir\\"\n2,x\n', ["C:\\dir\\", "x"]),
        ("prose.csv", 'id,text\n1,"Hello\nYes, fine"\n', ["Hello\nYes, fine"]),
        ("joined.csv", "id,text\n1,a\n\ufeffid,text\nID,Text\n", ["a", None, "Text"]),
        ("nul.tsv", "id\ttext\n1\ta\0b\n", ["a\0b"]),
        ("array.json", '[\n{"text": "a"},\n{"text": "b", "n": NaN}, 3\n]', ["a", "b", None]),
        ("twice.jsonl", '{"text": "a", "text": "b"}\n{"text": "c", "text": "c"}\n', [None, "c"]),
        ("deep.jsonl", '{"text": %s}\n{"text": "a"}\n' % ("[" * 5000), [None, "a"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_dialects_and_odd_rows(label, name, content, expected):
    assert label(content, name=name).exit_code == (None in expected)
    assert texts() == expected


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("rows.csv", "", "empty"),
        ("rows.csv", "id,review\n1,x\n", "no header with 'text'"),
        ("rows.csv", "text,text\n1,2\n", "twice"),
        ("rows.csv", b"caf\xe9,text\n1,2\n", "line 1: it is not UTF-8"),
        ("rows.csv", 'text\n"open\nb\nc\n', "line 2: a quote"),
        ("rows.csv", 'id,text\n1,"Best\n2,cold\n3,was 12"\n', "line 2: a quote opens here and closes on line 4"),
        ("rows.json", '[\n{"text": "a"},\n]', "line 3"),
        ("rows.jsonl", '{"review": "a"}\n', "No row has the field 'text'"),
        ("rows.csv", b"PK\x03\x04", "spreadsheet"),
        ("rows.csv.gz", gzip.compress(CLEAN.encode() * 50, mtime=0)[:-9], "Cannot read rows.csv.gz"),
        ("rows.parquet", b"PAR1 and no more", "Cannot read rows.parquet as Parquet"),
    ],
)
def test_a_fault_of_the_whole_file_is_named_before_any_work(label, server, name, content, named):
    result = label(content, name=name)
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
def test_a_bad_row_is_reported_and_the_rest_go_on(label, name, content, first):
    result = label(content % (b"x" * 2000), name=name)
    assert result.exit_code == 1
    assert [(record["line"], "error" in record) for record in written()] == [(first + i, 0 < i < 6) for i in range(7)]
    assert all(f"line {first + i}:" in result.output for i in range(1, 6))
    assert "2 rows labelled, 5 bad, of 7." in result.output


def test_what_is_left_out_is_counted(label):
    said = label('A title\n\nid,text\n1,a\n,\n2,"b\nc"\n').stderr
    assert (
        "above the header: 2; blank rows left out: 1; rows that span several lines, the first from line 6: 1." in said
    )


def test_a_row_that_equals_the_header_is_a_row(label):
    assert label((FILES / "header_word.csv").read_bytes(), template="{word}").exit_code == 0
    assert texts(field="word") == ["apple", "Word", "pear"]


def test_a_stray_quote_merges_no_rows_unless_asked(label):
    content = (FILES / "quote_swallow.tsv").read_bytes()
    refused = label(content, name="rows.tsv")
    assert (refused.exit_code, "--quoting none" in refused.output) == (2, True)
    assert label(content, "--quoting", "none", name="rows.tsv").exit_code == 0
    assert texts() == ['"Best pizza in town', "cold soup", 'pizza was 12"', "fine"]
    assert label(content, "--quoting", "double", name="rows.tsv", output="two").exit_code == 0
    assert len(texts("two")) == 2


def test_json_as_python_writes_it(label):
    result = label((FILES / "python_json.jsonl").read_bytes() + b'{"text": "hi", "n": -Infinity}', name="rows.jsonl")
    long_id, nan, cut, infinite = written()
    assert long_id["row"]["id"] == 123456789012345678901234567890
    assert (nan["row"]["score"], infinite["row"]["n"], texts()) == (None, "-Infinity", ["hi", "hi", None, "hi"])
    assert (result.exit_code, "half of a character" in cut["error"]) == (1, True)


@pytest.mark.parametrize(
    ("quoting", "content", "expected"),
    [
        ("none", 'id\ttext\n1\t"Best" pizza\n2\t"Fine"\n', ['"Best" pizza', '"Fine"']),
        ("none", 'id\ttext\n1\t"Best pizza\n2\tcold\n', ['"Best pizza', "cold"]),
        ("backslash", 'id,text\n1,"said \\"hi\\", left"\n2,C:\\dir\n', ['said "hi", left', "C:\\dir"]),
    ],
)
def test_other_quoting_is_never_guessed_and_the_flag_is_named(label, quoting, content, expected):
    assert label(content, "--quoting", quoting).exit_code == 0
    assert texts() == expected
    stored = Path("out.jsonl").read_bytes()
    for output in ("out.jsonl", "other.jsonl"):
        result = label(content, output=output)
        assert (result.exit_code > 0, f"--quoting {quoting}" in result.output) == (True, True), result.output
    assert Path("out.jsonl").read_bytes() == stored


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('1,Good café\n2,"Bad, very\nbad"\n', "id, text"),
        ('\ufeff\n1;Good café\r\n2;"Bad, very\r\nbad"', "id,text"),
        ('Good café\n"Bad, very\nbad"\n', "text"),
        ('1,Good café,\n2,"Bad, very\nbad",\n', "id,text"),
    ],
)
def test_columns_can_be_named_for_a_file_without_a_header(label, content, columns):
    assert "name its columns with --columns" in label(content).stderr
    result = label(content, "--columns", columns)
    assert (result.exit_code, texts(), "header" in result.stderr) == (0, TEXTS, False)


def test_columns_that_do_not_fit_are_named(label):
    assert "does not have 3 columns" in label("1,a\n", "--columns", "id,text,more").stderr
    assert "none twice" in label("1,a\n", "--columns", "text,Text").stderr
    assert "line 1: it is a header" in label("id,text\n1,a\n", "--columns", "id,text").stderr


def test_a_delimiter_can_be_named(label):
    assert label("id:text\n1:a, b\n", "--delimiter", ":").exit_code == 0
    assert texts() == ["a, b"]


CELLS = st.text("ab ,;|\t\"'\\\né", min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    names=st.lists(st.sampled_from(["id", "a, b", "a;b", "x|y"]), unique=True, max_size=3),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    data=st.data(),
)
def test_what_a_csv_writer_wrote_is_read_back_or_named(tmp_path, names, delimiter, quoting, data):
    names = data.draw(st.permutations([*names, "text"]))
    rows = data.draw(st.lists(st.lists(CELLS, min_size=len(names), max_size=len(names)), max_size=5))
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([names, *rows])
    Path(tmp_path / "rows.csv").write_bytes(file.getvalue().encode())
    # Naming the quoting only settles the texts that could be several rows.
    found = list(TextRows(tmp_path / "rows.csv", "rows.csv", Header(["text"]), TextFormat(quoting="double")))
    for row, cells in zip(found, rows, strict=True):
        assert row.fields == dict(zip(names, cells, strict=True)) or (row.problem and len(names) == 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("one.csv", "```csv\ntext\nGood\nBad\n```\n"),
        ("one.csv", "Here it is:\n\n```\ntext\nGood\nBad\n```\n\nLet me know if you need more.\n"),
        ("two.csv", "~~~\nid,text\n1,Good\n2,Bad\n~~~\nSure, that is all.\n"),
        ("table.md", "| id | text |\n|---:|:-----|\n| 1 | Good |\n| 2 | Bad |\n"),
        ("table.md", "| text |\n| --- |\n| Good |\n| Bad |\n"),
        ("rows.jsonl", 'Rows:\n```jsonl\n{"text": "Good"}\n{"text": "Bad"}\n```\nDone.\n'),
        ("rows.txt", '```json\n[\n{"text": "Good"},\n{"text": "Bad"}\n]\n```\n'),
    ],
)
def test_what_was_pasted_around_a_table_is_left_out(label, name, content):
    assert (label(content, name=name).exit_code, texts()) == (0, ["Good", "Bad"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nGood\n```\n", ["Good", None]),
        ("Here it is:\n\ntext\nGood\nBad\n\nLet me know if you need more.\n", ["Good", "Bad", None]),
        ("text\nGood\n\nIt was not good at all.\n", ["Good", "It was not good at all."]),
        ('text\n"See:\n```json\n{}\n```"\n"```"\n', ["See:\n```json\n{}\n```", "```"]),
    ],
)
def test_a_line_that_may_be_no_row_is_named(label, content, expected):
    label(content)
    assert texts() == expected


def test_a_second_fenced_block_is_not_dropped(label):
    assert "line 5: a second fenced block" in label("```\ntext\nGood\n```\n```\nBad\n```\n").stderr


def test_a_fence_that_an_earlier_release_labelled_is_taken_out(label):
    label('a title\ntext\nGood\n"```"\n')
    assert (label("```\ntext\nGood\n```\n").exit_code, texts()) == (0, ["Good"])


def test_a_quoted_cell_keeps_its_white_space(label):
    label('id,text\n1,"    return ""x""\n"\n2,  plain  \n3, "\tafter a space"\n')
    assert texts() == ['    return "x"\n', "plain", "\tafter a space"]
