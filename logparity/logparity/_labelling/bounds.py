"""Bounds the time and memory that one template may take for one row.

Each value that it makes is weighed. The few operations whose result can be far larger than their input are weighed
before they run. Loops, macros, filters and calls count as steps.
"""

import functools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2 import Undefined, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from logparity._datasets.fields import TooCostly

LONGEST_VALUE = 2**24  # characters
MOST_STEPS, MOST_SECONDS = 1_000_000, 5
_ALL_VALUES = 8 * LONGEST_VALUE
_ITEM = 16  # the weight of a place in a list
_LONGEST_NUMBER = 2**14  # bits
_STEP, _MADE = "_step", "_made"
_SPECS = re.compile(r"%(?:\([^)]*\))?[-+ #*.\d]*|\{[^{}]*\}")  # of both kinds of format


class Budget:
    def __init__(self) -> None:
        self._steps = self._weight = 0
        self._deadline = time.thread_time() + MOST_SECONDS

    def step(self, characters: int = 0) -> bool:
        self._steps += 1
        if self._steps > MOST_STEPS or time.thread_time() > self._deadline:
            raise TooCostly(f"takes over {MOST_STEPS:,} steps or {MOST_SECONDS} s")
        self._add(characters)
        return True

    def made(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _LONGEST_NUMBER:
            raise TooCostly("makes too large a number")
        self._add(_weight(value))
        return value

    def _add(self, weight: int) -> None:
        check_size(weight)
        self._weight += weight
        if self._weight > _ALL_VALUES:
            raise TooCostly(f"makes over {_ALL_VALUES:,} characters in all")


def check_size(weight: int) -> None:
    if weight > LONGEST_VALUE:
        raise TooCostly(f"makes a value of over {LONGEST_VALUE:,} characters")


def _weight(value: Any) -> int:
    """About its length when printed. A list may hold another many times over, so counting stops at the limit."""
    if isinstance(value, str):
        return len(value)
    weight, waiting = 0, [value]
    while waiting and weight <= LONGEST_VALUE:
        item = waiting.pop()
        if isinstance(item, str | bytes):
            weight += len(item)
        elif isinstance(item, int):
            weight += item.bit_length() // 3
        elif isinstance(item, list | tuple | dict):
            weight += _ITEM * len(item)
            if weight <= LONGEST_VALUE:
                waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return weight


def _largest(arguments: Sequence[Any]) -> int:
    """A number may be a width or a count, and a text may be repeated."""
    return max((abs(one) if isinstance(one, int) else _weight(one) for one in arguments), default=0)


def _formatted(text: Any, arguments: Sequence[Any]) -> int:
    if not isinstance(text, str | bytes):
        return 0
    pattern = str(text)
    widths = sum(int(digits[:12]) for spec in _SPECS.findall(pattern) for digits in re.findall(r"\d+", spec))
    each = _weight(list(arguments))
    if re.search(r"%[^a-z]*\*|\{[^{}]*\{", pattern.replace("{{", "")):  # a width among the arguments
        each += max((int(digits[:12]) for digits in re.findall(r"\d+", repr(arguments))), default=0)
    return widths + each * len(_SPECS.findall(pattern))


def _replaced(text: Any, arguments: Sequence[Any]) -> int:
    if len(arguments) < 2:
        return 0
    old, new, *_ = arguments
    count = text.count(old) if isinstance(text, bytes) else str(text).count(str(old))
    return count * _weight(new)


def _joined(items: Any, separator: Any) -> int:
    return _weight(separator) * len(items) if isinstance(items, str | list | tuple | dict | range) else 0


# For a value and the arguments, the most that a filter or a method of that name can make, or its like in work.
_FORESEEN: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), lambda _, more: _largest(more)),
    **dict.fromkeys(("batch", "slice"), lambda _, more: _ITEM * _largest(more[:1]) + _largest(more)),
    "round": lambda _, more: 1000 * _largest(more),
    "indent": lambda text, more: (len(str(text).splitlines()) + 1) * _largest(more),
    "expandtabs": lambda text, more: str(text).count("\t") * _largest(more),
    **dict.fromkeys(("translate", "tojson", "urlize"), lambda value, more: _weight(value) * _largest(more)),
    "wordwrap": lambda text, more: _weight(text) * (100 + _weight(list(more))),
    **dict.fromkeys(("format", "format_map"), _formatted),
    "replace": _replaced,
    "sum": lambda items, more: len(items) * _weight(items) if any(isinstance(one, list | tuple) for one in more) else 0,
}


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """Give it a new `budget` for each row."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.budget = Budget()
        self.filters = {name: self._bounded(name, run) for name, run in (self.filters | dict(filters)).items()}
        tests: dict[str, Any] = self.tests
        self.tests = {name: self._bounded(name, run) for name, run in tests.items()}
        # With the context as an argument they are never run while compiling.
        self.filters[_STEP] = pass_context(lambda _, characters: self.budget.step(characters))
        self.filters[_MADE] = pass_context(lambda _, value: self.budget.made(value))

    def bounded_tree(self, tree: nodes.Template) -> nodes.Template:
        bounded: nodes.Template = _Counting().visit(tree)
        bounded.set_environment(self)
        return bounded

    def _bounded(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(run, "jinja_pass_arg"))  # of the template's own arguments

        @functools.wraps(run)
        def bounded(*given: Any, **named: Any) -> Any:
            self.budget.step()
            value, *more = given[first:]
            if name in ("join", "sum") and not isinstance(value, Undefined):
                value = list(value)
            if name == "replace":
                more += [named.pop(key) for key in ("old", "new") if key in named]
            arguments = [*more, *named.values()]
            check_size(_joined(value, arguments) if name == "join" else _foreseen(name, value, arguments))
            result = run(*given[:first], value, *more, **named)
            return result if result is value else self.budget.made(result)

        return bounded

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        self.budget.step()
        method = getattr(function, "__wrapped__", function)  # the sandbox has its own `format`
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name == "join" and given:
            given = (list(given[0]), *given[1:])
            check_size(_joined(given[0], owner))
        else:
            own = [value for key, value in named.items() if not key.startswith("_")]
            check_size(_foreseen(name, owner, [*given, *own]))
        return self.budget.made(super().call(context, function, *given, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            check_size(_formatted(left, [right]))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            check_size(1000 * (left.bit_length() - 1) * right)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(times, int) and isinstance(repeated, str | bytes | list | tuple):
                    check_size(_weight(repeated) * times)
        return self.budget.made(super().call_binop(context, operator, left, right))


def _foreseen(name: str, value: Any, arguments: Sequence[Any]) -> int:
    return _FORESEEN[name](value, arguments) if name in _FORESEEN else 0


class _Counting(NodeTransformer):
    """Puts in the budget's calls where Jinja has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            written = sum(len(text.data) for text in node.find_all(nodes.TemplateData))
            node.body.insert(0, nodes.ExprStmt(_through(_STEP, nodes.Const(written))))
        if isinstance(node, nodes.For) and node.test is not None:
            node.test = nodes.And(_through(_STEP, nodes.Const(0)), node.test)
        if isinstance(node, nodes.Concat):
            node.nodes = [_through(_MADE, part) for part in node.nodes]
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_collection = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "") != "store"
        if isinstance(node, nodes.Expr) and (is_slice or is_collection or isinstance(node, nodes.Concat)):
            return _through(_MADE, node)
        return node


def _through(name: str, value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno or 1)
