"""Files of other projects' git repositories, which no package holds. They are never part of this project.

`--checkouts FOLDER` names a folder with a clone of each repository, under the repository's name. Without it, the tests
that read them are skipped.
"""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMITS = {
    "arena-ai/structured-logprobs": "32ccf88ca8626e31e0e87cac3ddf7e0b08582c7f",
    "huggingface/text-generation-inference": "db931fcf42da018a3657580c64bf2720f167f9ab",
    "openai/openai-dotnet": "b3b4bbbc31cebef0f4978071d586856360173c89",
    "openai/openai-python": "e43b422412a9e96c9cc5192c61fffbe2d7e04836",
    "pydantic/pydantic-ai": "4fda38988f2939fa6ea9cdefcf120693e10ef491",
}


@dataclass(frozen=True)
class Checkout:
    """Reads the pinned commit, whichever is checked out."""

    folder: Path
    commit: str

    def read(self, path):
        return self._git("show", f"{self.commit}:{path}")

    def files_under(self, path):
        return self._git("ls-tree", "-r", "-z", "--name-only", self.commit, path).split("\0")[:-1]

    def _git(self, *arguments):
        return subprocess.run(["git", "-C", self.folder, *arguments], capture_output=True, check=True).stdout.decode()


def checkout(config, repository):
    given = config.getoption("--checkouts")
    if given is None:
        pytest.skip(f"needs --checkouts, with a clone of {repository}")
    return Checkout(Path(given, repository.partition("/")[2]), COMMITS[repository])
