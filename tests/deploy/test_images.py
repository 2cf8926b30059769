import re
import tomllib

import pytest

from tests.deploy.images import stages
from tests.deploy.tools import DEPLOY, attempt
from tests.support.serving import ROOT


@pytest.mark.parametrize("file", ["Dockerfile", "kustomize/tgi/Dockerfile"])
def test_hadolint_finds_nothing(file):
    result = attempt("hadolint", "--no-color", "--failure-threshold", "style", DEPLOY / file)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("target", ["proxy", "engine"])
def test_the_user_is_a_number_that_the_kubelet_can_tell_from_root(target):
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", stages()[target].user)


def test_the_default_image_is_the_proxy_and_has_no_torch(image):
    installed = {folder.name.partition("-")[0] for folder in image.glob("lib/*/site-packages/*.dist-info")}
    assert list(stages())[-1] == "proxy"
    assert installed & {"logparity", "torch", "transformers", "triton"} == {"logparity", "transformers"}


def test_every_tag_is_the_projects_version():
    files = [ROOT / "docs/deployment.md", *(file for file in DEPLOY.rglob("*") if file.is_file())]
    pattern = r"(?:logparity:|logparity-engine:|appVersion: )(\d+\.[\d.]+)"
    tags = {tag for file in files for tag in re.findall(pattern, file.read_text())}
    assert tags == {tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]}
