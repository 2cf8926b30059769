"""A task file's YAML, and the keys that it may have."""

from itertools import chain
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError, model_validator

from logparity._errors import CommandError
from logparity._labelling.task import Normalize
from logparity_contract.questions import MAX_CHOICES, MAX_LEVELS
from logparity_contract.thinking import MayThink

LONGEST_TASK = 1_000_000  # characters

Text = Annotated[str, Field(min_length=1)]
Wordings = Annotated[
    list[Text], BeforeValidator(lambda given: [given] if isinstance(given, str) else given), Field(min_length=1)
]
_OF_A_QUESTION = frozenset({"input", "images", "question", "choices", "levels", "orders"})
_OF_BOTH = frozenset({"version", "think", "reasoning_effort", "shorten", "answer", "answer_index"})


def _with_descriptions(given: Any) -> Any:
    if not (isinstance(given, list) and all(isinstance(label, str) for label in given)):
        return given
    if len(set(given)) < len(given):
        raise ValueError("has one twice")
    return dict.fromkeys(given, "")


Described = Annotated[dict[Text, str], BeforeValidator(_with_descriptions)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Message(_Section):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    images: Wordings | None = None


class Shorten(_Section):
    field: Text
    keep: Literal["start", "end"] = "start"


class TaskSchema(_Section):
    version: Literal["1"] = "1"
    prompt: Text | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    messages_from: Text | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    reasoning_effort: Text | None = None
    think: MayThink = None
    input: Text | None = None
    images: Wordings | None = None
    question: Text | None = None
    choices: Annotated[Described, Field(min_length=2, max_length=MAX_CHOICES)] | None = None
    levels: Annotated[Described, Field(min_length=2, max_length=MAX_LEVELS)] | None = None
    orders: Annotated[int, Field(ge=1)] | None = None
    options: Annotated[list[Text], Field(min_length=1)] | None = None
    labels: Annotated[dict[Text, Wordings], Field(min_length=1)] | None = None
    options_from: Text | None = None
    markers: list[Text] = []
    rotate: bool = False
    separator: str = ""
    terminator: str | None = None
    normalize: Normalize = "none"
    baseline_prompt: str | None = None
    shorten: Annotated[
        Shorten | None, BeforeValidator(lambda given: {"field": given} if isinstance(given, str) else given)
    ] = None
    answer: Text | None = None
    answer_index: Text | None = None

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        faults = self._faults_of_prompt() if self.question is None else self._faults_of_question()
        faults["give `answer` or `answer_index`, not both"] = self.answer and self.answer_index
        if fault := next((fault for fault, is_there in faults.items() if is_there), None):
            raise ValueError(fault)
        return self

    def _faults_of_question(self) -> dict[str, object]:
        foreign = min(self.model_fields_set - _OF_A_QUESTION - _OF_BOTH, default=None)
        return {
            f"`{foreign}` cannot go with `question`, whose prompt is fixed": foreign,
            "`question` needs `input`, the template of the text that it is about": self.input is None,
            "`question` is the same for every row; put the row's fields in `input`": "{{" in (self.question or ""),
            "give `choices` or `levels`, not both": self.choices and self.levels,
            "`orders` needs `choices`": self.orders and not self.choices,
        }

    def _faults_of_prompt(self) -> dict[str, object]:
        foreign = min(self.model_fields_set & _OF_A_QUESTION, default=None)
        kinds_of_options = sum(given is not None for given in (self.options, self.labels, self.options_from))
        is_chat = bool(self.messages or self.messages_from)
        return {
            "`images` is not a key of such a task; a user's message under `messages` can have `images`": self.images,
            f"`{foreign}` needs `question`": foreign not in (None, "orders"),
            "`orders` needs `rotate: true`": self.orders and not self.rotate,
            "`think` and `reasoning_effort` need `messages`": (self.think or self.reasoning_effort) and not is_chat,
            "give either `prompt` or `messages`": (self.prompt is not None) == is_chat,
            "give one of `options`, `labels` and `options_from`": kinds_of_options != 1,
            "`chat_template_kwargs` needs `messages`": self.chat_template_kwargs is not None and not is_chat,
            "`baseline_prompt` goes together with `normalize: unconditional`": (
                (self.normalize == "unconditional") != (self.baseline_prompt is not None)
            ),
            "only a message of the `user` can have `images`": (
                any(message.images and message.role != "user" for message in self.messages or ())
            ),
            "`options` has one twice": self.options and len(set(self.options)) < len(self.options),
            "`markers` has one twice": len(set(self.markers)) < len(self.markers),
            "with `markers` only the marker is scored, so a label takes one wording": (
                self.markers and any(len(wordings) > 1 for wordings in (self.labels or {}).values())
            ),
        }


class _Loader(yaml.SafeLoader):
    """Keeps each scalar as it is typed, so that the options `no` and `1.10` do not become false and 1.1."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Aliases of aliases grow tenfold with each line, so every node is given its size when written out."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            size = self.sizes.get(node, LONGEST_TASK + 1)  # one that has none yet holds itself
        elif isinstance(node, yaml.ScalarNode):
            size = 1 + len(node.value)
        else:
            parts = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            size = 1 + sum(self.sizes[part] for part in parts)
        if size > LONGEST_TASK:
            problem = f"with its aliases written out it has more than {LONGEST_TASK:,} characters, which is the limit"
            raise yaml.MarkedYAMLError(None, None, problem, event.start_mark)
        self.sizes[node] = size
        return node

    def construct_task(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [self.construct_task(item) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return node.value
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "text that opens with a brace needs quotes", key.start_mark)
            if key.value in mapping:
                raise yaml.MarkedYAMLError(None, None, f"`{key.value}` is given twice", key.start_mark)
            is_typed = key.value == "chat_template_kwargs"
            mapping[key.value] = self.construct_object(value, deep=True) if is_typed else self.construct_task(value)
        return mapping


def parse_task(text: str, name: str) -> TaskSchema:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise CommandError(f"{name} is not a task: it needs keys such as `prompt` and `options`.")
        root.value = [(key, value) for key, value in root.value if not value.tag.endswith(":null")]  # as if left out
        return TaskSchema.model_validate(loader.construct_task(root))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise CommandError(f"{name}, line {line}: {error.problem}{_advice(text, line)}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise CommandError(f"{name} is not YAML: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        raise CommandError(f"{name}: {_first_fault(error)}.") from None


def _advice(text: str, line: int) -> str:
    written = "".join(text.split("\n")[line - 1 : line])
    return "; put text that has a colon or a brace in quotes" if written.count(":") > 1 or "{" in written else ""


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    key, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden" and fault["loc"][-1] in ("image", "images"):
        return f"`{key}` is not a key of a task; a user's message under `messages` can have `images`"
    if fault["type"] == "extra_forbidden":
        return f"`{key}` is not a key of a task"
    if key == "version":
        return f"it has version {fault['input']}, and this release reads version 1"
    if key == "options" and fault["type"] == "list_type":
        return "`options` is a list; for a list in the row use `options_from`, and for several wordings `labels`"
    return f"`{key}`: {message}" if key else message
