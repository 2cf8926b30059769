"""The task that flags or arguments describe, with `{field}` placeholders."""

from dataclasses import asdict, dataclass, replace
from itertools import chain

from logparity._datasets.fields import Fields, value_of
from logparity._datasets.filled import rows_messages
from logparity._datasets.pictures import with_images
from logparity._datasets.task import digest_of
from logparity._datasets.template import Template, header_for, stray_braces
from logparity._errors import CommandError
from logparity._files.dialects import Header
from logparity._files.reading import folded
from logparity._labelling.task import Candidate, Normalize, Shown, Task
from logparity_contract.entries import Json


@dataclass(frozen=True, kw_only=True)
class Flags:
    prompt: str
    options: list[str]  # or the labels of `wordings`
    chat: bool = False
    system: str | None = None
    terminator: str | None = None
    normalize: Normalize = "none"
    baseline_prompt: str | None = None
    images: list[str] | None = None
    wordings: list[list[str]] | None = None
    messages: str | None = None  # the field with a conversation, which the prompt follows if there is one

    def __post_init__(self) -> None:
        if repeated := next((option for option in self.options if self.options.count(option) > 1), None):
            raise CommandError(f"The option {repeated!r} is listed twice.")
        if self.messages and self.images and not self.prompt:
            raise CommandError("--image needs a prompt to go with.")

    @property
    def header(self) -> Header:
        others = [*chain(*self.wordings or [self.options]), self.system or "", self.baseline_prompt or ""]
        header = header_for([self.prompt, *(self.images or ())], others)
        return replace(header, required=[*header.required, self.messages]) if self.messages else header

    def warnings(self, present: set[str]) -> list[str]:
        return stray_braces(self.header, present)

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
        prompt = Template(self.prompt, fields)
        wordings = [[Template(text, fields) for text in texts] for texts in self.wordings or zip(self.options)]
        options = list(chain(*wordings))
        system, baseline = Template(self.system or "", fields), Template(self.baseline_prompt or "", fields)
        images = [Template(image, fields) for image in self.images or ()]

        def candidates(row: Fields) -> list[Candidate]:
            if self.wordings:
                labelled = zip(self.options, wordings, strict=True)
                return [Candidate(label, [text.fill(row) for text in texts]) for label, texts in labelled]
            return [Candidate(str(text), [text]) for text in (option.fill(row) for option in options)]

        def request(row: Fields, _: list[Shown]) -> Json:
            body: Json = {"prompt": prompt.fill(row)}
            if self.chat or self.system is not None or images or self.messages:
                opening: list[Json] = [] if self.system is None else [{"role": "system", "content": system.fill(row)}]
                messages = opening + (rows_messages(value_of(row, self.messages)) if self.messages else [])
                if self.prompt or not self.messages:
                    content = with_images(body["prompt"], [image.fill(row) for image in images])
                    messages.append({"role": "user", "content": content})
                body = {"messages": messages}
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
            text=self.prompt or f"The messages in {self.messages!r}",
            fields=fields,
            candidates=candidates,
            request=request,
            fixed_labels=self.options if self.wordings or not any(option.fields for option in options) else None,
            has_images=bool(images),
            has_rows_messages=bool(self.messages),
            outdated=outdated,
        )
