"""Runs `logparity choose` in this process, in the current folder."""

import json
from pathlib import Path

from typer.testing import CliRunner

from logparity._cli import app

# The `.out` files there were written by release 3d91236.
FILES = Path(__file__).parent / "files"
A_OR_B = ("-o", "a", "-o", "b")


class Labeller:
    def __init__(self, url):
        self.url = url

    def run(self, *arguments, **options):
        result = CliRunner().invoke(app, ["choose", "--url", self.url, *map(str, arguments)], **options)
        assert "Traceback" not in result.output, result.output
        assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
        return result

    def __call__(self, content, *flags, name="rows.csv", template="{text}", options=A_OR_B, output="out.jsonl"):
        save(name, content)
        return self.run(template, *options, "--input", name, "--output", output, *flags)

    def task(self, task, rows, *flags):
        save("task.yaml", task)
        save("rows.jsonl", jsonl(rows))
        return self.run("--task", "task.yaml", "--input", "rows.jsonl", "--output", "out.jsonl", *flags)


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def written(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def texts(path="out.jsonl", field="text"):
    """None stands for a bad row."""
    return [None if "error" in record else record["row"][field] for record in written(path)]
