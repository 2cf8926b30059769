"""Tries a grammar in a process of its own, before the server's process reads it.

llguidance's compiler recurses on the native stack, and some of its steps have no budget. What a schema costs there
does not show in its shape, so it is measured: a child compiles it under limits, and only the child can die of it.
A trial cannot visit every mask. Masks have a budget, but a long pattern outruns it, so patterns are also counted.
Windows has no such limits and no such signals: there the child has only its stack and a time-out.

This file is also the child's program, so it imports nothing of ours.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MAX_BYTES = 2**20
# One step through a pattern such as a?a?a?... takes time and memory by the square of its length.
_LONGEST_PATTERN, _ALL_PATTERNS = 2048, 32_768
STACK_BYTES = 4 * 2**20
_MEMORY_BYTES = 512 * 2**20
# Of the processor in user mode, so that neither a busy machine nor one that is slow to hand out memory refuses more.
_SECONDS = 2
_SECONDS_WITH_KERNEL = 15
_HAS_LIMITS = hasattr(signal, "setitimer")
_WAIT_SECONDS = 60 if _HAS_LIMITS else _SECONDS_WITH_KERNEL
_EXCEPTION = 1  # the status of a child that Python has ended
# Masks are computed, and grammars freed, on threads whose stacks we do not choose.
_SMALL_STACK_BYTES = 256 * 2**10

_TOO_DEEP = (
    f"is too deep for the {STACK_BYTES >> 20} MiB of stack that a grammar may use; "
    "shorten its chains of $ref, or give its objects fewer properties"
)
_TOO_SLOW = f"takes more than {_SECONDS} seconds to compile; use fewer patterns, or fewer of allOf and anyOf"
_TOO_WIDE = f"takes more than {_MEMORY_BYTES >> 20} MiB to compile; use fewer patterns, or fewer of allOf and anyOf"
_CAUSES = {
    "SIGSEGV": _TOO_DEEP,
    "SIGBUS": _TOO_DEEP,
    "SIGVTALRM": _TOO_SLOW,
    "SIGXCPU": _TOO_SLOW,
    "SIGABRT": _TOO_WIDE,  # as Rust ends when an allocation fails
}


def excess(source: bytes) -> str | None:
    """The limit that the grammar passes, if any. One that is merely invalid passes none."""
    if len(source) > _MAX_BYTES:
        return f"makes a grammar of {len(source)} bytes, and the limit is {_MAX_BYTES}"
    lengths = list(map(len, _patterns(source)))
    if max(lengths, default=0) > _LONGEST_PATTERN:
        return f"has a pattern of {max(lengths)} characters, and the limit is {_LONGEST_PATTERN}"
    if sum(lengths) > _ALL_PATTERNS:
        return f"has patterns of {sum(lengths)} characters in all, and the limit is {_ALL_PATTERNS}"
    command = [sys.executable, "-P", __file__]
    try:
        child = subprocess.run(command, input=source, capture_output=True, timeout=_WAIT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        if _HAS_LIMITS:  # the machine is busy, or the child would have met its own limit
            raise
        return _TOO_SLOW
    if (cause := _cause_of(child.returncode)) is None and child.returncode:
        raise RuntimeError(f"The trial of a grammar ended with status {child.returncode}: {child.stderr[-500:]!r}")
    return cause


def _cause_of(status: int) -> str | None:
    if not _HAS_LIMITS:
        return None if status in (0, _EXCEPTION) else _TOO_DEEP
    return next((cause for name, cause in _CAUSES.items() if status == -getattr(signal, name)), None)


def _patterns(source: bytes) -> set[str]:
    """From every object, since a `$ref` can make a schema of any."""
    found: set[str] = set()

    def note(holder: dict[str, Any]) -> dict[str, Any]:
        if isinstance(pattern := holder.get("pattern"), str):
            found.add(pattern)
        if isinstance(keyed := holder.get("patternProperties"), dict):
            found.update(keyed)
        return holder

    json.loads(source, object_hook=note)
    return found


def _try(source: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    matchers: list[LLMatcher] = []
    _on_stack(STACK_BYTES, lambda: matchers.append(LLMatcher(LLTokenizer("byte"), source, log_level=0)))
    _on_stack(_SMALL_STACK_BYTES, lambda: matchers.pop().deep_copy().compute_bitmask())


def _on_stack(size: int, work: Callable[[], object]) -> None:
    threading.stack_size(size)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def _set_limits() -> None:
    import resource

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: _SECONDS_WITH_KERNEL, resource.RLIMIT_AS: _MEMORY_BYTES}
    for kind, most in limits.items():
        with suppress(ValueError, OSError):  # the limit is lower already, or the system has none of this kind
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)


if __name__ == "__main__":
    threading.excepthook = lambda _: os._exit(_EXCEPTION)
    if _HAS_LIMITS:
        _set_limits()
    _try(sys.stdin.buffer.read().decode())
