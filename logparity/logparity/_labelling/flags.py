"""The task that flags describe, with `{field}` placeholders. Unlike `str.format` they read no attributes.

In the prompt, a plain name in braces must be a field. All other braces, there or in an option, are a field if the input
has one of that name, and otherwise stay text, as JSON and `\\boxed{A}` need.
"""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from logparity._client.clients import Normalize
from logparity._datasets.fields import BadRow, Fields, as_text, is_empty, value_of
from logparity._datasets.filled import from_row, joined
from logparity._datasets.pictures import with_images
from logparity._files.dialects import Header
from logparity._files.reading import CommandError, folded
from logparity._labelling.task import Candidate, Shown, Task, digest_of
from logparity_contract.entries import Json

_PLAIN_NAME = r"[^\W\d][\w .-]*"
_ANY_NAME = r'[^{}"\n][^{}\n]*'


def _placeholders(name: str) -> re.Pattern[str]:
    return re.compile(r"\{\{|\}\}|\{(" + name + r")\}")


def _names_in(text: str, name: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in _placeholders(name).finditer(text) if match[1]))


def braced_names(text: str) -> list[str]:
    return _names_in(text, _ANY_NAME)


class _Template:
    def __init__(self, text: str, fields: Sequence[str]) -> None:
        self.text = text
        self.fields = [name for name in braced_names(text) if name in fields]
        self._pattern = _placeholders("|".join(map(re.escape, self.fields)))

    def fill(self, row: Fields) -> str:
        if not self.fields:
            return self.text
        parts: list[str] = []
        done = 0
        for match in self._pattern.finditer(self.text):
            parts += [self.text[done : match.start()], from_row(_filling(row, match[1])) if match[1] else match[0][0]]
            done = match.end()
        return joined([*parts, self.text[done:]])


def _filling(row: Fields, name: str) -> str:
    value = value_of(row, name)
    if is_empty(value):
        raise BadRow(f"its field {name!r} is empty")
    return as_text(value)


@dataclass(frozen=True, kw_only=True)
class Flags:
    prompt: str
    options: list[str]
    chat: bool
    system: str | None
    terminator: str | None
    normalize: Normalize
    baseline_prompt: str | None
    images: list[str] | None = None

    def __post_init__(self) -> None:
        if repeated := next((option for option in self.options if self.options.count(option) > 1), None):
            raise CommandError(f"The option {repeated!r} is listed twice.")

    @property
    def header(self) -> Header:
        texts = (self.prompt, *self.options, self.system or "", self.baseline_prompt or "", *(self.images or ()))
        names = dict.fromkeys(name for text in texts for name in braced_names(text))
        required = _names_in("\n".join([self.prompt, *(self.images or ())]), _PLAIN_NAME)
        return Header(required, [name for name in names if name not in required])

    def warnings(self, present: set[str]) -> list[str]:
        stray = [name for name in self.header.optional if folded(name) not in present]
        return [f"{{{name}}} names no field of the input, so it stays as it is written." for name in stray]

    def task(self, present: set[str]) -> Task:
        """`present` are the folded names of the input's fields."""
        further = [name for name in self.header.optional if folded(name) in present]
        if not self.header.required and not further:
            raise CommandError("The template has no {field}, so every row would get the same prompt.")
        return self._task([*self.header.required, *further])

    def literal_task(self) -> Task:
        """For one prompt, in which braces are text."""
        return self._task([])

    def _task(self, fields: list[str]) -> Task:
        prompt, options = _Template(self.prompt, fields), [_Template(option, fields) for option in self.options]
        system, baseline = _Template(self.system or "", fields), _Template(self.baseline_prompt or "", fields)
        images = [_Template(image, fields) for image in self.images or ()]

        def candidates(row: Fields) -> list[Candidate]:
            return [Candidate(str(text), [text]) for text in (option.fill(row) for option in options)]

        def request(row: Fields, _: list[Shown]) -> Json:
            body: Json = {"prompt": prompt.fill(row)}
            if self.chat or self.system is not None or images:
                opening = [] if self.system is None else [{"role": "system", "content": system.fill(row)}]
                content = with_images(body["prompt"], [image.fill(row) for image in images])
                body = {"messages": [*opening, {"role": "user", "content": content}]}
            if self.baseline_prompt is not None:
                body["baseline_prompt"] = baseline.fill(row)
            if self.terminator is not None:
                body["terminator"] = self.terminator
            return body | {"normalize": self.normalize}

        # Settings that are off are left out, so that a later release's new ones do not change the digest.
        settings = {name: value for name, value in asdict(self).items() if value not in (None, False)}
        description, outdated = [settings.pop("prompt"), settings], {}
        further = [name for name in prompt.fields if name not in self.header.required]
        further += [name for template in (*options, system, baseline) for name in template.fields]
        if further:
            outdated[digest_of(description)] = f"{{{further[0]}}} was left unfilled"
            description.append(further)
        return Task(
            digest=digest_of(description),
            fields=fields,
            candidates=candidates,
            request=request,
            fixed_labels=None if any(option.fields for option in options) else self.options,
            has_images=bool(images),
            outdated=outdated,
        )
