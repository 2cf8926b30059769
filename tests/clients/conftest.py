import pytest

from tests.live.targets import TARGETS, launched
from tests.support.oracle import SMOL
from tests.support.serving import client_for, proxy_in_process

NAMES = ("vllm", "sglang", "llamacpp", "engine")


def pytest_generate_tests(metafunc):
    name = metafunc.config.getoption("--live")
    if name not in NAMES:
        pytest.exit(f"The clients run on {', '.join(NAMES)}, and not on {name!r}.", 2)
    metafunc.parametrize("target", [TARGETS[name]], ids=[name], scope="module")


@pytest.fixture(scope="module")
def upstream(target):
    """guidance's `select` needs its own backend for grammars, on the bare vLLM too."""
    flags = ["--structured-outputs-config", '{"backend": "guidance"}']
    with launched("vllm", flags) if target.name == "vllm" else target.upstream() as url:
        yield url


@pytest.fixture(scope="module")
def proxy(target, upstream):
    options = [*target.options, *(("--upstream", upstream) if upstream else ()), "--alias", f"gpt-4o={SMOL}"]
    with proxy_in_process("--no-access-log", *options) as url, client_for(url) as client:
        yield client
