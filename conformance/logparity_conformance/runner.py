"""Runs cases against one server."""

from collections.abc import Callable, Sequence

import httpx

from logparity_conformance.cases import identity
from logparity_conformance.cases.case import Case
from logparity_conformance.noise import Noise
from logparity_conformance.probe import Probe, find_model
from logparity_conformance.prompt_selection import select_prompts
from logparity_conformance.reference import Reference, ServerReference
from logparity_conformance.replay import REFERENCE_LOAD, REPLAY_LOAD
from logparity_conformance.results import Result, Run
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import CannotRun, Finding, Malformed, UsageError, Verdict, Wrong, printable
from logparity_conformance.wire import Load, Target, Wire

# A promise to whoever runs the server. It has room for second looks and for retries of a busy server.
ALLOWANCE = Load(requests=140, tokens=1300)


def allowance(cases: Sequence[Case]) -> Load:
    return ALLOWANCE + REPLAY_LOAD if identity.reference in cases else ALLOWANCE


async def check(
    target: Target,
    cases: Sequence[Case],
    http: httpx.AsyncClient,
    *,
    seed: int = 0,
    reference: Reference | None = None,
    on_case: Callable[[Case], None] = lambda case: None,
) -> Run:
    wire = Wire(target, http, allowance(cases))
    try:
        trial = Trial(wire, await find_model(wire), seed, reference)
        await _first_contact(trial)
    except Finding as finding:
        results = [_result(case, CannotRun(finding.detail)) for case in cases]
        return Run(target.url, None, results, wire.spent, problem=printable(finding.detail))
    results = []
    for case in cases:
        on_case(case)
        try:
            await case.judge(trial)
        except Finding as finding:
            results.append(_result(case, finding))
        else:
            results.append(Result(case, Verdict.PASS))
    noise = trial.measured if isinstance(trial.measured, Noise) else None
    return Run(target.url, printable(trial.model), results, wire.spent, noise, trial.comparison)


async def connect_reference(target: Target, http: httpx.AsyncClient, servers: int) -> Reference:
    most = Load(1 + servers * REFERENCE_LOAD.requests, servers * REFERENCE_LOAD.tokens)
    wire = Wire(target, http, most)
    try:
        return ServerReference(Probe(wire, await find_model(wire), 0), target.url)
    except Finding as finding:
        raise UsageError(f"--reference {target.url}: {finding.detail}") from None


async def _first_contact(trial: Trial) -> None:
    """Raises if no case could learn anything: a wrong key, model or address, or a server that refuses logprobs."""
    try:
        await trial.chats()
    except Malformed:
        # A completion with broken logprobs is a finding, but a web page is a wrong address.
        await trial.chat(k=None)
    else:
        await select_prompts(trial)


def _result(case: Case, finding: Finding) -> Result:
    expected, actual = (finding.expected, finding.actual) if isinstance(finding, Wrong) else ("", "")
    commands = tuple(dict.fromkeys(printable(evidence.curl) for evidence in finding.evidence))
    detail, expected, actual = map(printable, (finding.detail, expected, actual))
    return Result(case, finding.verdict, detail, expected, actual, commands, finding.cause)
