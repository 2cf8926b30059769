"""A backend's page says of a flag that it was run only if a test launches the server with it."""

import re

import pytest

from tests.launches.flags import LAUNCHES
from tests.support.serving import ROOT

_OTHER_LAUNCHERS = ("launches/test_cases.py", "launches/test_deployments.py", "zoo/servers.py", "zoo/scripts.py")
_OTHER_LAUNCHERS += ("images/conftest.py",)


def names_in(text):
    return set(re.findall(r"--[a-z][\w-]+|\b[A-Z][A-Z_]{4,}\b", text))


@pytest.mark.parametrize("server", [name for name in LAUNCHES if "-" not in name])
def test_what_is_called_run_is_launched(server):
    rows = [line.split(" | ") for line in (ROOT / f"docs/backends/{server}.md").read_text().splitlines()]
    claimed = {name for row in rows if row[-1].startswith("Yes") for name in names_in(row[0])}
    texts = [f"{launch.flags} {launch.variables}" for launch in LAUNCHES[server].values()]
    texts += [(ROOT / "tests" / name).read_text() for name in _OTHER_LAUNCHERS]
    texts += [(ROOT / "scripts/servers/serve").read_text()]
    assert claimed
    assert claimed <= names_in(" ".join(texts))
