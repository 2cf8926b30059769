"""The library's one error, and the one that its insides raise for a fault in what the user gave."""

from collections.abc import Iterator
from contextlib import contextmanager

_MISCONFIGURED = "misconfigured"


class LogparityError(Exception):
    """A request was refused or failed, or a file cannot be used.

    Go by the fields, since the wording of `message` may change. Any of them may be None.

    - `status`: the HTTP status; None if there was no reply
    - `code`: the kind of error, such as `context_length_exceeded`; `invalid_input` for your files and arguments
    - `param`: the field at fault
    - `clause`: the rule of the contract that could not be kept
    - `remedy`: what would help
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        clause: str | None = None,
        remedy: str | None = None,
    ):
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.clause = clause
        self.remedy = remedy


class CommandError(Exception):
    """A fault of the whole run, which the user must put right. No retry catches it."""


def at(place: str, error: LogparityError) -> LogparityError:
    """The same error, with where it happened."""
    fields = {name: value for name, value in vars(error).items() if name != "message"}
    return type(error)(f"{place}: {error.message}", **fields)


def misconfigured(message: str, remedy: str | None = None) -> LogparityError:
    return LogparityError(message, code=_MISCONFIGURED, remedy=remedy)


def may_pass(error: LogparityError) -> bool:
    """Whether the same request may well succeed later."""
    return error.code != _MISCONFIGURED and (error.status is None or error.status in (408, 429) or error.status >= 500)


@contextmanager
def as_public(*further: type[Exception]) -> Iterator[None]:
    """Around all that the library does, so that its users catch one kind of error."""
    kinds: tuple[type[Exception], ...] = (CommandError, *further)
    try:
        yield
    except kinds as error:
        raise LogparityError(str(error), code="invalid_input") from None
