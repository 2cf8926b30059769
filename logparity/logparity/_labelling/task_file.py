"""The task that a file describes."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import Self

from logparity._datasets.fields import BadRow, Fields, Misfit, as_text, is_empty
from logparity._datasets.filled import from_row, rows_messages
from logparity._datasets.pictures import with_images
from logparity._datasets.task import digest_of
from logparity._errors import CommandError
from logparity._files.dialects import Header
from logparity._files.reading import SAVE_AS_UTF8, folded, read_text
from logparity._labelling.decision_task import Decision
from logparity._labelling.sandbox import Jinja
from logparity._labelling.task import Candidate, KnownAnswer, Shortening, Shown, Task
from logparity._labelling.task_schema import LONGEST_TASK, parse_task
from logparity_contract.entries import Json
from logparity_contract.questions import NO, WORDING, YES
from logparity_contract.rotation import rotations

_YES_OR_NO = {"yes": YES, "1": YES, "no": NO, "0": NO}


class TaskFile:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self._schema = schema = parse_task(text, name)
        shown = [*(schema.options or ()), *chain(*(schema.labels or {}).values()), *schema.markers]
        try:
            self._prompt = _compiled(schema.prompt, "prompt", shown=shown)
            self._messages = [
                Jinja(message.content, f"messages.{at}.content", shown=shown)
                for at, message in enumerate(schema.messages or ())
            ]
            self._images = [
                [Jinja(image, f"messages.{at}.images") for image in message.images or ()]
                for at, message in enumerate(schema.messages or ())
            ]
            self._baseline = _compiled(schema.baseline_prompt, "baseline_prompt", shown=shown)
            self._options = [Jinja(option, f"options.{at}") for at, option in enumerate(schema.options or ())]
            self._wordings = {
                label: [Jinja(wording, f"labels.{label}") for wording in wordings]
                for label, wordings in (schema.labels or {}).items()
            }
            self._options_from = _compiled(schema.options_from, "options_from", is_expression=True)
            self._messages_from = _compiled(schema.messages_from, "messages_from", is_expression=True)
            self._decision = Decision(schema) if schema.question else None
            self._answer = _compiled(schema.answer or schema.answer_index, "answer", is_expression=True)
        except CommandError as error:
            raise CommandError(f"{name}: {error}") from None
        templates = [self._prompt, self._messages_from, *self._messages, *chain(*self._images)]
        templates += [self._decision.input, *self._decision.images] if self._decision else []
        self._prompts = [template for template in templates if template]
        if not self._fields() and not any("row" in template.variables for template in self._prompts):
            raise CommandError(f"{name} uses no {{{{ field }}}}, so every row would get the same prompt.")
        if schema.rotate and not any("options" in template.variables for template in self._prompts):
            raise CommandError(f"{name}: `rotate` turns `options`, so the prompt must list them from there.")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.text, self.name)  # compiled templates cannot be sent to a worker

    @classmethod
    def read(cls, path: Path) -> Self:
        # A block of text at the file's end is the same whether or not an editor added the last line break.
        return cls(read_text(path, None, LONGEST_TASK, undecoded=SAVE_AS_UTF8) + "\n", str(path))

    @property
    def header(self) -> Header:
        """No field is required, since a template may test for one."""
        return Header([], [*self._fields(), *(name for template in self._prompts for name in template.braced)])

    def warnings(self, present: set[str]) -> list[str]:
        names = [name for template in self._prompts for name in template.braced if folded(name) in present]
        return [f"{{{name}}} stays as it is written; in a task file a field is {{{{ {name} }}}}." for name in names]

    def task(self, present: set[str]) -> Task:
        schema = self._schema
        has_fixed_options = schema.options and not any(option.variables for option in self._options)
        shorten = Shortening(schema.shorten.field.split("."), schema.shorten.keep) if schema.shorten else None
        # Known answers change no result, so they can be added to a finished run.
        description = schema.model_dump(exclude_defaults=True, exclude={"answer", "answer_index"})
        turns = (f"{message.role}: {message.content}" for message in schema.messages or ())
        task = Task(
            digest=digest_of([description, list(self._wordings)]),
            text=schema.prompt or "\n".join(turns) or f"The messages in {schema.messages_from!r}",
            fields=self._fields(),
            candidates=self._candidates,
            request=self._request,
            fixed_labels=[str(option.text({})) for option in self._options]
            if has_fixed_options
            else [*self._wordings] or None,
            has_images=any(self._images),
            has_rows_messages=bool(self._messages_from),
            markers=schema.markers,
            separator=schema.separator,
            orders=partial(rotations, most=schema.orders) if schema.rotate else None,
            thinks=schema.think is not None,
            shortening=shorten,
            answer=KnownAnswer(self._answer.value, is_index=bool(schema.answer_index)) if self._answer else None,
        )
        return task if self._decision is None else self._as_decision(task, self._decision)

    def _as_decision(self, task: Task, decision: Decision) -> Task:
        question = decision.question
        return replace(
            task,
            digest=digest_of([task.digest, question.labels, WORDING]),
            text=str(question.content([self._schema.input or ""], decision.orders(len(question.options))[0])),
            candidates=decision.candidates,
            fixed_labels=question.labels,
            has_images=bool(decision.images),
            markers=question.markers,
            orders=decision.orders if question.type == "choice" else None,
            synonyms=_YES_OR_NO if question.type == "predicate" else {},
            levels=len(question.options) if question.type == "score" else 0,
            decision={"wording": WORDING, "question": question.digest(decision.method)},
        )

    def _fields(self) -> list[str]:
        wordings = [wording for wordings in self._wordings.values() for wording in wordings]
        others = [*self._options, *wordings, self._options_from, self._baseline]
        names = [name for template in self._prompts for name in template.fields if name != "options"]
        names += [name for template in others if template for name in template.fields]
        return list(dict.fromkeys(names))

    def _candidates(self, row: Fields) -> list[Candidate]:
        if self._wordings:
            return [Candidate(label, [one.text(row) for one in wordings]) for label, wordings in self._wordings.items()]
        listing = self._options_from
        values = listing.value(row) if listing else [option.text(row) for option in self._options]
        if not isinstance(values, list):
            raise Misfit(f"`options_from` gives {as_text(values)[:40]!r} for it, which is not a list")
        if not values or any(map(is_empty, values)):
            raise BadRow("one of its options is empty" if values else "it has no options")
        texts = map(as_text, values)
        return [Candidate(str(text), [_listed(text, listing, row) if listing else text]) for text in texts]

    def _request(self, row: Fields, shown: list[Shown]) -> Json:
        schema = self._schema
        messages = [
            {"role": message.role, "content": with_images(text.text(row, shown), [one.text(row) for one in images])}
            for message, text, images in zip(schema.messages or (), self._messages, self._images, strict=True)
        ]
        if self._messages_from:  # after the task's own instructions, and before the rest of its messages
            place = len(list(takewhile(lambda message: message["role"] in ("system", "developer"), messages)))
            messages[place:place] = rows_messages(self._messages_from.value(row))
        body = {
            "prompt": self._prompt and self._prompt.text(row, shown),
            "messages": self._decision.messages(row, shown) if self._decision else messages or None,
            "think": schema.think and schema.think.model_dump(exclude_defaults=True),
            "reasoning_effort": schema.reasoning_effort,
            "chat_template_kwargs": schema.chat_template_kwargs,
            "terminator": schema.terminator,
            "normalize": schema.normalize,
            "baseline_prompt": self._baseline and self._baseline.text(row, shown),
        }
        return {name: value for name, value in body.items() if value is not None}


def _listed(option: str, listing: Jinja, row: Fields) -> str:
    """An option that `options_from` gives is the row's, unless the author has written it there."""
    return option if option in listing.constants and option not in as_text(row) else from_row(option)


def _compiled(
    source: str | None, where: str, *, is_expression: bool = False, shown: Iterable[str] = ()
) -> Jinja | None:
    return None if source is None else Jinja(source, where, is_expression=is_expression, shown=shown)
