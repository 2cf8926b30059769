"""Runs the real command on real models, for the two scripts that measure with it."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.live.targets import TARGETS


def report_on(*arguments):
    """The JSON report of `logparity check`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, "-m", "logparity", "check", *map(str, arguments), "--json", path]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert path.exists(), finished.stderr
        return json.loads(path.read_text())


def with_verdict(report, *verdicts):
    return {case["id"]: case for case in report["cases"] if case["verdict"] in verdicts}


def describe(case):
    return f"{case['id']}: " + (case["reason"] or f"expected {case['expected']}; actual {case['actual']}")


@contextmanager
def llamacpp(weights):
    with patch.dict(os.environ, QUANT=weights), TARGETS["llamacpp"].upstream() as url:
        yield url
