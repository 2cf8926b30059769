"""How `choose`, `score` and `compare` end: with their reports, or with an error and its exit status."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import orjson
import typer
from rich.console import Console

from logparity._errors import CommandError, LogparityError
from logparity._reports.text import visible
from logparity_contract.entries import Json

_FAILED, _INTERRUPTED = 2, 130
_STANDARD_OUTPUT = Path("-")


@contextmanager
def failing_plainly(when_interrupted: str = "") -> Iterator[None]:
    try:
        yield
    except (CommandError, LogparityError) as error:
        typer.echo(f"logparity: {visible(error)}", err=True)
        raise typer.Exit(_FAILED) from None
    except KeyboardInterrupt:
        typer.echo(f"logparity: interrupted.{when_interrupted}", err=True)
        raise typer.Exit(_INTERRUPTED) from None
    except BrokenPipeError:  # as after `| head`
        raise typer.Exit(_FAILED) from None
    except Exception:
        # Python's own status for a crash is 1, which here means that a limit was passed, or that a row was bad.
        typer.echo("\n".join(map(visible, traceback.format_exc().split("\n"))), err=True)
        raise typer.Exit(_FAILED) from None


@dataclass(frozen=True, slots=True)
class Reports:
    json: Path | None
    html: Path | None

    def check(self, *inputs: Path | None) -> None:
        """Before the run, so that a typing error does not cost one."""
        taken = {path.resolve() for path in inputs if path}
        for path in filter(None, (self.json, self.html)):
            if path.resolve() in taken:
                raise CommandError(f"{path} is named twice; each report needs a file of its own.")
            taken.add(path.resolve())
            is_writable = not path.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
            if path != _STANDARD_OUTPUT and not is_writable:
                raise CommandError(f"Cannot write {path}: it must be a file in a folder that exists and is writable.")

    def save(self, result: Json, as_page: Callable[[], Iterable[str]]) -> None:
        if self.json:
            _write(self.json, _as_json(result))
        if self.html:
            _write(self.html, map(str.encode, as_page()))

    def write(self, result: Json, as_page: Callable[[], Iterable[str]], show: Callable[[Console], None]) -> None:
        self.save(result, as_page)
        if _STANDARD_OUTPUT not in (self.json, self.html):
            show(Console(highlight=False))


def _as_json(result: Json) -> Iterator[bytes]:
    """A score's `tokens` come last, one at a time."""
    if not isinstance(tokens := result.get("tokens"), Iterable):
        yield orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE)
        return
    yield orjson.dumps(result | {"tokens": []}).removesuffix(b"]}")
    yield from (b"," * bool(at) + orjson.dumps(token) for at, token in enumerate(tokens))
    yield b"]}\n"


def _write(path: Path, parts: Iterable[bytes]) -> None:
    if path == _STANDARD_OUTPUT:
        sys.stdout.buffer.writelines(parts)
        sys.stdout.buffer.flush()
        return
    try:
        with path.open("wb") as file:
            file.writelines(parts)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None
