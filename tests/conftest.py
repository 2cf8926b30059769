import os

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when first imported, which torch may do

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# A test that loads a model in another way is marked `model`.
_MODEL_FIXTURES = {"oracle", "tiny", "tiny_sentencepiece", "target"}

_LIVE_SUITES = ("zoo", "families", "launches", "clients", "images", "theirs", "dropin", "guides", "agents")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that need a model or Triton")
    parser.addoption("--live", metavar="NAME", help="run tests/live on this target alone")
    parser.addoption("--zoo", action="store_true", help="with --live: the zoo's models in place of the usual one")
    parser.addoption("--zoo-model", choices=("thinker", "pieces"), help="only this one of them")
    parser.addoption("--families", action="store_true", help="with --live: models with published chat templates")
    parser.addoption("--family", action="append", metavar="NAME", help="only this one of them; may be repeated")
    parser.addoption("--random", type=int, default=0, metavar="COUNT", help="with --live: random requests")
    parser.addoption("--seed", type=int, action="append", help="for --random; 0 by default, and may be repeated")
    parser.addoption("--launches", action="store_true", help="with --live: that server under other flags")
    parser.addoption("--clients", action="store_true", help="with --live: install and run other projects' clients")
    parser.addoption("--images", action="store_true", help="with --live: a vision model, and prompts with pictures")
    parser.addoption("--their-tests", action="store_true", help="with --live: the server's own tests, bare and proxied")
    parser.addoption("--drop-in", action="store_true", help="with --live: the server's own fields, routes and adapters")
    parser.addoption("--guides", action="store_true", help="with --live: the docs' code, and the installed library")
    parser.addoption("--agents", action="store_true", help="with --live: agents' episodes, and their training samples")
    parser.addoption("--record", action="store_true", help="with --live: rewrite that server's captures")
    parser.addoption("--checkouts", metavar="FOLDER", help="clones of the repositories in tests/support/checkouts.py")


def pytest_ignore_collect(collection_path, config):
    """These need a real server, or install other projects."""
    is_live = collection_path.name in _LIVE_SUITES
    return (is_live and config.getoption("--live") is None) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if _needs_a_model(item)])
        items[:] = [item for item in items if not _needs_a_model(item)]
        return
    for item in items:  # tests that share a model or a server run in one worker
        folder = item.path.parent.name
        group = item.callspec.params["target"].name if folder == "live" else folder
        is_interpreted = folder == "localengine" and "[triton" in item.name  # these share nothing, and take a minute
        item.add_marker(pytest.mark.xdist_group(item.name if is_interpreted else group))


def _needs_a_model(item):
    """Triton's interpreter and compiler count too, and so do the heavy tests, since they are as slow as a model."""
    in_triton = "in_triton" in item.fixturenames or "[triton" in item.name
    is_marked = item.get_closest_marker("model") or item.get_closest_marker("heavy")
    return bool(in_triton or _MODEL_FIXTURES.intersection(item.fixturenames) or is_marked)


@pytest.fixture(scope="session", autouse=True)
def _parse_each_tokenizer_once():
    """Parsing one is most of a proxy's start, and the tests start hundreds."""
    from logparity_adapters.tokenizing import tokenizer

    read_codec, parsed = tokenizer.read_codec, {}

    def read_once(path):
        content = path.read_bytes()
        if content not in parsed:
            parsed[content] = read_codec(path)
        return parsed[content]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "read_codec", read_once)
        yield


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
