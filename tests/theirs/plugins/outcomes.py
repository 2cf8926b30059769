"""A plugin for a server's own suite: runs only the tests in the file $ONLY, if any, and writes $OUTCOMES."""

import json
import os
from pathlib import Path

_outcomes = {}


def pytest_collection_modifyitems(items):
    if only := os.environ.get("ONLY"):
        wanted = set(json.loads(Path(only).read_text()))
        items[:] = [item for item in items if item.nodeid in wanted]


def pytest_runtest_logreport(report):
    if report.failed:
        _outcomes[report.nodeid] = report.longreprtext[-1500:]
    elif report.when == "call" and report.passed:
        _outcomes[report.nodeid] = "passed"


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES"]).write_text(json.dumps(_outcomes))
