"""The live suite on real servers' recorded replies, for the adapters that no other test reaches."""

import pytest

from tests.live.cases import CASES, CHOICES
from tests.live.targets import REPLAYED, TARGETS
from tests.live.verifying import verify_case, verify_choices
from tests.support import captures
from tests.support.serving import proxy_in_thread


@pytest.fixture(scope="module", params=REPLAYED)
def replayed(request):
    """The target, and a function that gives its proxy ready for one case."""
    target = TARGETS[request.param]
    suite = captures.load(target.name, "suite")
    replayer = captures.Replayer(captures.load(target.name, "probe")["exchanges"])
    captures.fix_seeds()
    with proxy_in_thread("http://upstream.invalid", transport=replayer, **target.settings) as proxy:
        proxy.event_hooks["request"].append(lambda _: captures.fix_seeds())

        def proxy_for(name):
            replayer.exchanges += suite[name]
            return proxy

        yield target, proxy_for


@pytest.mark.parametrize("name", CASES)
def test_case(replayed, oracle, name):
    target, proxy_for = replayed
    verify_case(target, proxy_for(name), oracle, name)


@pytest.mark.parametrize("name", CHOICES)
def test_choices(replayed, oracle, name):
    target, proxy_for = replayed
    verify_choices(target, proxy_for(f"choices: {name}"), oracle, name)


def test_every_listed_refusal_names_a_case():
    names = {*CASES, *(f"choices: {name}" for name in CHOICES)}
    assert {name for target in TARGETS.values() for name in target.refusals} - names == set()
