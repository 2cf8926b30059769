import pytest

from tests.labelling.running import Labeller
from tests.support.instant_choices import InstantChoices
from tests.support.serving import in_thread


@pytest.fixture(scope="package")
def _instant():
    instant = InstantChoices()
    with in_thread(instant) as instant.url:
        yield instant


@pytest.fixture
def server(_instant):
    _instant.reset()
    return _instant


@pytest.fixture
def label(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Labeller(server.url)
