"""The checker finds the faults that a launch flag brings, and only with that flag."""

import pytest

from tests.conformance.live import report_on
from tests.live.targets import launched

pytestmark = pytest.mark.server("llamacpp")
DRAFTS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m", "4")


@pytest.mark.parametrize(
    ("case", "flags"), [("C6.like-prompt", ("--cache-reuse", "256")), ("V2.count", DRAFTS)], ids=["reuse", "drafts"]
)
def test_the_checker_finds_a_flags_fault(case, flags):
    for given, verdict in ((flags, "wrong"), ((), "pass")):
        with launched("llamacpp", given) as url:
            (found,) = report_on(url, "--only", case)["cases"]
        assert found["verdict"] == verdict, found
