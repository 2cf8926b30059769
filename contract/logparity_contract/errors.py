"""Every failure that a caller can see, in OpenAI's shape (F4)."""

from typing import Any


class ApiError(Exception):
    is_suspicious = False  # whether the upstream may no longer be what was probed

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    @property
    def denied(self) -> bool:
        return self.status in (401, 403)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class InvalidRequest(ApiError):
    def __init__(self, param: str, problem: str, *, code: str = "invalid_value") -> None:
        super().__init__(400, f"{param}: {problem}", param=param, code=code)


class Unsupported(ApiError):
    """The backend cannot give what a clause promises (F2)."""

    def __init__(self, clause: str, problem: str, remedy: str, *, param: str | None = None) -> None:
        super().__init__(400, f"{problem} (clause {clause}). {remedy}.", param=param, code="unsupported_by_backend")
        self.clause = clause


class UpstreamFault(ApiError):
    """The upstream failed, or answered with something that cannot be trusted."""

    def __init__(self, message: str, *, code: str = "upstream_error", is_suspicious: bool = False) -> None:
        super().__init__(502, message, code=code)
        self.is_suspicious = is_suspicious


class Drift(UpstreamFault):
    """Values that no distribution has, from a server that gave proper ones when it was probed."""

    def __init__(self, clause: str, problem: str) -> None:
        message = f"{problem} (clause {clause}). Was it restarted with other flags?"
        super().__init__(message, code="upstream_drift", is_suspicious=True)


class SetupError(ApiError):
    """A fault in the operator's settings, which waiting will not mend."""

    def __init__(self, message: str) -> None:
        super().__init__(500, message, code="misconfigured")


def over_budget(unit: str, budget: int) -> Unsupported:
    problem = f"The request needs more than its budget of {budget} upstream {unit}"
    return Unsupported("F2", problem, f"Split it, or raise --max-upstream-{unit}")


def no_such_route(path: str) -> Unsupported:
    return Unsupported("F1", f"The backend has no {path}", "Use /v1/chat/completions or /v1/completions")


def quoted(text: str, limit: int = 80) -> str:
    """Someone else's text, short and on one line, for use in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "…")
