"""A task file's Jinja. It sees a row and nothing else, and never prints a missing or empty field in silence."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from logparity._labelling.fields import BadRow, Fields, Misfit, MissingField, is_empty, key_of
from logparity._labelling.task import Shown
from logparity._labelling.template import braced_names
from logparity._reading import CommandError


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


class _Environment(ImmutableSandboxedEnvironment):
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
    environment = _Environment(
        undefined=_Missing, finalize=_printed, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    # A row must get the same prompt on every worker, and after a resume.
    del environment.filters["random"], environment.globals["lipsum"]
    environment.filters["from_json"] = lambda text: json.loads(str(text))  # for a list in a CSV's cell
    return environment


class Jinja:
    """A template, or a bare expression. `where` is its key in the task file."""

    def __init__(self, source: str, where: str, *, is_expression: bool = False) -> None:
        self._where, self._is_expression = where, is_expression
        environment = _environment()
        try:
            if is_expression:
                source = source.strip().removeprefix("{{").removesuffix("}}")
                self._run: Callable[..., Any] = environment.compile_expression(source, undefined_to_none=False)
            else:
                self._run = environment.from_string(source).render
            tree = environment.parse("{{" + source + "}}" if is_expression else source)
            self.variables = sorted(meta.find_undeclared_variables(tree))
        except TemplateSyntaxError as error:
            raise CommandError(f"`{where}`, line {error.lineno} of it: {error.message}") from None
        self.fields = [name for name in self.variables if name != "row"] + _fields_through_row(tree)
        self.braced = [name for text in tree.find_all(nodes.TemplateData) for name in braced_names(text.data)]

    def run(self, row: Fields, given: Mapping[str, Any] | None = None) -> Any:
        """A template's text, or an expression's value."""
        ours = {"row": row, **(given or {})}
        try:
            value = self._run({name: ours[name] if name in ours else _field(row, name) for name in self.variables})
            return json.loads(_as_json(value)) if self._is_expression else value
        except BadRow:
            raise
        except SecurityError as error:
            raise CommandError(f"The task's `{self._where}` is refused: {error}.") from None
        except Exception as error:  # a template can raise whatever Python can
            raise Misfit(f"the task's `{self._where}` fails on it: {error}") from None


def _fields_through_row(tree: nodes.Template) -> list[str]:
    row = nodes.Name("row", "load")
    items = [item.arg for item in tree.find_all(nodes.Getitem) if item.node == row]
    keys = [key.value for key in items if isinstance(key, nodes.Const) and isinstance(key.value, str)]
    methods = [call.node for call in tree.find_all(nodes.Call)]
    return keys + [found.attr for found in tree.find_all(nodes.Getattr) if found.node == row and found not in methods]
