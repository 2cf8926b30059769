"""The README's first example, run as a reader would run it."""

import re
import subprocess
import sys

from tests.support.serving import ROOT


def assert_first_example_prints_what_it_shows(url):
    code, shown = re.search(
        r"```python\n(from openai.*?)```\s*```text\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    ).groups()
    command = [sys.executable, "-c", code.replace("http://127.0.0.1:8080", url)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == shown, printed
