"""Scoring each row's text or conversation, as a job's task."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import islice

from logparity._datasets.fields import BadRow, Fields, Misfit, as_text, is_empty, key_of, value_of
from logparity._datasets.filled import from_json_text, from_row, rows_messages, with_literal
from logparity._datasets.pictures import Pictures
from logparity._datasets.survey import LISTED_FIELDS, check_fit, fields_present
from logparity._datasets.task import PlacedRows, RowTask, Survey, Tally, digest_of
from logparity._datasets.template import Template, filling, header_for, stray_braces
from logparity._errors import CommandError, LogparityError
from logparity._files.dialects import Header
from logparity._files.reading import folded
from logparity._measuring.side import Side, on_side
from logparity._measuring.text_score import Method, Tokens, figures, score_text
from logparity._measuring.turns import Unscorable
from logparity._reports.text import counted, visible
from logparity._requests.asking import Asker
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ErrorCode
from logparity_contract.requests import text_of

SUMMARY_VERSION = 1
_OPENING = 16  # tokens whose values tell one model from another, and are cheap to ask for again
_FIGURES = {"logprob": float, "perplexity": float, "bits_per_byte": float, "scored_tokens": int, "scored_bytes": int}
_TOKENS = {"token_ids": list[int], "mask": list[int], "logprobs": list[float]}
_ALTERNATIVES = {"top_token_ids": list[list[int]], "top_logprobs": list[list[float]]}


@dataclass(frozen=True, kw_only=True)
class ScoringPlan:
    method: Method
    template: str | None = None
    messages: str | None = None  # a field; without it or a template, a row's `text` or `messages` is scored
    lists_tokens: bool = False
    reads_control_tokens: bool = False

    def __post_init__(self) -> None:
        if self.template is not None and (self.messages or self.method.assistant_only):
            raise CommandError("A template gives a text, so it cannot go with --messages or --assistant-only.")

    @property
    def header(self) -> Header:
        if self.template is not None:
            return header_for([self.template])
        return Header([self.messages]) if self.messages else Header([], ["text", "messages"])

    def task(self, present: set[str]) -> "Scoring":
        fields = [*self.header.required, *(name for name in self.header.optional if folded(name) in present)]
        if self.template is not None and not fields:
            raise CommandError("The template has no {field}, so every row would get the same text.")
        return Scoring(self, fields)

    def survey(self, rows: PlacedRows) -> Survey:
        present, count = fields_present(self.header, rows)
        task = self.task(present)
        check_fit(task.asked, rows, set(map(folded, self.header.required)) - present)
        return Survey(task, count, [] if self.template is None else stray_braces(self.header, present))


class Scoring(RowTask):
    verb = "scored"
    result_keys = frozenset({*_FIGURES, "model", "opening"})

    def __init__(self, plan: ScoringPlan, fields: list[str]) -> None:
        self._plan, self._method = plan, plan.method
        self._template = None if plan.template is None else Template(plan.template, fields)
        self._lists_tokens = plan.lists_tokens or plan.method.alternatives > 0
        lists = (_TOKENS if self._lists_tokens else {}) | (_ALTERNATIVES if plan.method.alternatives else {})
        self.columns = {**_FIGURES, **lists, "model": str, "inexact": list[str], "error": str}
        # Settings that are off are left out, so that a later release's new ones do not change the digest.
        settings = asdict(plan) | asdict(plan.method) | {"method": "score", "lists_tokens": self._lists_tokens}
        settings["fields"] = self._template and self._template.fields
        self.digest = digest_of({name: value for name, value in settings.items() if value})

    def asked(self, row: Fields) -> Json:
        """As /tokenize takes it."""
        if self._template is not None:
            given = {"prompt": self._template.fill(row)}
        elif field := self._plan.messages or _field_of_messages(row, self._method.assistant_only):
            given = _conversation(row, field)
        else:
            given = {"prompt": from_row(filling(row, "text"))}
        return given if self._plan.reads_control_tokens else with_literal(given)

    async def result_of(self, row: Fields, asker: Asker, pictures: Pictures) -> Json:
        try:
            given = self.asked(row)
            return await on_side(asker, lambda side: (self._opening if asker.is_check else self._score)(side, given))
        except (BadRow, Unscorable) as problem:
            return {"error": str(problem)}
        except LogparityError as error:
            is_refusal = error.code == ErrorCode.UNSUPPORTED_BY_BACKEND and error.clause not in (Clause.S8, Clause.L4)
            if error.status not in (400, 413) or is_refusal:
                raise
            return {"error": error.message.removeprefix(f"{asker.connection.address.name}: ")}

    async def _score(self, side: Side, given: Json) -> Json:
        score = await score_text(side, given, self._method)
        tokens: Tokens = score["tokens"]
        values = [token.logprob for token in tokens.scored]
        if not score["scored_tokens"]:
            raise BadRow("it is a single token, and nothing comes before it to predict it")
        if any(map(math.isnan, values)):
            raise BadRow("the server gave no value for one of its tokens")
        result = {name: score[name] for name in _FIGURES}
        if self._lists_tokens:
            result |= {"token_ids": tokens.ids, "mask": list(map(int, tokens.mask)), "logprobs": [None, *values]}
        if self._method.alternatives:
            result["top_token_ids"] = [[], *(list(token.top) for token in tokens.scored)]
            result["top_logprobs"] = [[], *(list(token.top.values()) for token in tokens.scored)]
        result |= {"model": score["model"], "opening": self._rounded(values, side)}
        result |= {"inexact": score["inexact"]} if score["inexact"] else {}
        return result | ({"literal": True} if _has_control_names(given, side) else {})

    async def _opening(self, side: Side, given: Json) -> Json:
        """All of a result that a check needs."""
        if len(ids := (await side.tokenize(given))[: 1 + self._opening_length(side)]) < 2:
            raise BadRow("it is a single token, and nothing comes before it to predict it")
        values = [token.logprob for token in await side.score(ids, 1, 0)]
        return {"model": side.describe()["model"], "opening": self._rounded(values, side)}

    def _opening_length(self, side: Side) -> int:
        return min(_OPENING, (self._method.window or side.context_length - 1) - 1)

    def _rounded(self, values: list[float], side: Side) -> list[float]:
        return [round(value, 2) for value in islice(values, self._opening_length(side))]

    async def preview(self, row: Fields, asker: Asker, pictures: Pictures) -> list[str]:
        given = self.asked(row)
        try:
            side = await Side.meet(asker)
            ids = await side.tokenize(given)
        except LogparityError as error:
            text = given.get("prompt") or as_text(given["messages"])
            return [*map(visible, text.split("\n")), "", visible(f"Its tokens are not known here: {error.message}")]
        return [*map(visible, side.text_of(ids).split("\n")), "", f"It has {counted(len(ids), 'token')}."]

    def fingerprint(self, result: Json) -> dict[str, float]:
        return {str(at): value for at, value in enumerate(result["opening"])}

    def tally(self) -> Tally:
        return _ScoreTally(self.digest)


def _field_of_messages(row: Fields, needs_messages: bool) -> str | None:
    has = {name for name in ("text", "messages") if key_of(row, name) and not is_empty(value_of(row, name))}
    if needs_messages or has == {"messages"}:
        return "messages"
    if len(has) == 2:
        raise Misfit("it has both `text` and `messages`; pick one with the template '{text}' or --messages messages")
    if not (key_of(row, "text") or key_of(row, "messages")):
        known = ", ".join(map(repr, list(row)[:LISTED_FIELDS])) or "none"
        raise Misfit(f"it has neither `text` nor `messages`; give a template with {{field}}, from {known}")
    return None if key_of(row, "text") else "messages"


def _conversation(row: Fields, field: str) -> Json:
    given = {"messages": rows_messages(value_of(row, field)), "add_generation_prompt": False}
    for name in ("tools", "chat_template_kwargs"):
        if key_of(row, name) and not is_empty(value := value_of(row, name)):
            given[name] = from_json_text(value)
    return given


def _has_control_names(given: Json, side: Side) -> bool:
    """Whether the row spells one that was read as text, which its owner may not expect."""
    texts = {f"messages[{at}]": text_of(message) for at, message in enumerate(given.get("messages", ()))}
    texts["prompt"] = given.get("prompt", "")
    spans = given.get("literal", {}).items()
    return any(side.special_names.search(texts[name], *span) for name, some in spans for span in some)


class _ScoreTally(Tally):
    def __init__(self, digest: str) -> None:
        self.rows, self._digest = 0, digest
        self._model: str | None = None
        self._logprob = 0.0
        self._counts: Counter[str] = Counter()

    def add(self, record: Json, *, is_resumed: bool) -> None:
        self.rows += 1
        self._counts.update(resumed=int(is_resumed), bad=int("error" in record))
        if "error" not in record:
            self._model = record["model"]
            self._logprob += record["logprob"]
            self._counts.update(scored=1, inexact=int("inexact" in record), literal=int("literal" in record))
            self._counts.update(tokens=record["scored_tokens"], size=record["scored_bytes"])

    def summary(self) -> Json:
        head = {"version": SUMMARY_VERSION, "task": self._digest, "model": self._model, "rows": self.rows}
        counts = {name: self._counts[name] for name in ("scored", "bad", "resumed", "inexact", "literal")}
        return head | counts | figures(self._logprob, self._counts["tokens"], self._counts["size"])
