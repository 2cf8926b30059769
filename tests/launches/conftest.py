import pytest

from tests.launches import files


def pytest_collection_modifyitems(config, items):
    """Each test names the server that it launches."""
    live = config.getoption("--live")
    others = [item for item in items if (mark := item.get_closest_marker("server")) and mark.args != (live,)]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Holds the files that flags name."""
    folder = tmp_path_factory.mktemp("launch")
    files.write_all(folder)
    return folder
