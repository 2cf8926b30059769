"""Asks the question of each row, and tells a row's own faults from those of the run."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Iterable
from dataclasses import asdict, dataclass

import orjson

from logparity._client import AsyncClient, Normalize
from logparity._in_order import in_order
from logparity._labelling.template import BadRow, Template
from logparity._reading import CommandError, Row
from logparity._results import Choices, LogparityError, may_pass
from logparity_contract.clauses import Clause
from logparity_contract.errors import ErrorCode

_PAUSES = (0.5, 1, 2, 4, 8)  # seconds before each retry


@dataclass(frozen=True, kw_only=True)
class Question:
    """Everything but the prompt."""

    options: list[str]
    chat: bool
    system: str | None
    terminator: str | None
    normalize: Normalize
    baseline_prompt: str | None

    async def ask(self, client: AsyncClient, prompt: str) -> Choices:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return await client.choose(
            [*system, {"role": "user", "content": prompt}] if self.chat or system else prompt,
            self.options,
            terminator=self.terminator,
            normalize=self.normalize,
            baseline_prompt=self.baseline_prompt,
        )

    def digest(self, template: Template) -> str:
        """Settings that are off are left out, so that a later release's new ones do not change it."""
        settings = {name: value for name, value in asdict(self).items() if value not in (None, False)}
        return hashlib.sha256(orjson.dumps([template.text, settings], option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]


def label(
    rows: Iterable[Row], template: Template, question: Question, client: AsyncClient, concurrency: int
) -> AsyncGenerator[tuple[Row, Choices | str], None]:
    """Each row with its choices, or with what is wrong with it."""

    async def one(row: Row) -> tuple[Row, Choices | str]:
        if row.fields is None:
            return row, str(row.problem)
        try:
            return row, await _persist(question, client, template.fill(row.fields), row.line)
        except BadRow as problem:
            return row, str(problem)

    return in_order(rows, one, concurrency)


async def _persist(question: Question, client: AsyncClient, prompt: str, line: int) -> Choices:
    """A passing failure is never written as a row's result: it is retried, and then it stops the run."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return await question.ask(client, prompt)
        except LogparityError as error:
            if _is_the_rows_fault(error):
                raise BadRow(error.message) from None
            if not may_pass(error) or (pause := next(pauses, None)) is None:
                raise CommandError(f"Stopped at line {line}: {error.message}") from None
        await asyncio.sleep(pause)


def _is_the_rows_fault(error: LogparityError) -> bool:
    if (
        error.status == 413
        or error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
        or f"(clause {Clause.S3})" in error.message
    ):
        return error.param != "options" or error.code == ErrorCode.UNSUPPORTED_BY_BACKEND
    return error.status == 400 and error.param == "prompt"
