"""How much memory this process may have, where the operator has not said."""

import os
from contextlib import suppress
from pathlib import Path

_UNKNOWN = 4 * 2**30
# A container sees its own control group at the root: of version 2, or of version 1.
_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def default_limit() -> int:
    """The container's limit, or else half of the machine."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2 * _UNKNOWN
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # no limit is written as `max`, or as a huge number
            if (limit := int(file.read_text())) < machine:
                return limit
    return machine // 2
