"""Runs `score` and `compare` in this process."""

import json

from typer.testing import CliRunner

from logparity._cli import app
from tests.support.serving import free_port

NOWHERE = f"http://127.0.0.1:{free_port()}"


def run(*arguments, env=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=env)
    assert "Traceback" not in result.output, result.output
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return result


def document(*arguments):
    result = run(*arguments, "--json", "-")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def failure(*arguments):
    result = run(*arguments)
    assert result.exit_code == 2, result.output
    return result.stderr


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
