"""Parquet in, and CSV, Parquet or packed JSONL out."""

import csv
import datetime
import decimal
import gzip
import io
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from logparity._datasets import parquet
from tests.labelling.running import A_OR_B, jsonl, written


def as_parquet(columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_parquet_keeps_its_values(label):
    columns = {
        "text": ["a", None],
        "id": pyarrow.array([2**64 - 1, 1], pyarrow.uint64()),
        "score": [float("nan"), 0.5],
        "at": pyarrow.array([1, None], pyarrow.timestamp("ns")),
        "price": [decimal.Decimal("1.10"), None],
        "meta": [{"day": datetime.date(2024, 1, 2), "raw": b"\xff", "tags": ["x"]}, None],
        "counts": pyarrow.array([[("k", 1)], None], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    }
    result = label(as_parquet(columns), name="rows.parquet")
    assert "rows.parquet, row 2: its field 'text' is empty" in result.stderr
    assert written()[0]["row"] == {
        "text": "a",
        "id": 2**64 - 1,
        "score": None,
        "at": "1970-01-01 00:00:00.000000001",
        "price": "1.10",
        "meta": {"day": "2024-01-02", "raw": "/w==", "tags": ["x"]},
        "counts": {"k": 1},
    }
    assert "2 were done before" in label(as_parquet(columns), name="rows.parquet").stderr


def test_parquet_output_holds_every_value(label, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP", 1)  # so that a type changes from one batch to the next
    rows = [
        {"text": "a", "n": 1, "long": 10**30, "exact": 2**60 + 1, "mixed": 1, "tags": [], "empty": {}},
        {"text": "b", "n": 1.5, "exact": 0.5, "mixed": "x", "tags": ["y"]},
    ]
    assert label(jsonl(rows) + "{\n", name="rows.jsonl", output="out.parquet").exit_code == 1
    first, second, bad = pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert first["row"] == rows[0] | {"long": str(10**30), "exact": str(2**60 + 1), "mixed": "1", "empty": "{}"}
    assert second["row"] == rows[1] | {"long": None, "exact": "0.5", "empty": None}
    assert (first["labels"], first["logprobs"], first["error"]) == (["a", "b"], [-1, -2], None)
    assert (bad["line"], bad["row"], "not JSON" in bad["error"]) == (3, None, True)


def test_no_cell_of_a_csv_is_a_formula(label):
    risky = ["=1+1", "+SUM(A1)", "-2+3", "@x", " =1", "\t1", "\r=1", "＝1"]
    rows = [{"text": text, "=key": "-1.5", "choice": "mine"} for text in [*risky, "a;=1"]]
    label(jsonl(rows), name="rows.jsonl", options=("-o", "=a", "-o", "=b"), output="out.csv")
    with open("out.csv", newline="", encoding="utf-8") as file:
        found = list(csv.DictReader(file))
    assert [row["row.text"] for row in found] == [*(f"'{text}" for text in risky), "a;=1"]
    assert all(row["choice"] in ("'=a", "'=b") and row["row.choice"] == "mine" for row in found)
    assert (found[0]["row.=key"], found[0]["logprobs.=a"]) == ("-1.5", "-4")
    assert '"a;=1"' in Path("out.csv").read_text()


def test_csv_on_standard_output_with_options_from_the_row(label):
    flags = ["-o", "{text}", "-o", "z", "--input", "-", "--output-format", "csv"]
    (row,) = csv.DictReader(io.StringIO(label.run("{text}", *flags, input="text\ny\n").stdout))
    assert (row["labels"], row["logprobs"]) == ('["y", "z"]', "[-1, -2]")


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl.gz"])
def test_an_export_is_resumed_and_never_overwrites_another_file(label, server, name):
    assert [label(content, output=name).exit_code for content in ("text\n", "text\na\n", "text\na\nb\n")] == [0, 0, 0]
    before = Path(name).read_bytes()
    if name.endswith(".gz"):
        assert gzip.decompress(before) == Path(f"{name}.journal").read_bytes()
    Path(f"{name}.journal").unlink()
    assert (label("text\nc\n", output=name).exit_code, Path(name).read_bytes()) == (2, before)
    assert server.prompts == ["a", "b"]


def test_parquet_without_its_extra_is_named_before_any_work(label, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, parquet.__name__)
    result = label.run("{text}", *A_OR_B, "--input", "-", "--output", "out.parquet", input="text\na\n")
    assert (result.exit_code, "[parquet]" in result.stderr, server.prompts) == (2, True, [])
