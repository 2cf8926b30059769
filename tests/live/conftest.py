import pytest

from tests.live.targets import TARGETS, WITHOUT_A_SERVER
from tests.sidecar.probing import metric
from tests.support.oracle import oracle_for
from tests.support.serving import client_for, proxy_in_process


def pytest_generate_tests(metafunc):
    live = metafunc.config.getoption("--live")
    if live is not None and live not in TARGETS:
        pytest.exit(f"There is no target {live!r}. Use one of: {', '.join(TARGETS)}", 2)
    names = [live] if live else WITHOUT_A_SERVER
    metafunc.parametrize("target", [TARGETS[name] for name in names], ids=names, scope="package")


@pytest.fixture(scope="package")
def upstream(target):
    with target.upstream() as url:
        yield url


@pytest.fixture(scope="package")
def proxy(target, upstream):
    if target.key:
        with client_for(upstream, headers={"authorization": f"Bearer {target.key}"}) as client:
            yield client
        return
    arguments = [
        "--no-access-log",
        "--audit-rate=0.2",
        *target.options,
        *(("--upstream", upstream) if upstream else ()),
    ]
    with proxy_in_process(*arguments) as url, client_for(url) as client:
        yield client
        # The server never changed, so any difference was a false alarm.
        print(*(line for line in client.get("/metrics").text.splitlines() if "_total{outcome" in line), sep="\n")
        assert [metric(client, f"{check}_total", outcome="differed") for check in ("canaries", "audits")] == [0, 0]


@pytest.fixture
def oracle(target):
    return oracle_for(target.model)
