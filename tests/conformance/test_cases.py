"""Every case passes on an honest server and fails on its own fault; noise neither reads as a fault nor hides one."""

from functools import partial
from itertools import pairwise

import pytest

from logparity_conformance import runner
from logparity_conformance.cases import CASES
from logparity_conformance.clauses import CLAUSES
from logparity_conformance.reports.symptoms import FAMILIES
from logparity_conformance.verdicts import Verdict
from tests.conformance import toy
from tests.conformance.faults import FAULTS, broken, faulty, without
from tests.conformance.harness import alarms, check, result_of
from tests.conformance.server import Server

IDS = [case.id for case in CASES]
BFLOAT16 = {"jitter": 0.04, "grid": 0.125}
QUANTIZED = {"jitter": 0.1}


def judged(server, case, **options):
    return result_of(server, case, reference=Server() if case == "V1.reference" else None, **options)


def test_every_case_has_a_fault_and_every_clause_a_case():
    assert sorted(FAULTS) == sorted(IDS) == sorted(case for family in FAMILIES for case in family)
    assert {case.clause for case in CASES} == set(CLAUSES)


@pytest.mark.parametrize("case", IDS)
def test_a_case_passes_until_its_fault_is_injected(case):
    honest = judged(Server(), case)
    assert honest.verdict is Verdict.PASS, honest
    found = judged(faulty(case), case)
    assert found.verdict is Verdict.WRONG, found
    assert found.expected != found.actual
    assert found.commands


@pytest.mark.parametrize("arithmetic", [BFLOAT16, QUANTIZED], ids=["bfloat16", "quantized"])
@pytest.mark.parametrize("case", IDS)
def test_noise_never_turns_a_fault_into_a_pass(case, arithmetic):
    assert judged(faulty(case, **arithmetic), case).verdict in (Verdict.WRONG, Verdict.INCONCLUSIVE)


@pytest.mark.parametrize("arithmetic", [{}, BFLOAT16, QUANTIZED], ids=["exact", "bfloat16", "quantized"])
@pytest.mark.parametrize("seed", range(10))
def test_no_model_and_no_noise_raises_an_alarm(seed, arithmetic):
    switch = {2: "chat_template_kwargs", 4: None}.get(seed % 5, "reasoning_effort")
    server = Server(weights=seed, start_token=seed % 2 == 1, chats=seed % 5 != 3, switch=switch, **arithmetic)
    assert alarms(check(server, seed=seed)) == {}


@pytest.mark.parametrize("switch", ["reasoning_effort", "chat_template_kwargs"])
def test_every_case_is_decided_on_a_model_that_thinks(switch):
    assert {result.verdict for result in check(Server(switch=switch)).results} == {Verdict.PASS}


def test_a_model_that_ends_the_story_at_once_is_asked_something_else():
    def curt(server, honest, ids, request):
        row = honest(ids, request)
        row[toy.END] += 100 * any(opening in toy.decode(ids) for opening in ("long story", "One morning"))
        return row

    run = check(broken("logits", curt), "V5.held-back", "V5.completions", "L2.stop")
    assert [result.detail for result in run.results if result.verdict is not Verdict.PASS] == []


def test_own_words_that_open_with_a_space_can_be_echoed():
    def curt(server, honest, ids, request):
        row = honest(ids, request)
        row[toy.END] += 100 * toy.decode(ids).startswith("One morning")
        return row

    assert result_of(broken("logits", curt), "V1.echo").verdict is Verdict.PASS


def test_noise_above_the_effect_is_inconclusive():
    result = result_of(Server(grid=1), "V1.penalties")
    assert result.verdict is Verdict.INCONCLUSIVE
    assert "the tolerance is" in result.detail


def test_the_tolerance_follows_the_noise():
    exact, rounded, noisy = (check(Server(**settings), "V6").noise for settings in ({}, {"grid": 0.125}, QUANTIZED))
    assert exact.tolerance == 1e-3
    assert (rounded.repeat.gap.size, rounded.grid) == (0, 0.125)
    assert rounded.tolerance >= 0.6
    assert noisy.grid == 0
    assert noisy.tolerance > 2 * noisy.repeat.gap.size > 0.4


def test_a_small_fault_shows_on_a_quiet_server():
    server = broken("reported", lambda s, honest, row, r, g: honest(row * (1.002 if r["temperature"] else 1), r, g))
    assert result_of(server, "V1.temperature").verdict is Verdict.WRONG


def test_a_difference_that_does_not_come_back_is_no_fault():
    def once(server, honest, row, request, generated):
        first_time = sum(sent == request for _, sent, _ in server.requests) == 1
        return honest(row * (1.05 if request["temperature"] == 0.25 and first_time else 1), request, generated)

    result = result_of(broken("reported", once), "V1.temperature")
    assert (result.verdict, "did not come back" in result.detail) == (Verdict.INCONCLUSIVE, True)


def test_a_fault_in_batches_does_not_widen_the_tolerance():
    assert check(faulty("V6.neighbours"), "V6").noise.tolerance == 1e-3


def test_noise_in_batches_alone_is_neither_a_fault_nor_a_pass():
    server = broken("logits", lambda s, honest, ids, r: honest(ids, r) * (1.05 if len(s.in_flight) > 1 else 1))
    run = check(server)
    assert alarms(run) == {}
    assert {result.case.id: result.verdict for result in run.results}["V6.neighbours"] is Verdict.INCONCLUSIVE


def test_pieces_without_a_name_are_wrong_even_if_they_join_to_the_text():
    def whole_characters(server, honest, placed):
        ids = [step.token for step, _ in placed]
        texts = [toy.decode(ids[:count], final=False) for count in range(len(ids) + 1)]
        return honest(placed) | {"tokens": [after.removeprefix(before) for before, after in pairwise(texts)]}

    assert result_of(broken("arrays", whole_characters), "T2.completions").verdict is Verdict.WRONG


def test_penalties_are_judged_where_they_count_the_prompt_too():
    def with_the_prompt(server, honest, row, request, generated):
        return honest(row, request, toy.render(request["messages"]) + generated if "messages" in request else generated)

    assert result_of(broken("penalised", with_the_prompt), "V1.penalties").verdict is Verdict.PASS


def test_pieces_of_characters_in_deltas_need_no_bytes():
    def in_pieces(server, honest, entry):
        return honest(entry) | {"token": "\\xf0", "bytes": [0xF0], "top_logprobs": []}

    def without_bytes(server, honest, response, entries):
        return honest(response, [without(entry, "bytes") for entry in entries])

    server = broken("response_entry", in_pieces)
    server.events = partial(without_bytes, server, server.events)
    assert result_of(server, "R3.deltas").verdict is not Verdict.WRONG


def test_a_default_penalty_is_no_fault():
    server = broken("penalised", lambda s, honest, row, r, g: honest(row, {"presence_penalty": 9} | r, g))
    assert alarms(check(server)) == {}


@pytest.mark.parametrize("case", ["V2.displaced", "V2.order", "V2.positions-stream", "T2.chat", "C1.zero", "B1.ban"])
def test_a_fault_is_not_blamed_on_the_values(case):
    assert not [other for other in alarms(check(faulty(case))) if other.startswith(("V1", "V3", "V4"))]


def test_a_run_keeps_to_its_stated_load():
    server = Server()
    run = check(server)
    bodies = [body for _, body, _ in server.requests]
    assert len(bodies) == run.load.requests <= runner.ALLOWANCE.requests * 0.8
    assert (
        sum(body.get("max_tokens", body.get("max_output_tokens", 0)) for body in bodies)
        <= run.load.tokens
        <= runner.ALLOWANCE.tokens * 0.8
    )


def test_the_load_is_a_limit(monkeypatch):
    monkeypatch.setattr(runner, "ALLOWANCE", runner.Load(20, 1000))
    server = Server()
    assert any("used up" in reason for reason in alarms(check(server)).values())
    assert len(server.requests) == 20


def test_a_plain_server_is_sent_nothing_known_to_end_one():
    def plain(server, honest, path, request):
        return honest(path if path.startswith("/v1") else "/missing", without(request, "echo", "return_token_ids"))

    server = broken("respond", plain)
    check(server)
    generating = [body for path, body, _ in server.requests if path.endswith("completions")]
    assert len(generating) > 40
    for body in generating:
        assert 1 <= body["max_tokens"] <= 32
        assert body.get("prompt", "chat")
        assert all(int(key) < toy.START for key in body.get("logit_bias", ()))
        assert not body.keys() & {"response_format", "tool_choice", "grammar", "logprob_token_ids"}
