"""What a release offered still works. A release's folder was written by that release, and never changes."""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from logparity._cli import app
from logparity_contract.clauses import CLAUSE_OF_REPAIR
from logparity_contract.errors import ErrorCode
from tests.compatibility import surface
from tests.conformance.faults import faulty
from tests.support.instant_choices import InstantChoices
from tests.support.replaying import Replaying
from tests.support.serving import in_thread, proxy_in_thread, wait_until

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/surface.json"))]
_OPTIONAL = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def offered(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture(scope="module")
def proxy():
    with Replaying().in_thread() as url, proxy_in_thread(url) as client:
        yield client


def changed(released, current):
    return {name: current.get(name, "gone") for name, value in released.items() if current.get(name, "gone") != value}


def fields_of(document, path=""):
    """The path and type of each value that is not null."""
    if isinstance(document, dict):
        return {field for name, value in document.items() for field in fields_of(value, f"{path}.{name}")}
    if isinstance(document, list):
        return {field for item in document for field in fields_of(item, f"{path}[]")}
    return set() if document is None else {(path, type(document).__name__)}


def test_the_packages_names_and_signatures(offered):
    current = surface.package()
    assert offered["package"].keys() - current.keys() == set()
    for name, released in offered["package"].items():
        before, now = released["parameters"], current[name]["parameters"]
        by_place = [parameter for parameter in before if parameter[1].startswith("POSITIONAL")]
        added = [parameter for parameter in now if parameter not in before]
        assert current[name]["form"] == released["form"], name
        assert now[: len(by_place)] == by_place, name
        assert [parameter for parameter in before if parameter not in now] == [], name
        assert [new for new, kind, default in added if default is None and kind not in _OPTIONAL] == [], name


def test_flags(offered):
    current = surface.flags()
    assert offered["flags"].keys() - current.keys() == set()
    for flag, released in offered["flags"].items():
        assert set(released.pop("choices")) <= set(current[flag].pop("choices")), flag
        assert released.pop("repeats") <= current[flag].pop("repeats"), flag
        assert current[flag] == released, flag


def test_variables(offered):
    assert changed(offered["variables"], surface.variables()) == {}


def test_the_middlewares_arguments(offered):
    assert changed(offered["middleware"], surface.middleware_arguments()) == {}


def test_routes_and_their_labels(offered, proxy):
    def count(label):
        series = (sample for sample in surface.samples(proxy) if sample.name == "logparity_requests_total")
        return sum(sample.value for sample in series if sample.labels["route"] == label)

    for route, label in offered["routes"].items():
        method, path = route.split()
        before = count(label)
        response = proxy.request(method, path, content=b"[]" if method == "POST" else None)
        assert response.status_code == (200 if method == "GET" else 400), route
        if label is not None:
            wait_until(lambda label=label, before=before: count(label) == before + 1, 5)


def test_metrics_and_their_labels(offered):
    assert changed(offered["metrics"], surface.metrics()) == {}


def test_the_names_of_repairs_and_errors(offered):
    assert changed(offered["repairs"], CLAUSE_OF_REPAIR) == {}
    assert set(offered["error_codes"]) - set(ErrorCode) == set()


def test_an_output_of_choose_is_resumed(release, tmp_path):
    stored, output = (release / "labels.jsonl").read_bytes(), tmp_path / "labels.jsonl"
    output.write_bytes(b"".join(stored.splitlines(keepends=True)[:-1]))
    files = ["--input", shutil.copy(release / "reviews.csv", tmp_path), "--output", str(output)]
    server = InstantChoices()
    with in_thread(server) as url:
        options = ["-o", "good", "-o", "bad", "--terminator", ".", "--system", "Judge.", "--url", url]
        result = CliRunner().invoke(app, ["choose", "Review: {text}", *options, *files])
    # Those releases counted one spelling of a terminator, so their rows are labelled again.
    assert (result.exit_code, len(server.prompts), "labelled again" in result.output) == (1, 2, True), result.output
    assert re.sub(rb',"mass":[^,}]+', b"", output.read_bytes()) == stored


@pytest.mark.parametrize("kept", [2, 4], ids=["interrupted", "finished"])
@pytest.mark.parametrize("name", ["labels.jsonl", "labels.csv", "labels.parquet"])
def test_an_output_of_a_task_file_is_resumed_in_every_format(tmp_path, monkeypatch, name, kept):
    stored = Path(__file__).with_name("8c79939")
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "run"))
    journal = Path(name if name.endswith(".jsonl") else f"{name}.journal")
    if kept < 4:
        lines = journal.read_bytes().splitlines(keepends=True)
        Path(name).unlink()
        journal.write_bytes(b"".join(lines[:kept]) + lines[kept][:50])
    server = InstantChoices()
    with in_thread(server) as url:
        flags = ["--task", "task.yaml", "--input", "reviews.csv", "--output", name, "--json", "now.json", "--url", url]
        result = CliRunner().invoke(app, ["choose", *flags])
    assert (result.exit_code, len(server.prompts), "changed" in result.output) == (1, 4 - kept, False), result.output
    assert journal.read_bytes() == (stored / journal).read_bytes()
    read = pyarrow.parquet.read_table if name.endswith(".parquet") else Path.read_bytes
    assert read(Path(name)) == read(stored / name)
    summary, now = (json.loads(Path(file).read_text()) for file in ("summary.json", "now.json"))
    assert changed(summary.pop("answers"), now["answers"]) == {}
    assert changed(summary, now | {"resumed": 0}) == {}


def test_a_check_report_keeps_its_fields_and_cases(release, tmp_path):
    stored, current = json.loads((release / "report.json").read_text()), surface.check_report(tmp_path / "report.json")
    assert current["version"] == stored["version"]
    assert fields_of(stored) - fields_of(current) == set()
    assert {case["id"] for case in stored["cases"]} - {case["id"] for case in current["cases"]} == set()


def test_an_expect_file_still_excuses_its_cases(release):
    with in_thread(faulty("V2.order")) as url:
        command = ["check", url, "--only", "V2.order"]
        statuses = [
            CliRunner().invoke(app, [*command, *extra]).exit_code
            for extra in ([], ["--expect", str(release / "expect.txt")])
        ]
    assert statuses == [1, 0]


def test_capabilities_keep_their_fields(release, proxy):
    stored, current = json.loads((release / "capabilities.json").read_text()), proxy.get("/capabilities").json()
    assert current["version"] == stored["version"]
    assert fields_of(stored) - fields_of(current) == set()
