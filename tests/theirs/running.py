"""Runs a server's own API tests, bare and behind the proxy, and finds those that pass only bare."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

PLUGINS = Path(__file__).parent / "plugins"
_TRIES = 3  # many of the tests sample without a seed


def outcomes_of(command, variables, *, cwd, only=None):
    """For each test that ran, "passed" or the end of its report."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"OUTCOMES": Path(folder, "outcomes.json")}
        if only is not None:
            files["ONLY"] = Path(folder, "only.json")
            files["ONLY"].write_text(json.dumps(sorted(only)))
        environment = {name: str(value) for name, value in (os.environ | variables | files).items()}
        options = ["-q", "--tb=short", "--show-capture=no", "-p", "outcomes", "-p", "no:cacheprovider"]
        result = subprocess.run([*command, *options], cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode in (0, 1), result.stdout[-3000:] + result.stderr
        return json.loads(files["OUTCOMES"].read_text())


def passed(outcomes):
    return {name for name, outcome in outcomes.items() if outcome == "passed"}


def worse_behind_the_proxy(run, expected):
    """`run(is_proxied, only)` gives outcomes. Returns the reports by test, apart from those whose failure is chance."""
    bare = run(False, None)
    proxied = run(True, passed(bare))
    assert proxied.keys() == passed(bare)
    worse = {name: report for name, report in proxied.items() if report != "passed"}
    for _ in range(_TRIES - 1):
        if doubtful := {name for name in worse if function_of(name) not in expected}:
            by_chance = passed(run(True, doubtful)) | (doubtful - passed(run(False, doubtful)))
            print("By chance:", *by_chance)
            worse = {name: report for name, report in worse.items() if name not in by_chance}
    print(f"\n{len(bare)} tests: {len(passed(bare))} pass bare, and {len(worse)} of those fail behind the proxy")
    print(*(f"{name}\n{'' if function_of(name) in expected else report}" for name, report in worse.items()), sep="\n")
    return worse, len(passed(bare))


def function_of(name):
    return name.partition("[")[0].rpartition("::")[2]
