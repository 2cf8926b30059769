"""Installs another project's client beside the servers, and runs a program with it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.serving import ROOT, SERVERS

PROGRAMS = Path(__file__).parent / "programs"
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_OFFLINE": "1",
    "DEEPEVAL_TELEMETRY_OPT_OUT": "1",
    "DEEPEVAL_UPDATE_WARNING_OPT_IN": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "VLLM_NO_USAGE_STATS": "1",
    "OPENAI_API_KEY": "none",
}


def install(name):
    subprocess.run([ROOT / "scripts/servers/serve", name, "--install"], check=True)


def run(*command, **variables):
    """In an empty folder, since clients leave logs and caches where they run."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | _OFFLINE | variables
    with tempfile.TemporaryDirectory() as folder:
        environment |= {"DSPY_CACHEDIR": folder, "XDG_DATA_HOME": folder}
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, cwd=folder)


def result_of(environment, program, *arguments, **variables):
    """The JSON on the program's last line."""
    install(environment)
    result = run(SERVERS / environment / "bin/python", PROGRAMS / program, *arguments, **variables)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


def report(client, given, true, tolerance):
    """Compares the numbers, and prints the figure for docs/clients.md."""
    gap = max(abs(one - other) for one, other in zip(given, true, strict=True))
    print(f"\n{client}: {len(given)} numbers, largest difference {gap:.1e}")
    assert gap <= tolerance
