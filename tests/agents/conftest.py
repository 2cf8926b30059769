from dataclasses import dataclass

import pytest

from tests.families import scripts as family_scripts
from tests.families.servers import SERVER_NAMES, FamilySetup
from tests.support.serving import client_for, proxy_in_process
from tests.zoo import scripts as zoo_scripts
from tests.zoo.servers import Setup


def pytest_generate_tests(metafunc):
    server, names = (
        metafunc.config.getoption("--live"),
        metafunc.config.getoption("--family") or ["thinker", "channels"],
    )
    if server not in SERVER_NAMES:
        pytest.exit(f"The agents run on {', '.join(SERVER_NAMES)}, and not on {server!r}.", 2)
    setups = [(Setup if name == "thinker" else FamilySetup)(server, name) for name in names]
    metafunc.parametrize("setup", setups, ids=names, scope="package")


@dataclass
class Stage:
    setup: Setup
    proxy: object
    oracle: object

    @property
    def tools(self):
        return (zoo_scripts if self.setup.model == "thinker" else family_scripts).TOOLS

    @property
    def modes(self):
        """vLLM gives values at a temperature only under a flag. One model has it, and the others run as by default."""
        return ("raw",) if self.setup.server == "vllm" and self.setup.model != "thinker" else ("raw", "temperature")

    def url(self, name):
        return f"{str(self.proxy.base_url).rstrip('/')}/trajectories/{name}/v1"

    def text_of(self, ids):
        return b"".join(self.oracle.pieces[token] for token in ids).decode(errors="replace")


@pytest.fixture(scope="package")
def stage(setup, tmp_path_factory):
    flags = ["--logprobs-mode", "processed_logprobs"] if (setup.server, setup.model) == ("vllm", "thinker") else []
    options = ["--no-access-log", "--trajectories", tmp_path_factory.mktemp("store") / "runs.db", *setup.options]
    with (
        setup.upstream(*flags) as upstream,
        proxy_in_process(*options, *(("--upstream", upstream) if upstream else ()), seconds=120) as url,
        client_for(url) as proxy,
    ):
        yield Stage(setup, proxy, setup.oracle())
