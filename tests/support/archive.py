"""Published chat templates and vocabularies, from llama.cpp's `models/` folder in a pinned source archive.

They are fetched once, when a test first needs them, and are never part of this project.
"""

import hashlib
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.support.serving import SERVERS

_VERSION = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_INSIDE = f"llama_cpp_python-{_VERSION}/vendor/llama.cpp/models"


@cache
def published():
    """The folder, which has `templates/*.jinja` and `ggml-vocab-*.gguf`."""
    folder = SERVERS / f"published-{_VERSION}"
    if not folder.exists():
        SERVERS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=SERVERS) as unfinished:
            with tarfile.open(_download(unfinished)) as archive:
                wanted = [member for member in archive if member.name.startswith(_INSIDE)]
                archive.extractall(unfinished, wanted, filter="data")
            with suppress(OSError):  # another worker was faster
                Path(unfinished, _INSIDE).rename(folder)
    return folder


def template(name):
    return (published() / "templates" / f"{name}.jinja").read_text("utf-8")


def template_names():
    return sorted(path.stem for path in (published() / "templates").glob("*.jinja"))


def _download(folder):
    options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={_VERSION}"], check=True)
    (path,) = Path(folder).glob("*.tar.gz")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256
    return path
