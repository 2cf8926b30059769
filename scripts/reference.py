"""The two references, as Markdown."""

import dataclasses
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import logparity
import logparity.ray
from logparity._client.rows import RunOptions
from logparity_proxy.routes.about.openapi import document

DOCS = Path(__file__).parents[1] / "docs"
_NOTICE = "<!-- Made from the code by scripts/reference. -->"
_ORDER = (
    *("Client", "AsyncClient", "calibrate", "compare", "compare_rollouts", "check"),
    *("for_trl", "for_verl", "for_prime_rl"),
    *("Choices", "Option", "Decision", "Score", "Token", "Rows", "Trajectory", "Comparison", "CheckReport"),
    *("LogparityError", "Middleware"),
)


def python_reference() -> str:
    assert sorted(_ORDER) == sorted(logparity.__all__)
    blocks = [_NOTICE, "# Python reference", "All of these are in the package `logparity`."]
    for name in _ORDER:
        blocks += _describe(name, getattr(logparity, name))
        if name == "Client":
            blocks += ["### Options for data sets", _text(RunOptions)]
    for name in logparity.ray.__all__:
        blocks += _describe(f"ray.{name}", getattr(logparity.ray, name))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _describe(name: str, thing: Any) -> Iterator[str]:
    yield f"## {name}"
    if inspect.isfunction(thing) or name in ("Client", "Middleware"):
        yield _signature(name, thing)
    yield _text(thing)
    if name == "Client":
        yield _text(thing.__init__)
    if dataclasses.is_dataclass(thing):
        fields = [f"`{field.name}`" for field in dataclasses.fields(thing) if not field.name.startswith("_")]
        yield f"Fields: {', '.join(fields)}." if fields else ""
    members = {key: value for key, value in vars(thing).items() if not key.startswith("_")}
    for key, member in members.items():
        if name == "Client":
            yield from (f"### Client.{key}", _signature(key, getattr(thing, key)), _text(getattr(thing, key)))
        elif isinstance(member, property):
            yield f"**`{key}`**: {_text(member)}"
        elif inspect.isroutine(member) and key not in vars(logparity.Client).keys() - {"load", "for_openai"}:
            yield f"**`{key}()`**: {text}" if (text := _text(getattr(thing, key))) else ""


def _text(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _signature(name: str, thing: Any) -> str:
    signature = inspect.signature(thing)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    written = f"{name}{inspect.Signature(parameters)}"
    if not inspect.isclass(thing) and (returned := signature.return_annotation) is not None:
        written += " -> " + re.sub(r"(\w+\.)+", "", inspect.formatannotation(returned))
    return f"```text\n{textwrap.fill(written, 116, subsequent_indent='    ', break_long_words=False)}\n```"


def http_reference() -> str:
    api = document()
    blocks = [
        _NOTICE,
        "# HTTP reference",
        f"{api['info']['description']} [Operations](operations.md#routes) lists those, and the [contract](contract.md) "
        "says exactly what each reply means. A running proxy has this page's content at `/openapi.json`.",
        "The routes of [trajectories](trajectories.md#routes) have a page of their own.",
        "If there is a key, send it as `Authorization: Bearer KEY`. Other fields are OpenAI's or the server's own.",
    ]
    for path, operations in api["paths"].items():
        ((method, operation),) = operations.items()
        blocks += _route(f"{method.upper()} {path}", operation)
    error = api["components"]["schemas"]["Error"]
    blocks += ["## Errors", _table("Field", error)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _route(title: str, operation: dict[str, Any]) -> Iterator[str]:
    yield f"## {title}"
    remarks = [] if operation["security"] else ["It needs no key."]
    remarks += [f"It takes `?{parameter['name']}=`." for parameter in operation.get("parameters", ())]
    yield " ".join([operation["summary"], *remarks])
    if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
        yield f"```json\n{json.dumps(body['example'])}\n```"
        fields = body["schema"]["properties"]
        explained = {name: field for name, field in fields.items() if "description" in field}
        yield _table("Field", {"properties": explained}) if explained else ""
        if others := [f"`{name}`" for name in fields if name not in explained]:
            yield f"{'Also' if explained else 'Fields'}: {', '.join(others)}."
    reply = operation["responses"]["200"]
    ((_, content),) = reply["content"].items()
    yield f"Reply: {reply['description']}."
    yield _table("Key", content["schema"]) if content["schema"].get("properties") else ""


def _table(head: str, schema: dict[str, Any]) -> str:
    return "\n".join([f"| {head} | Type | Meaning |", "|---|---|---|", *_rows("", schema)])


def _rows(prefix: str, schema: dict[str, Any]) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        yield f"| `{prefix}{name}` | {_type(field)} | {field.get('description', '')} |"
        if name in ("options", "models", "error"):
            yield from _rows(f"{name}[]." if "items" in field else f"{name}.", field.get("items", field))


def _type(field: dict[str, Any]) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "anyOf" in field:
        return " or ".join(dict.fromkeys(_type(one) for one in field["anyOf"] if one.get("type") != "null"))
    kind = field.get("type", "any")
    return kind if isinstance(kind, str) else " or ".join(kind)


PAGES = {"python.md": python_reference, "http.md": http_reference}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write(), encoding="utf-8")
