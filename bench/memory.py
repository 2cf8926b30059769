"""A process's memory, as Linux reports it."""

import re
from pathlib import Path


def megabytes(field: str, process: int | str = "self") -> float:
    """`field` is one of /proc's, such as VmRSS or VmHWM. A process that has just ended has none, and gives 0."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0
