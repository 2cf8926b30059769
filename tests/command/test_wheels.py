"""An install needs no compiler: every dependency has a wheel, as uv resolves them for other machines."""

import subprocess
import sys

import pytest

from tests.support.serving import ROOT

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def uv(tmp_path_factory):
    """pip cannot stand in for it, since it reads markers as the running Python's."""
    folder = tmp_path_factory.mktemp("uv")
    subprocess.run([sys.executable, "-m", "pip", "install", "-qq", "--target", folder, "uv==0.13.15"], check=True)
    return folder / "bin" / "uv"


@pytest.mark.parametrize(
    ("python", "platform", "extras"),
    [
        ("3.15", "x86_64-manylinux_2_39", ()),  # orjson's need this glibc
        ("3.15", "aarch64-apple-darwin", ()),
        ("3.13", "x86_64-apple-darwin", ()),
        ("3.11", "x86_64-manylinux_2_28", ("engine",)),
        ("3.13", "aarch64-manylinux_2_28", ("engine",)),
        ("3.13", "aarch64-apple-darwin", ("engine",)),
        ("3.13", "x86_64-pc-windows-msvc", ("engine",)),
    ],
)
def test_every_dependency_has_a_wheel(uv, python, platform, extras, tmp_path, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    command = [uv, "pip", "compile", ROOT / "pyproject.toml", "--no-config", "--only-binary", ":all:"]
    command += ["--python", sys.executable, "--python-version", python, "--python-platform", platform]
    command += ["--cache-dir", tmp_path, *(f"--extra={extra}" for extra in extras)]
    resolved = subprocess.run(command, capture_output=True, text=True)
    assert resolved.returncode == 0, resolved.stderr
    assert "starlette==" in resolved.stdout
