"""The README, the guides and the examples, in front of a bare llama.cpp; and the guides with no server."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.guides.blocks import assert_shows, blocks_of, kernel, reader
from tests.support.serving import ROOT, SERVERS, free_port, proxy_in_process

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
EXAMPLES = {
    "benchmark.py": "normalize=none: 3 of 6 right",
    "classify.py": "8 rows labelled, 0 bad, of 8.",
    "distil.py": "line 2: 5 tokens",
    "gate.py": "through logparity: conformant",
}
# tests/agents runs the one that trains, since it needs the engine.
SCRIPTS = sorted(script for script in (ROOT / "examples").glob("*.py") if script.name != "train.py")


@pytest.fixture
def root(tmp_path):
    """It stands for the repository's."""
    for name in ("examples", "deploy"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


@pytest.fixture
def folder(target, root):
    if target.name != "llamacpp":
        pytest.skip("the pages show llama.cpp's output")
    return root


@pytest.fixture(scope="module")
def environment():
    tools = SERVERS / "kubectl"
    if not (tools / "bin/kubectl").exists():
        channel = ["--override-channels", "-c", "conda-forge", "kubernetes-client=1.34.3"]
        subprocess.run(["micromamba", "create", "-q", "-y", "-r", SERVERS / "mamba", "-p", tools, *channel], check=True)
    path = os.pathsep.join(map(str, (Path(sys.executable).parent, tools / "bin", os.environ["PATH"])))
    return os.environ | {"PATH": path, "COLUMNS": "110"}


def outputs_of(page, folder, environment, upstream):
    """Each block, with what it printed."""
    with ExitStack() as stack:
        port = str(free_port())
        if page.name == "README.md":  # `scripts/serve` stands for this, and `scripts/test` is CI's own command
            port = stack.enter_context(proxy_in_process("--upstream", upstream, "--no-access-log")).rpartition(":")[2]
        run = stack.enter_context(reader(folder, environment))
        for block in blocks_of(page):
            if not block.code.startswith("scripts/serve"):
                code = block.code.replace("8080", port).replace("http://localhost:8000", upstream)
                yield (
                    block,
                    run(replace(block, code=code)).replace(upstream, "http://localhost:8000").replace(port, "8080"),
                )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_prints_what_the_page_shows(page, folder, environment, upstream):
    with closing(outputs_of(page, folder, environment, upstream)) as outputs:
        for block, printed in outputs:
            assert block.shown != ""
            assert_shows(printed, block.shown or "")


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.stem)
def test_a_reader_without_a_server_gets_through(page, target, root, environment):
    """The README offers `scripts/serve` for one. A guide that it will not do for names another way."""
    if target.name != "engine":
        pytest.skip("it is for the engine")
    text = page.read_text()
    with ExitStack() as stack:
        if other_way := re.search(r"`(--engine \S+)` in place of `(.+?)`", text):
            text, upstream = text.replace(other_way[2], other_way[1]), "http://localhost:8000"
        else:
            upstream = stack.enter_context(proxy_in_process("--no-access-log"))
        (root / page.name).write_text(text)
        outputs = stack.enter_context(closing(outputs_of(root / page.name, root, environment, upstream)))
        assert [block.code for block, printed in outputs if block.shown and not printed] == []


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_an_example(script, folder, upstream):
    ended = subprocess.run([sys.executable, script, upstream], cwd=folder, capture_output=True, text=True)
    assert (ended.returncode, EXAMPLES[script.name] in ended.stdout) == (0, True), ended.stdout + ended.stderr


def test_results_show_themselves_in_a_notebook(folder, environment, upstream):
    with kernel(folder, environment) as cell:

        def shown(code):
            return "".join(output.get("data", {}).get("text/html", "") for output in cell(code))

        cell(f"import logparity; client, other = logparity.Client({upstream!r}), logparity.AsyncClient({upstream!r})")
        assert "99.9%" in shown("client.choose('The capital of France is', [' Paris', ' London'])")
        assert "> Toronto</span>" in shown("await other.score('It is Toronto')")
        outputs = cell("client.score_rows(['One two', 'Three four'])")
        assert any("0/2" in output.get("text", "") for output in outputs)  # the progress bar
