"""Every failure that a caller can see, in OpenAI's shape (F4)."""

from collections.abc import Mapping
from enum import StrEnum, auto
from types import MappingProxyType
from typing import Any

from logparity_contract import paths
from logparity_contract.clauses import Clause
from logparity_contract.headers import ReplyHeaders


class ErrorCode(StrEnum):
    """An error's `code`, which is its name in lower case."""

    # The request is at fault
    INVALID_JSON = auto()
    INVALID_VALUE = auto()
    INVALID_API_KEY = auto()
    UNKNOWN_ROUTE = auto()
    MODEL_NOT_FOUND = auto()
    CONTEXT_LENGTH_EXCEEDED = auto()
    BODY_TOO_LARGE = auto()
    MEMORY_LIMIT_EXCEEDED = auto()
    UNSUPPORTED_ENCODING = auto()
    UPLOAD_TIMEOUT = auto()
    CLIENT_LEFT = auto()

    # The backend cannot serve it
    UNSUPPORTED_BY_BACKEND = auto()

    # A trajectory cannot take it
    TRAJECTORY_NOT_FOUND = auto()
    TRAJECTORY_CONFLICT = auto()
    TRAJECTORY_STORE_FULL = auto()

    # The upstream failed
    UPSTREAM_ERROR = auto()
    UPSTREAM_UNREACHABLE = auto()
    UPSTREAM_TIMEOUT = auto()
    UPSTREAM_DRIFT = auto()
    UPSTREAM_RESTARTED = auto()
    WEIGHTS_CHANGED = auto()
    REPLY_TOO_LARGE = auto()

    # The proxy cannot serve now
    NOT_READY = auto()
    OVERLOADED = auto()
    SHUTTING_DOWN = auto()
    MISCONFIGURED = auto()
    TOKENIZER_UNAVAILABLE = auto()
    INTERNAL_ERROR = auto()


class ApiError(Exception):
    is_suspicious = False  # whether the upstream may no longer be what was probed
    is_transient = False  # whether the same call may well succeed if it is made again
    # What the upstream said with it: its headers, and its own `type` and `code`, by which clients decide on a retry.
    headers: ReplyHeaders = MappingProxyType({})
    stated: Mapping[str, str | int] = MappingProxyType({})

    def __init__(
        self,
        status: int,
        problem: str,
        *,
        param: str | None = None,
        code: ErrorCode | None = None,
        clause: Clause | None = None,
        remedy: str | None = None,
    ) -> None:
        """`message` has the problem, the clause and the remedy, for clients that show nothing else."""
        self.problem = f"{problem.removesuffix('.')} (clause {clause})." if clause else problem
        self.message = f"{self.problem} {remedy}." if remedy else self.problem
        super().__init__(self.message)
        self.status = status
        self.param = param
        self.code = code
        self.clause = clause
        self.remedy = remedy

    @property
    def denied(self) -> bool:
        return self.status in (401, 403)

    @property
    def is_inconclusive(self) -> bool:
        """Whether it says nothing of what the server does with such a request."""
        return self.is_transient or self.denied or self.code in _NO_ANSWER

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        ours = {name: value for name, value in (("clause", self.clause), ("remedy", self.remedy)) if value}
        return {"error": {**error, **self.stated, **ours}}


_NO_ANSWER = {
    ErrorCode.UPSTREAM_UNREACHABLE,
    ErrorCode.UPSTREAM_TIMEOUT,
    ErrorCode.UPSTREAM_RESTARTED,
    ErrorCode.WEIGHTS_CHANGED,
    ErrorCode.OVERLOADED,
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class InvalidRequest(ApiError):
    def __init__(self, param: str, problem: str, *, code: ErrorCode = ErrorCode.INVALID_VALUE) -> None:
        super().__init__(400, f"{param}: {problem}", param=param, code=code)
        self.problem = problem


class Unsupported(ApiError):
    """The backend cannot give what a clause promises (F2)."""

    clause: Clause

    def __init__(self, clause: Clause, problem: str, remedy: str, *, param: str | None = None) -> None:
        super().__init__(400, problem, param=param, code=ErrorCode.UNSUPPORTED_BY_BACKEND, clause=clause, remedy=remedy)


class UpstreamFault(ApiError):
    """The upstream failed, or answered with something that cannot be trusted."""

    def __init__(
        self,
        problem: str,
        *,
        code: ErrorCode = ErrorCode.UPSTREAM_ERROR,
        is_suspicious: bool = False,
        clause: Clause | None = None,
        remedy: str | None = None,
    ) -> None:
        super().__init__(502, problem, code=code, clause=clause, remedy=remedy)
        self.is_suspicious = is_suspicious


class Drift(UpstreamFault):
    """Values that no distribution has, from a server that gave proper ones when it was probed."""

    def __init__(self, clause: Clause, problem: str) -> None:
        remedy = "Check whether it was restarted with another model or other flags"
        super().__init__(problem, code=ErrorCode.UPSTREAM_DRIFT, is_suspicious=True, clause=clause, remedy=remedy)


class SetupError(ApiError):
    """A fault in the operator's settings, which waiting will not cure."""

    def __init__(self, problem: str, remedy: str | None = None, *, setting: str | None = None) -> None:
        """The `setting` at fault becomes `param`, so that a command with other flags can give a remedy of its own."""
        super().__init__(500, problem, param=setting, code=ErrorCode.MISCONFIGURED, remedy=remedy)


class NoTokenizer(SetupError):
    """A model's tokenizer is missing, unreadable or wrong. Its files may yet appear, and much can do without it."""

    def __init__(self, message: str, *, is_on_its_way: bool = False) -> None:
        super().__init__(message)
        self.status, self.code = 503, ErrorCode.TOKENIZER_UNAVAILABLE
        self.is_on_its_way = is_on_its_way


def over_budget(unit: str, budget: int) -> Unsupported:
    problem = f"The request needs more than its budget of {budget} upstream {unit}"
    return Unsupported(Clause.F2, problem, f"Split it, or raise --max-upstream-{unit}")


def overloaded(cause: str) -> ApiError:
    return ApiError(503, f"The proxy is overloaded: {cause}.", code=ErrorCode.OVERLOADED)


def other_prompt(read: int, sent: int) -> ApiError:
    if read < sent:
        problem = f"The upstream read only {read} of the prompt's {sent} tokens."
        return ApiError(400, problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
    return UpstreamFault(f"The upstream read {read} tokens for a prompt of {sent}.", clause=Clause.T4)


def stray_token() -> Drift:
    return Drift(Clause.T1, "The upstream gave a token outside its vocabulary")


def no_such_route(path: str) -> Unsupported:
    return Unsupported(Clause.F1, f"The backend has no {path}", f"Use {paths.CHAT} or {paths.COMPLETIONS}")


def quoted(text: str, limit: int = 80) -> str:
    """Someone else's text, short and on one line, for use in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "…")


def upstream_restarted() -> ApiError:
    problem = "The upstream went away during this request."
    return ApiError(503, problem, code=ErrorCode.UPSTREAM_RESTARTED, clause=Clause.F6, remedy="Send it again")
