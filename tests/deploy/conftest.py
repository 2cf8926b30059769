import shutil
import uuid

import pytest

from tests.deploy.cluster import api_server, restricted_namespace
from tests.deploy.images import build_proxy
from tests.deploy.node import Node
from tests.deploy.tools import NEEDED


@pytest.hookimpl(tryfirst=True)  # before any fixture
def pytest_runtest_setup():
    if missing := [tool for tool in NEEDED if not shutil.which(tool)]:
        pytest.skip(f"scripts/test-deploy installs {', '.join(missing)}")


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    with api_server(home):
        yield home


@pytest.fixture
def namespace(cluster):
    return restricted_namespace(cluster, f"test-{uuid.uuid4().hex[:8]}")


@pytest.fixture(scope="package")
def image(tmp_path_factory):
    return build_proxy(tmp_path_factory.mktemp("image"))


@pytest.fixture
def node(image, tmp_path):
    return Node(tmp_path, image)
