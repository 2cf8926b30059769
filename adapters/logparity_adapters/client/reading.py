"""Reads a server's replies and errors, in every shape that servers give them."""

import re
from contextlib import ContextDecorator
from typing import Any

import orjson

from logparity_contract.errors import ApiError, ErrorCode, UpstreamFault
from logparity_contract.headers import ReplyHeaders

Data = bytes | bytearray

_CALLERS_FAULTS = range(400, 499)
_NOT_OF_THE_REQUEST = {401, 402, 403, 408, 413, 429}
_TRANSIENT = {429, 502, 503, 504}
_STATUS_OF_TYPE = {"validation": 400, ErrorCode.OVERLOADED: 429}
_OWN_NAMES = ("message", "type", "param", "code")
_NAME = re.compile("[a-z_]{1,64}")
_TRACEBACK = re.compile(r'\s*(Traceback \(most recent|File ").*', re.DOTALL)
# Under another status than they deserve: llama-cpp-python's 500 for a faulty field, and mlx-lm's 404 once it has died.
_STATUS_OF_WORDS = {re.compile(r"\d+ validation errors?:\n"): 400, re.compile("generation thread died$"): 502}
# llama.cpp and vLLM name no field for these.
_OF_THE_PROMPT = re.compile(r"Prompt contains invalid tokens|Token id -?\d+ is out of vocabulary")
_TOO_LONG = re.compile(
    r"context (length|size|window)|maximum allowed length|max_model_len|`inputs` (tokens|must have)", re.IGNORECASE
)


def cut_short() -> UpstreamFault:
    return UpstreamFault("The upstream's reply ended before it was complete.")


def is_objection(error: ApiError) -> bool:
    """Whether the server turned down this very request, as opposed to being away or wanting a key."""
    if error.is_transient or error.status in _NOT_OF_THE_REQUEST:
        return False
    return error.status in _CALLERS_FAULTS or (error.status == 502 and error.code == ErrorCode.UPSTREAM_ERROR)


def parse_reply(data: Data) -> Any:
    try:
        document = orjson.loads(memoryview(data))
    except orjson.JSONDecodeError:
        raise UpstreamFault("The upstream's reply is not JSON.") from None
    return check_reply(document)


def check_reply(document: Any) -> Any:
    """Raises the error that a reply with status 200 may state."""
    if not isinstance(document, dict | list):
        raise UpstreamFault("The upstream's reply is not a JSON object.")
    if error := _stated_error(document):
        raise error
    return document


def token_ids(listed: Any) -> list[int]:
    """For use under `expected_shape`."""
    if not isinstance(listed, list) or set(map(type, listed)) - {int}:
        raise TypeError("these are no token ids")
    return listed


class expected_shape(ContextDecorator):
    """Around code that reads a server's reply: a missing or mistyped field is the server's fault, not a crash."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, LookupError | TypeError | ValueError | AttributeError):
            problem = f"The upstream's reply has an unexpected shape ({type(error).__name__})."
            raise UpstreamFault(problem, is_suspicious=True) from error


def http_error(status: int, data: Data, headers: ReplyHeaders) -> ApiError:
    try:
        document = orjson.loads(memoryview(data))
    except orjson.JSONDecodeError:
        document = data[:200].decode(errors="replace")
    detail = document.get("detail", document) if isinstance(document, dict) else document
    if (error := _stated_error(document, status)) is None:
        error = _translate(status, str(detail), None)
        error.is_suspicious = status in (502, 503)  # a gateway's words: the server behind it may be restarting
    error.is_transient, error.headers = status in _TRANSIENT, headers
    return error


def _stated_error(document: Any, status: int | None = None) -> ApiError | None:
    """The error that a reply states: wrapped, flat or as bare text."""
    if not isinstance(document, dict):
        return None
    error = document if document.get("object") == "error" else document.get("error")
    if not error:
        return None
    if not isinstance(error, dict):
        error = {"message": error}
    code = error.get("code") or error.get("http_status_code") or _STATUS_OF_TYPE.get(str(document.get("error_type")))
    status = status or (code if type(code) is int else None)
    stated = _translate(status or 502, str(error.get("message")), error.get("param"))
    stated.is_transient = status in _TRANSIENT
    if stated.code is None and _is_name(code):
        stated.stated = {name: error[name] for name in ("type", "code") if _is_name(error.get(name))}
    if stated.status in _CALLERS_FAULTS:  # such as llama.cpp's `n_ctx`
        further = {name: said for name, said in error.items() if type(said) is int and name not in _OWN_NAMES}
        kind = {"type": error["type"]} if _is_name(error.get("type")) else {}
        stated.stated = {**stated.stated, **further, **kind}
    return stated


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and _NAME.fullmatch(value) is not None


def _translate(status: int, message: str, param: Any) -> ApiError:
    message = _TRACEBACK.sub("", message[:2000])  # it would show the server's paths
    message = message or "The upstream gave no reason."
    status = next((meant for words, meant in _STATUS_OF_WORDS.items() if words.match(message)), status)
    status = 400 if status in (422, 501) else 404 if status == 405 else status
    if status == 400 and _TOO_LONG.search(message):
        return ApiError(400, message, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
    if status in _CALLERS_FAULTS:
        param = param or ("prompt" if _OF_THE_PROMPT.match(message) else None)
        return ApiError(status, message, param=param if isinstance(param, str) else None)
    return ApiError(
        503 if status == 503 else 502, f"The upstream failed ({status}): {message}", code=ErrorCode.UPSTREAM_ERROR
    )
