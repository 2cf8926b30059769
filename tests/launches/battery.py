"""A few requests of each kind from the zoo suite, for a server that takes long to launch."""

from contextlib import contextmanager

from tests.support.serving import answers, client_for, proxy_in_process
from tests.zoo.cases import CASES
from tests.zoo.refusals import may_be_refused
from tests.zoo.verifying import Bench, without_alternatives

_NAMES = (
    "greedy, twenty alternatives, the server's defaults, sampled, pieces of characters, stop in the answer, "
    "min_tokens past a stop, penalties, ban, sampled bias, continued message, prompt_logprobs, schema, tool call, "
    "tools that may not be called, legacy greedy, legacy sampled, legacy echo"
)


@contextmanager
def bench_for(setup, upstream, oracle, *options, **fields):
    arguments = ["--no-access-log", "--upstream", upstream, *setup.options, *options]
    with proxy_in_process(*arguments, seconds=60) as url, client_for(url) as proxy, client_for(upstream) as server:
        yield Bench(setup, oracle, proxy, server, **fields)


def run(bench, *, tolerance=None, model=None, seeded=True, by_spelling=False):
    """What is wrong, and what is refused beyond the server's usual refusals; each by case.

    `by_spelling` is for a backend without ids, where a piece of a character among the alternatives is refused.
    """
    cases, wrong, refused = CASES[bench.setup.model], {}, {}
    for name in filter(cases.__contains__, _NAMES.split(", ")):
        for stream in cases[name].streams:
            request = bench.request(cases[name], stream=stream) | ({"model": model} if model else {})
            request = {field: value for field, value in request.items() if seeded or field != "seed"}
            try:
                clause, _, found = bench.outcome(request, tolerance)
                if by_spelling and clause == "V2":
                    request = without_alternatives(request)
                    clause, _, found = bench.outcome(request, tolerance)
            except AssertionError as error:
                assert answers(f"{bench.upstream.base_url}".rstrip("/") + "/v1/models"), f"{name} ended the server"
                clause, found = None, {"error": [str(error)[:300]]}
            if found:
                wrong[name] = {broken: details[0] for broken, details in found.items()}
            if clause is not None and not may_be_refused(bench.setup, request, clause):
                refused[name] = clause
    print(*(f"wrong: {name}: {str(found)[:500]}" for name, found in wrong.items()), f"refused: {refused}", sep="\n")
    return wrong, refused
