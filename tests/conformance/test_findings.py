"""The report as a server's maintainer reads it."""

import json
from itertools import pairwise

from markdown_it import MarkdownIt

from logparity_conformance.entries import Token
from logparity_conformance.reports.json_file import as_json
from logparity_conformance.reports.markdown import as_markdown
from logparity_conformance.results import Report
from tests.conformance.faults import broken, faulty
from tests.conformance.harness import check
from tests.conformance.server import Server


def processed():
    """One fault, which fails cases of two kinds."""

    def reported(server, honest, row, request, generated):
        steered = server.penalised(server.biased(row, request), request, generated)
        return honest(steered / (request["temperature"] or 1), request, generated)

    return broken("reported", reported)


def findings(run):
    return json.loads(as_json(Report([run])))["servers"][0]["findings"]


def blocks(run):
    """Each as its tag and its text."""
    tokens = MarkdownIt().parse(as_markdown(Report([run])))
    return [
        (token.info, token.content) if token.type == "fence" else (before.tag, token.content)
        for before, token in pairwise(tokens)
        if token.content
    ]


def test_cases_with_one_cause_are_one_finding_but_a_choice_stays_apart():
    found = findings(check(processed(), "V1"))
    assert [(finding["basis"], finding["cases"]) for finding in found] == [
        ("observed", ["V1.temperature", "V1.temperature-completions", "V1.bias"]),
        ("choice", ["V1.penalties"]),
    ]


def test_a_case_that_a_fault_blocks_is_listed_under_that_fault():
    run = check(faulty("L3.echo"), "L3")
    (finding,) = findings(run)
    assert (finding["cases"], finding["blocked"]) == (["L3.echo"], ["L3.first-null", "L3.max-tokens-zero"])
    assert ("h2", "Could not be checked") not in blocks(run)


def test_a_finding_is_a_sentence_then_a_command_then_expected_beside_actual():
    run = check(faulty("C1.twenty"), "C1")
    (_, section, _, sentence, (language, command), contrast, _) = blocks(run)[1:]
    assert section == ("h2", "Unlike OpenAI's API")
    assert sentence == ("h3", "`top_logprobs: 20` does not give twenty alternatives.")
    assert (language, command.count("\n"), '"top_logprobs": 20' in command) == ("sh", 1, True)
    assert contrast == ("text", "expected  20 alternatives\nactual    5\n")


def test_every_wrong_case_and_every_failure_is_in_the_markdown():
    server = processed()
    server.responses = lambda request: {}
    run = check(server)
    text = as_markdown(Report([run]))
    amiss = {result.case.id for result in run.results if result.verdict in ("wrong", "error")}
    assert {"V1.bias", "R2.entries"} <= amiss
    assert {result.case.id for result in run.results if f"`{result.case.id}`" in text} == amiss


def test_pieces_that_are_spelled_alike_are_shown_by_their_bytes():
    assert str(Token("\ufffd", -1, b"\xf0\x9f")) == r"b'\xf0\x9f' -1"
    assert str(Token("\ufffd", -1, "\ufffd".encode())) == "'\ufffd' -1"


def test_a_conformant_server_has_no_finding():
    run = check(Server(), "C1")
    assert findings(run) == []
    assert [tag for tag, _ in blocks(run)] == ["h1", "text"]
