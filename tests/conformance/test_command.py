"""`logparity check` as people run it, against servers on real sockets."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from logparity._cli import app
from logparity_conformance.cases import CASES
from logparity_conformance.wire import KEY_VARIABLE
from tests.conformance import toy
from tests.conformance.faults import broken, faulty
from tests.conformance.server import Server
from tests.support.serving import free_port, in_thread

KEY = "sk-a-long-secret-key"


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(in_thread(server))


def run(*arguments, **environment):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], env=environment)


def test_a_conformant_server_exits_0_and_the_load_is_stated(serve, tmp_path):
    url = serve(Server())
    result = run(f"{url}/v1", "--strict", "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.exit_code, report["version"], report["outcome"]) == (0, 1, "conformant")
    assert [(case["id"], case["clause"], case["verdict"]) for case in report["cases"]] == [
        (case.id, case.id[:2], "pass") for case in CASES if case.id != "V1.reference"
    ]
    assert "at most 140 requests and 1300 generated tokens" in result.stderr
    assert f"{url}: conformant" in result.stdout


@pytest.mark.parametrize(
    ("case", "options", "status", "label"),
    [
        ("V2.displaced", [], 1, "against the spec"),
        ("V1.bias", [], 1, "unlike OpenAI"),
        ("T3.ids", [], 0, "differs by design"),
        ("T3.ids", ["--strict"], 1, "differs by design"),
    ],
)
def test_choices_fail_only_when_strict(serve, case, options, status, label):
    result = run(serve(faulty(case)), "--only", case, *options)
    assert result.exit_code == status
    assert f"{case} {label}" in " ".join(result.stdout.split())


def test_a_refusal_does_not_fail_but_a_failure_cannot_be_checked(serve):
    def answering(status):
        return broken("respond", lambda s, honest, path, r: (status, {}) if "logit_bias" in r else honest(path, r))

    assert run(serve(answering(400)), "--only", "b1,C1").exit_code == 0
    assert run(serve(answering(400)), "--only", "B1").exit_code == 2
    assert run(serve(answering(500)), "--only", "B1", "--only", "C1").exit_code == 2


def test_no_server_exits_2():
    result = run(f"http://127.0.0.1:{free_port()}")
    assert result.exit_code == 2
    assert "could not check" in result.stdout


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run(f"http://127.0.0.1:{listener.getsockname()[1]}", "--timeout", 0.05)
    assert (result.exit_code, "--timeout" in result.stdout) == (2, True)


def test_the_curl_line_reproduces_the_failure_without_the_key(serve, tmp_path):
    url = serve(faulty("L3.echo", api_key=KEY, models=("it's $(a) `toy`",)))
    result = run(url, "--only", "L3.echo", "--json", tmp_path / "out.json", **{KEY_VARIABLE: KEY})
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    (command,) = case["curl"]
    assert command in result.stdout
    assert KEY not in command
    assert all(case[name] in result.stdout for name in ("expected", "actual", "remedy"))
    environment = {KEY_VARIABLE: KEY, "PATH": os.environ["PATH"]}
    reply = subprocess.run(command, shell=True, env=environment, capture_output=True, check=True).stdout
    assert repr(json.loads(reply)["choices"][0]["text"]) == case["actual"]


def test_a_key_that_the_server_repeats_is_blanked(serve):
    result = run(serve(Server(api_key="another")), "--api-key", KEY)
    assert "Bearer [key] is not the key" in result.stdout


def test_each_server_and_the_reference_get_only_their_own_key(serve):
    servers = [Server(api_key="one"), Server(api_key="two", models=("a", "b")), Server()]
    first, second, trusted = map(serve, servers)
    options = ["--api-key", "one", "--api-key", "two", "--model", "toy", "--model", "b", "--reference", trusted]
    assert run(first, second, "--only", "V1.reference", *options).exit_code == 0
    assert [{sent for *_, sent in server.requests} for server in servers] == [{"Bearer one"}, {"Bearer two"}, {None}]


def test_several_servers_give_one_matrix(serve, tmp_path):
    urls = [serve(Server()), serve(faulty("C1.zero")), serve(faulty("T3.ids"))]
    result = run(*urls, "--only", "C1.zero,T3", "--junit", tmp_path / "out.xml")
    assert result.exit_code == 1
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"C1.zero pass against the spec pass", "T3.ids pass pass differs by design *"} <= set(rows)
    suites = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [[suite.get(name) for name in ("name", "tests", "failures", "skipped")] for suite in suites] == [
        [urls[0], "2", "0", "0"],
        [urls[1], "2", "1", "0"],
        [urls[2], "2", "0", "1"],
    ]


def test_known_failures_pass_and_mended_ones_are_named(serve, tmp_path):
    url, known = serve(faulty("C1.zero")), tmp_path / "known.txt"
    known.write_text("C1.zero\nC1.twenty\n")
    result = run(url, "--only", "C1", "--expect", known)
    assert (result.exit_code, "passing now: C1.twenty" in result.stdout) == (0, True)
    known.write_text("C1.twenty\n")
    assert run(url, "--only", "C1", "--expect", known).exit_code == 1


def test_a_known_failure_excuses_the_cases_that_it_stops(serve, tmp_path):
    (tmp_path / "known.txt").write_text("L3.echo")
    result = run(serve(faulty("L3.echo")), "--only", "L3", "--expect", tmp_path / "known.txt")
    assert (result.exit_code, result.stdout.count("could not run *")) == (0, 2)


def test_list_needs_no_server():
    assert [line.split()[0] for line in run("--list").stdout.splitlines()] == [case.id for case in CASES]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "V1.temprature"], "Did you mean V1.temperature?"),
        (["--only", "V1.reference"], "needs --reference"),
        (["--json", "missing/out.json"], "Cannot write"),
        (["--json", "out", "--html", "out"], "named twice"),
        (["--expect", "missing.txt"], "Cannot read --expect"),
        (["--model", "a", "--model", "b"], "2 times for 1 URL"),
        (["--reference-model", "a"], "goes with --reference URL"),
    ],
)
def test_bad_options_exit_2_before_anything_is_sent(serve, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    server = Server()
    result = run(serve(server), *arguments)
    assert (result.exit_code, server.requests) == (2, [])
    assert message in result.stderr


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.ids, self.links = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)
        self.ids.update(value for name, value in attrs if name == "id")
        self.links += [value for name, value in attrs if name == "href"]

    def handle_data(self, data):
        self.text += data


def test_the_page_opens_with_links_to_the_faults_and_no_link_is_dead(serve, tmp_path):
    urls = [serve(Server()), serve(faulty("L3.echo")), f"http://127.0.0.1:{free_port()}"]
    run(*urls, "--only", "L3", "--html", tmp_path / "out.html")
    html = (tmp_path / "out.html").read_text()
    assert Page(html.partition("<table>")[0]).links == ["#L3.echo-2"]
    page = Page(html)
    assert set(page.links) == {f"#{name}" for name in page.ids}


def test_a_servers_text_stays_text(serve, tmp_path, monkeypatch):
    markup = "<img src=x onerror=a()>[blink]"
    hostile = f"{markup}\x1b]0;title\n```\n{markup}[a](b)\x07\x9b2J\u202e\r\x00\ud800"
    # One word of the vocabulary is markup, so that it reaches the plots too.
    monkeypatch.setattr(toy, "PIECES", [markup.encode() if piece == b" bird" else piece for piece in toy.PIECES])

    def answer(server, honest, path, request):
        if "logit_bias" in request:
            return 500, {"error": {"message": hostile}}
        status, reply = honest(path, request)
        if request.get("echo"):
            reply["choices"][0]["text"] = hostile
        return status, reply

    url = serve(broken("respond", answer, models=(hostile,)))
    files = {form: tmp_path / f"out.{form}" for form in ("html", "junit", "json", "markdown")}
    options = [word for form, path in files.items() for word in (f"--{form}", path)]
    result = run(url, "--only", "L3.echo,B1.force", "--reference", serve(Server()), *options)
    assert result.exit_code == 1
    for output in (result.output, *(path.read_text() for path in files.values())):
        assert output.replace("\n", "").isprintable()
    assert result.stdout.count(markup) >= 4
    page = Page(files["html"].read_text())
    assert {"table", "svg", "circle"} <= page.tags
    assert not page.tags & {"img", "script", "link", "iframe"}
    assert not page.attributes & {"src", "onerror"}
    assert f"'{markup}': server" in page.text
    assert f"{markup}\\x1b]0;title" in page.text
    assert markup in ElementTree.parse(files["junit"]).find(".//failure").text
    rendered = Page(MarkdownIt("gfm-like", {"linkify": False}).render(files["markdown"].read_text()))
    assert rendered.tags <= {"h1", "h2", "h3", "p", "pre", "code"}
    assert rendered.text.count(f"{markup}\\x1b]0;title") >= 3
