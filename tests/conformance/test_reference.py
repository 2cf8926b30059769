"""Replaying a server's tokens on a reference."""

import numpy as np
import pytest

from logparity_conformance.replay import REPLAY_LOAD
from logparity_conformance.same_model import Match
from logparity_conformance.verdicts import Verdict
from tests.conformance import toy
from tests.conformance.faults import broken, faulty
from tests.conformance.harness import check
from tests.conformance.server import Server


def compared(server, reference=None):
    run = check(server, "V1.reference", reference=reference or Server())
    return run.results[0], run.comparison


@pytest.mark.parametrize(
    ("server", "match", "verdict"),
    [
        ({}, Match.SAME, Verdict.PASS),
        ({"chats": False}, Match.SAME, Verdict.PASS),
        ({"grid": 0.125, "jitter": 0.04}, Match.REDUCED, Verdict.PASS),
        ({"distortion": 0.5}, Match.REDUCED, Verdict.PASS),
        ({"distortion": 0.97}, Match.UNCLEAR, Verdict.INCONCLUSIVE),
        ({"weights": 1}, Match.DIFFERENT, Verdict.WRONG),
    ],
)
def test_the_verdict_follows_the_distance(server, match, verdict):
    result, comparison = compared(Server(**server))
    assert (comparison.match, result.verdict) == (match, verdict), str(comparison)
    assert 200 < comparison.tokens <= REPLAY_LOAD.tokens <= 500


def test_the_figures_are_those_of_the_two_distributions():
    server, rows = Server(distortion=0.4), []
    _, comparison = compared(server)
    for _, request, _ in server.requests:
        if request.get("max_tokens") == 32:
            ids = toy.render(request["messages"])
            for step in server.steps(ids, request, 0, 0):
                rows.append([toy.log_softmax(model.logits(ids, request)) for model in (server, Server())])
                ids = [*ids, step.token]
    ours, theirs = np.array(rows).transpose(1, 0, 2)
    differences = abs(ours - theirs)[range(len(ours)), ours.argmax(1)]
    assert comparison.tokens == len(ours)
    assert comparison.mean_difference == pytest.approx(differences.mean())
    assert comparison.largest_difference == pytest.approx(differences.max())
    assert comparison.top1_agreement == pytest.approx((ours.argmax(1) == theirs.argmax(1)).mean())
    whole_kl = (np.exp(ours) * (ours - theirs)).sum(1).mean()
    assert 0.5 * whole_kl < comparison.kl <= whole_kl


def test_another_template_shows_in_the_prompts_length_even_if_the_values_are_close():
    def one_token_more(server, honest, request):
        reply = honest(request)
        reply["usage"]["prompt_tokens"] += 1
        return reply

    result, comparison = compared(broken("chat", one_token_more, distortion=0.2))
    assert comparison.match is Match.DIFFERENT
    assert "tokens instead of" in result.actual


def test_a_reference_whose_tokenizer_adds_a_space_is_aligned():
    def dummy_space(server, honest, request):
        return honest(request | {"prompt": " " + request["prompt"]} if "prompt" in request else request)

    assert compared(Server(), broken("tokenize", dummy_space))[1].match is Match.SAME


def test_too_little_text_is_inconclusive():
    terse = broken("chat", lambda server, honest, request: honest(request | {"max_tokens": 3}))
    result, comparison = compared(terse)
    assert (result.verdict, comparison) == (Verdict.INCONCLUSIVE, None)


def test_a_reference_that_cannot_score_is_not_the_servers_fault():
    result, _ = compared(Server(), faulty("L3.echo"))
    assert result.verdict is Verdict.ERROR
    assert result.detail.startswith("The reference cannot be used")
