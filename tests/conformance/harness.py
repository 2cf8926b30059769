"""Runs the checker on a test server, in this process."""

import asyncio

import httpx

from logparity_conformance import runner
from logparity_conformance.cases import select
from logparity_conformance.verdicts import Verdict
from logparity_conformance.wire import Target

URL = "http://127.0.0.1:9"  # never dialled: the transport calls the app


def check(server, *names, reference=None, seed=0, **target):
    async def run():
        async with _client(server) as http, _client(reference) as trusted_http:
            trusted = reference and await runner.connect_reference(Target.at(URL), trusted_http, 1)
            cases = select(names, with_reference=reference is not None)
            return await runner.check(Target.at(URL, **target), cases, http, seed=seed, reference=trusted)

    return asyncio.run(run())


def _client(server):
    transport = server if isinstance(server, httpx.AsyncBaseTransport) else httpx.ASGITransport(server)
    return httpx.AsyncClient(transport=transport)


def result_of(server, name, **options):
    return next(result for result in check(server, name, **options).results if result.case.id == name)


def alarms(run):
    failed = (result for result in run.results if result.verdict in (Verdict.WRONG, Verdict.ERROR))
    return {result.case.id: result.detail or f"{result.expected}, not {result.actual}" for result in failed}
