"""The log, on standard error: one JSON object a line, or text for people."""

import logging
import sys
import traceback
from datetime import UTC, datetime

import orjson

from logparity._server.settings import ServeSettings


def configure_logs(settings: ServeSettings) -> None:
    is_text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Text() if is_text else _Json())
    logging.basicConfig(handlers=[handler])
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.getLogger("logparity").setLevel(logging.INFO)
    logging.getLogger("logparity.access").setLevel(logging.INFO if settings.access_log else logging.WARNING)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return getattr(record, "fields", {})


def _failure(record: logging.LogRecord) -> str | None:
    """Where it was raised and its type, without its message, which may quote a prompt or a key."""
    if not record.exc_info or record.exc_info[0] is None:
        return None
    return "".join(traceback.format_tb(record.exc_info[2])) + record.exc_info[0].__qualname__


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = " ".join([record.getMessage(), *(f"{name}={value}" for name, value in _fields(record).items())])
        return "\n".join(filter(None, (line, _failure(record))))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        line = {"time": time, "level": level, "message": record.getMessage(), **_fields(record)}
        if failure := _failure(record):
            line["traceback"] = failure
        return orjson.dumps(line).decode()
