"""Runs a page's code blocks in order, as a reader would, and holds each against the `text` block after it."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import pytest
from jupyter_client.manager import KernelManager
from markdown_it import MarkdownIt

_NUMBER = re.compile(r"-?\d+\.?\d*(?:e-\d+)?")


@dataclass
class Block:
    language: str
    code: str
    shown: str | None = None


def blocks_of(page):
    blocks = []
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence" and token.info == "text":
            blocks[-1].shown = token.content
        elif token.type == "fence":
            assert token.info in ("sh", "python"), f"{page.name} has a block in {token.info!r}, which nothing runs"
            blocks.append(Block(token.info, token.content))
    return blocks


def assert_shows(printed, shown):
    """The shown lines come in that order. A number may be off in its last digit, as on another CPU."""
    lines = iter(printed.splitlines())
    for wanted in shown.splitlines():
        if wanted.strip() not in ("", "..."):
            assert any(_is_alike(line, wanted) for line in lines), f"{wanted!r} is not in:\n{printed}"


def _is_alike(line, wanted):
    if _NUMBER.sub("#", line).split() != _NUMBER.sub("#", wanted).split():
        return False
    pairs = zip(_NUMBER.findall(line), _NUMBER.findall(wanted), strict=True)
    return all(float(one) == pytest.approx(float(other), abs=_slack(other)) for one, other in pairs)


def _slack(number):
    decimals = len(number.partition(".")[2])
    return max(2e-3, 1.5 * 10**-decimals) if decimals else 0.004 * abs(float(number))


@contextmanager
def reader(folder, environment):
    """Yields a function that runs a block and returns what it printed. Python runs in a real Jupyter kernel."""
    with ExitStack() as stack:
        kernels = []

        def run(block):
            if block.language == "sh":
                return _in_a_shell(block.code, folder, environment, stack)
            kernels[:] = kernels or [stack.enter_context(kernel(folder, environment))]
            return "".join(
                output.get("text", "") for output in kernels[0](block.code) if output.get("name") == "stdout"
            )

        yield run


def _in_a_shell(code, folder, environment, stack):
    """What it leaves in the background runs on until the page ends."""
    output = stack.enter_context(tempfile.NamedTemporaryFile("a+"))  # noqa: SIM115
    options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
    process = subprocess.Popen(["bash", "-e", "-o", "pipefail", "-c", code], start_new_session=True, **options)
    stack.callback(_end_group, process.pid)
    status = process.wait(600)
    output.seek(0)
    printed = output.read()
    assert status == 0, printed
    return printed


def _end_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)


@contextmanager
def kernel(folder, environment):
    """Yields a function that runs a cell, and returns the contents of its outputs."""
    manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env=environment)
    client = manager.client()
    client.start_channels()

    def run(code):
        outputs = []
        reply = client.execute_interactive(code, timeout=600, output_hook=lambda one: outputs.append(one["content"]))
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"].get("traceback", ()))
        return outputs

    try:
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
