import os

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when first imported, which torch may do

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--live", metavar="NAME", help="run tests/live on this target alone")
    parser.addoption("--clients", action="store_true", help="with --live: install and run other projects' clients")
    parser.addoption("--record", action="store_true", help="with --live: rewrite that server's captures")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a model or a server run in one worker."""
    for item in items:
        target = getattr(item, "callspec", None) and item.callspec.params.get("target")
        item.add_marker(
            pytest.mark.xdist_group(target.name if item.path.parent.name == "live" else item.path.parent.name)
        )


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def oracle():
    from tests.support.oracle import oracle_for

    return oracle_for()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The oracle of a tiny random model; its `name` is the model's folder."""
    from tests.support.oracle import Oracle
    from tests.support.tiny import save_byte_level

    return Oracle(save_byte_level(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def tiny_sentencepiece(tmp_path_factory):
    """The folder of a model whose output layer has 64 ids more than its tokenizer."""
    from tests.support.tiny import save_sentencepiece

    return save_sentencepiece(tmp_path_factory.mktemp("sentencepiece"), padding=64)
