"""A task file's Jinja. It sees a row and nothing else, and never prints a missing or empty field in silence."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.exceptions import SecurityError

from logparity._datasets.fields import BadRow, Fields, Misfit, MissingField, TooCostly, is_empty, key_of
from logparity._datasets.filled import Filled, from_row, joined
from logparity._datasets.template import braced_names
from logparity._errors import CommandError
from logparity._labelling.bounds import BoundedEnvironment, Budget, check_size
from logparity._labelling.task import Shown

_SPACED_NAME = re.compile(r"{{\s*(\w+(?: \w+)+)\s*}}")
_TAG = re.compile(r'<[^<>"\\\n]+>|\[/?[A-Z_]+\]')  # as the names of control tokens are
_RESULT = "result_"


class _Printed(str):
    def __str__(self) -> str:
        return self  # Jinja calls `str` on it, and it is still to be known afterwards


class _Missing(StrictUndefined):
    def __init__(self, hint: str | None = None, *arguments: Any, **options: Any) -> None:
        super().__init__(hint, *arguments, **options)
        if hint is None:  # Jinja raises this with a sentence of its own, from which the name could not be had
            self._undefined_exception = lambda _: MissingField(str(self._undefined_name))  # type: ignore[assignment]

    def __repr__(self) -> NoReturn:
        self._fail_with_undefined_error()


class _Empty(_Missing):
    """It can be tested, and given a default."""

    def __init__(self, name: object) -> None:
        super().__init__(f"its field {name!r} is empty", exc=BadRow)

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return is_empty(other)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not is_empty(other)


def _field(row: Fields, name: str) -> Any:
    key = key_of(row, name)
    if key is None:
        return _Missing(name=name)
    return _Empty(name) if is_empty(row[key]) else row[key]


class _Environment(BoundedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field comes before a method, so that one named `items` or `values` can be read."""
        if isinstance(obj, dict) and key_of(obj, attribute) is not None:
            return _field(obj, attribute)
        if isinstance(obj, Shown) and attribute == "marker" and obj.marker is None:
            raise Misfit("the prompt shows a `marker`, and the task has no `markers`")
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, dict) and isinstance(argument, str):
            return _field(obj, argument)
        return super().getitem(obj, argument)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it may not read {attribute!r}")


def _printed(value: Any) -> str:
    if value is None:
        raise BadRow("a value that the task prints is null")
    return str(value) if isinstance(value, str | Undefined) else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_listed)


def _listed(value: Any) -> list[Any]:
    """Filters give iterators. A missing field raises its own error here."""
    if not isinstance(value, Iterable):
        raise TypeError(f"it gives a {type(value).__name__}, which is not text")
    return list(value)


def _environment() -> _Environment:
    def finalize(value: Any) -> _Printed:
        return _Printed(environment.budget.made(_printed(environment.budget.made(value))))

    environment: _Environment = _Environment(
        {"from_json": lambda text: json.loads(str(text))},  # for a list in a CSV's cell
        undefined=_Missing,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # A row must get the same prompt on every worker, and after a resume.
    del environment.filters["random"], environment.globals["lipsum"]
    return environment


class Jinja:
    """A template, or a bare expression. `where` is its key in the task file.

    `shown` are further texts of the task's author, which it may print.
    """

    def __init__(self, source: str, where: str, *, is_expression: bool = False, shown: Iterable[str] = ()) -> None:
        self._where = where
        self._environment = environment = _environment()
        try:
            tree = _as_assignment(source, environment) if is_expression else environment.parse(source)
            self.variables = sorted(meta.find_undeclared_variables(tree))
            self.fields = [name for name in self.variables if name != "row"] + _fields_through_row(tree)
            self.braced = [name for text in tree.find_all(nodes.TemplateData) for name in braced_names(text.data)]
            self._hides_values = _has_buffer(tree, nodes.FilterBlock, nodes.CallBlock)
            self.constants = _printable_texts(tree)
            tags = {tag for text in (*self.constants, *shown) for tag in _TAG.findall(text)}
            self._own_tags = re.compile("|".join(map(re.escape, tags)), re.IGNORECASE) if tags else None
            self._template = environment.from_string(environment.bounded_tree(tree))
        except TemplateSyntaxError as error:
            hint = _hint(source, environment)
            raise CommandError(f"`{where}`, line {error.lineno} of it: {error.message}{hint}") from None
        except (RecursionError, SyntaxError, MemoryError):  # of Python's own compiler too
            raise CommandError(f"`{where}` is nested too deeply.") from None

    def value(self, row: Fields) -> Any:
        """Of an expression."""
        with self._running():
            module = self._template.make_module(self._context(row, None))
            return json.loads(_as_json(self._environment.budget.made(vars(module)[_RESULT])))

    def text(self, row: Fields, options: Sequence[Shown] | None = None) -> Filled:
        """What stands outside `{{ }}` is the author's. What is printed is the row's, but for the author's own tags."""
        parts = self._parts(row, options)
        without_rows_tags = parts
        if self._own_tags and self._own_tags.search(written := _as_json(row)):
            masked = json.loads(self._own_tags.sub(lambda tag: "_" + tag[0][1:], written))
            without_rows_tags = []
            with suppress(BadRow):
                without_rows_tags = self._parts(masked, options and list(map(_masked, options)))
        if list(map(len, parts)) != list(map(len, without_rows_tags)):
            without_rows_tags = [""] * len(parts)
        return joined(
            self._from_row(part, masked) if self._hides_values or isinstance(part, _Printed) else part
            for part, masked in zip(parts, without_rows_tags, strict=True)
        )

    def _from_row(self, text: str, without_rows_tags: str) -> Filled:
        parts: list[str] = []
        done = 0
        for tag in self._own_tags.finditer(without_rows_tags) if self._own_tags else ():
            parts += [from_row(text[done : tag.start()]), text[tag.start() : tag.end()]]
            done = tag.end()
        return joined([*parts, from_row(text[done:])])

    def _parts(self, row: Fields, options: Sequence[Shown] | None) -> list[str]:
        with self._running():
            parts = list(self._template.generate(self._context(row, options)))
            check_size(sum(map(len, parts)))
            return parts

    def _context(self, row: Fields, options: Sequence[Shown] | None) -> dict[str, Any]:
        ours = {"row": row} if options is None else {"row": row, "options": options}
        return {name: ours[name] if name in ours else _field(row, name) for name in self.variables}

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._environment.budget = Budget()
        try:
            yield
        except TooCostly as excess:
            raise TooCostly(f"the task's `{self._where}` {excess} for it, which is the limit") from None
        except BadRow:
            raise
        except SecurityError as error:
            raise CommandError(f"The task's `{self._where}` is refused: {error}.") from None
        except Exception as error:  # a template can raise whatever Python can
            raise Misfit(f"the task's `{self._where}` fails on it: {error}") from None


def _masked(option: Shown) -> Shown:
    characters = list(option)
    for start, end in option.spans:
        characters[start:end] = "_" * (end - start)
    return Shown.of("".join(characters), option.marker)


def _as_assignment(expression: str, environment: _Environment) -> nodes.Template:
    source = expression.strip().removeprefix("{{").removesuffix("}}")
    match environment.parse("{{" + source + " }}").body:
        case [nodes.Output(nodes=[value])]:
            tree = nodes.Template([nodes.Assign(nodes.Name(_RESULT, "store"), value, lineno=1)], lineno=1)
            tree.set_environment(environment)
            return tree
    raise TemplateSyntaxError("it must be one expression", 1)


def _printable_texts(tree: nodes.Template) -> list[str]:
    """Those of the author's that may come out of `{{ }}` or a block's filter."""
    texts = [constant.value for constant in tree.find_all(nodes.Const) if isinstance(constant.value, str)]
    if _has_buffer(tree, nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock, nodes.Block):
        texts += [text.data for text in tree.find_all(nodes.TemplateData)]
    return texts


def _has_buffer(tree: nodes.Template, *kinds: type[nodes.Node]) -> bool:
    """Jinja joins what is written inside these, and inside a recursive loop, before it gives it out."""
    return any(map(tree.find, kinds)) or any(loop.recursive for loop in tree.find_all(nodes.For))


def _fields_through_row(tree: nodes.Template) -> list[str]:
    row = nodes.Name("row", "load")
    items = [item.arg for item in tree.find_all(nodes.Getitem) if item.node == row]
    keys = [key.value for key in items if isinstance(key, nodes.Const) and isinstance(key.value, str)]
    methods = [call.node for call in tree.find_all(nodes.Call)]
    return keys + [found.attr for found in tree.find_all(nodes.Getattr) if found.node == row and found not in methods]


def _hint(source: str, environment: _Environment) -> str:
    """A column's name, copied from a spreadsheet, is the commonest fault."""
    for found in _SPACED_NAME.finditer(source):
        try:
            environment.parse(found[0])  # words such as `title or text` are in order
        except TemplateSyntaxError:
            return f". For a field named {found[1]!r}, write {{{{ {found[1].replace(' ', '_')} }}}}."
    return ""
