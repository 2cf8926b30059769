"""The task of a file with a `question`. It asks in the words and orders of `/v1/decisions`, and so gets its answers."""

from logparity._datasets.fields import Fields
from logparity._datasets.filled import from_row
from logparity._datasets.pictures import with_images
from logparity._labelling.sandbox import Jinja
from logparity._labelling.task import Candidate, Shown
from logparity._labelling.task_schema import TaskSchema
from logparity_contract.entries import Json
from logparity_contract.questions import Method, Option, Question


class Decision:
    def __init__(self, schema: TaskSchema) -> None:
        assert schema.input is not None
        assert schema.question is not None
        self.input = Jinja(schema.input, "input")
        self.images = [Jinja(image, "images") for image in schema.images or ()]
        self.method = Method(schema.orders, schema.think, schema.reasoning_effort)
        self.question = Question.predicate([schema.question])
        if described := schema.choices or schema.levels:
            options = [Option(label, description) for label, description in described.items()]
            self.question = Question("choice" if schema.choices else "score", [schema.question], options)
        self._indexes = {label: index for index, label in enumerate(self.question.labels)}
        self._orders = self.question.orders(self.method)

    def candidates(self, _row: Fields) -> list[Candidate]:
        return [Candidate(label, [label]) for label in self._indexes]

    def orders(self, _count: int) -> list[list[int]]:
        return self._orders

    def messages(self, row: Fields, shown: list[Shown]) -> list[Json]:
        text = self.question.content([str(self.input.text(row))], [self._indexes[label] for label in shown])
        content = with_images(from_row(str(text)), [image.text(row) for image in self.images])
        return [{"role": "user", "content": content}]
