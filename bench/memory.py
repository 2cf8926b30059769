"""A process's memory, as Linux reports it."""

import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path


def megabytes(field: str, process: int | str = "self") -> float:
    """`field` is one of /proc's, such as VmRSS or VmHWM. A process that has just ended has none, and gives 0."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def peak_of(command: Sequence[str | Path]) -> tuple[float, float]:
    """Runs it, and gives its most megabytes and its seconds."""
    started, peak = time.monotonic(), 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:  # the child's own figure; rusage would count the fork of this process
            peak = max(peak, megabytes("VmHWM", process.pid))
            time.sleep(0.02)
    assert process.returncode == 0
    return peak, time.monotonic() - started
