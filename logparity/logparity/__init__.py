"""Logprobs with one meaning on every server.

These names, `logparity.ray` and the `logparity` command are the public interface.
Every other module and package is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logparity._client.calibrating import calibrate
    from logparity._client.checking import CheckReport, check
    from logparity._client.clients import AsyncClient, Client
    from logparity._client.comparing import Comparison, compare, compare_rollouts
    from logparity._client.rows import Rows
    from logparity._client.trainers import for_prime_rl, for_trl, for_verl
    from logparity._client.trajectories import Trajectory
    from logparity._errors import LogparityError
    from logparity._results import Choices, Decision, Option, Score, Token
    from logparity._server.middleware import Middleware

__all__ = [
    "AsyncClient",
    "CheckReport",
    "Choices",
    "Client",
    "Comparison",
    "Decision",
    "LogparityError",
    "Middleware",
    "Option",
    "Rows",
    "Score",
    "Token",
    "Trajectory",
    "calibrate",
    "check",
    "compare",
    "compare_rollouts",
    "for_prime_rl",
    "for_trl",
    "for_verl",
]

# Each is imported when it is first used, so that `logparity --help` starts at once.
_HOMES = {
    "_client.calibrating": ("calibrate",),
    "_client.checking": ("CheckReport", "check"),
    "_client.clients": ("AsyncClient", "Client"),
    "_client.comparing": ("Comparison", "compare", "compare_rollouts"),
    "_client.rows": ("Rows",),
    "_client.trainers": ("for_prime_rl", "for_trl", "for_verl"),
    "_client.trajectories": ("Trajectory",),
    "_errors": ("LogparityError",),
    "_results": ("Choices", "Decision", "Option", "Score", "Token"),
    "_server.middleware": ("Middleware",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
