"""What the middleware and a handler share about one request."""

import os
import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError
from logparity_contract.headers import going_up
from logparity_contract.offload import offload
from logparity_proxy.config import Config
from logparity_proxy.models.audit import Sample
from logparity_proxy.models.registry import ModelRegistry
from logparity_proxy.models.weights import WeightUpdates
from logparity_proxy.web.bodies import parse_body

T = TypeVar("T")

SCOPE_KEY = "logparity.context"

TRAJECTORY_HEADER = "x-logparity-trajectory"

_KEY_HEADERS = ("x-api-key", "api-key")  # where Anthropic's and Azure's clients put the key
_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)


class OpenRoute(Route):
    """Needs no key and no slot, and is not recorded: an orchestrator's probes must be answered under overload."""


class TrainerRoute(Route):
    """Needs the trainer's key, where there is one."""


class ForeignRoute(Route):
    """Of an API whose clients expect errors in another shape than OpenAI's."""

    def __init__(self, path: str, endpoint: Callable[..., object], as_response: Callable[[ApiError], Response]) -> None:
        super().__init__(path, endpoint, methods=["POST"])
        self.as_response = as_response


class RequestContext:
    # Set on admission. The body is read by then, since an upload must not hold a slot.
    body: bytes
    models: ModelRegistry
    sample: Sample | None = None

    def __init__(self, scope: Scope, config: Config, updates: WeightUpdates) -> None:
        self.headers = headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        given_id = headers.get("x-request-id", "")
        self.id = given_id if _REQUEST_ID.fullmatch(given_id) else os.urandom(12).hex()
        self.policy = policy = config.policy
        self.keys = config.keys
        self.calibrations = config.calibrations
        self.caller = Caller(
            headers.get("authorization") or _bearer_of(headers),
            accepts_inexact=policy.marks_inexact,
            call_budget=policy.max_calls,
            request_id=self.id,
            headers=self.without_own_key(going_up(scope["headers"])),
            updates=updates,
        )

        self.is_trainer = False  # whether the caller has shown that key

        if (trajectory := headers.get(TRAJECTORY_HEADER)) is not None and scope["path"] in paths.GENERATING:
            scope["path"] = f"{paths.TRAJECTORIES}/{quote(trajectory, safe=':@=+') or '%20'}{scope['path']}"
        # Middleware runs before the router, and must know where the request is going.
        self.route, self.matched = find_route(scope["app"], scope)
        self.is_open = isinstance(self.route, OpenRoute)
        self.is_guarded = self.matched is not None and not self.is_open

        # The outcome, as it becomes known.
        self.status: int | None = None  # once the headers are sent
        self.repairs: str | None = None
        self.error: ApiError | None = None
        self.encode_error: Callable[[ApiError], bytes] | None = None  # for a stream that has begun

    def without_own_key(self, headers: dict[str, str]) -> dict[str, str]:
        for key in filter(None, (self.keys.own, self.keys.trainer)):
            headers = {name: value for name, value in headers.items() if key not in value.split()}
        return headers

    async def parse(self, read: Callable[[Json], T]) -> T:
        """What `read` makes of the body's JSON."""
        return await offload(4 * len(self.body), lambda: read(parse_body(self.body)))


def _bearer_of(headers: dict[str, str]) -> str | None:
    return next((f"Bearer {headers[name]}" for name in _KEY_HEADERS if headers.get(name)), None)


def context_of(request: Request) -> RequestContext:
    context: RequestContext = request.scope[SCOPE_KEY]
    return context


def find_route(app: Starlette, scope: Scope) -> tuple[Route | None, Scope | None]:
    """With what it adds to the scope. That is None where the path is known and the method is wrong."""
    partial = None
    for route in app.routes:
        match, added = route.matches(scope)
        if match is not Match.NONE and isinstance(route, Route):
            if match is Match.FULL:
                return route, added
            partial = partial or route
    return partial, None
