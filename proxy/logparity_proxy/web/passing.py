"""The routes that `--pass-through` names."""

import re
from collections.abc import Awaitable, Callable, Sequence
from fnmatch import translate

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]

# These show a server's launch arguments with its keys, run code in it, or show other callers' prompts.
_REVEALING = frozenset(
    {"server_info", "get_server_info", "get_server_args", "get_internal_state", "set_internal_state"}
    | {"collective_rpc", "dumper", "workers", "slots"}
)
_PLAIN_PATH = re.compile(r"(/[\w~@:=+-][\w~@:=+.-]*)+/?", re.ASCII)


def is_plain(path: str) -> bool:
    """Whether no server or gateway could read it as another path, as they do with `..`, `//`, `%` and `;`."""
    return _PLAIN_PATH.fullmatch(path) is not None


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    wildcards = [re.compile(translate(pattern)) for pattern in patterns if "*" in pattern]

    def matches(path: str) -> bool:
        if path in patterns:
            return True
        is_safe = is_plain(path) and _REVEALING.isdisjoint(path.lower().split("/"))
        return is_safe and any(wildcard.match(path) for wildcard in wildcards)

    return matches


class PassedRoute(Route):
    """Takes what the patterns match, but never a path of the `own` routes, whatever its method."""

    def __init__(
        self, patterns: Sequence[str], endpoint: Callable[[Request], Awaitable[Response]], own: Sequence[Route]
    ) -> None:
        super().__init__("/{path:path}", endpoint, methods=METHODS)
        self._is_named = matcher(patterns)
        self._own = tuple(own)

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        path = scope["path"]
        if self._is_named(path) and not any(route.path_regex.match(path.rstrip("/")) for route in self._own):
            return super().matches(scope)
        return Match.NONE, {}
