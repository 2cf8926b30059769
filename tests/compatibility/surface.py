"""Describes what this checkout offers to programs, in the form in which each release's folder stores it."""

import inspect
import json
from typing import Literal, get_args, get_origin

import orjson
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import logparity
from logparity._cli import COMMANDS, app, load_command
from logparity._server.settings import ServeSettings, Settings, variable_of
from tests.conformance.faults import faulty
from tests.conformance.server import Server
from tests.sidecar.probing import REBUILT
from tests.support.replaying import Replaying, whole
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.wire import CHAT

_PROTOCOLS = ("__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def package():
    """By dotted name: a function's parameters, or that it is a property."""
    found = {}
    for name in logparity.__all__:
        if inspect.isfunction(exported := getattr(logparity, name)):
            found[name] = {"form": "def", "parameters": _parameters(exported)}
            continue
        for member, value in inspect.getmembers_static(exported):
            if isinstance(value, property) and not member.startswith("_"):
                found[f"{name}.{member}"] = {"form": "property", "parameters": []}
            elif inspect.isfunction(value) and (member in _PROTOCOLS or not member.startswith("_")):
                form = "async def" if inspect.iscoroutinefunction(value) else "def"
                found[f"{name}.{member}"] = {"form": form, "parameters": _parameters(value)}
    return found


def _parameters(function):
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def flags():
    """By command and spelling. An argument goes by its place."""
    group, found = typer.main.get_command(app), {}
    for name, command in {"logparity": group, **{name: load_command(name) for name in COMMANDS}}.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            for spelling in [f"#{arguments.index(parameter)}"] if parameter in arguments else spellings:
                found[f"{name} {spelling}"] = {
                    "takes_value": not getattr(parameter, "is_flag", False),
                    "repeats": parameter.multiple or parameter.nargs == -1,
                    "default": parameter.default,
                    "variable": parameter.envvar,
                    "choices": list(get_args(kind))
                    if get_origin(kind := parameter.type_descriptor.annotation) is Literal
                    else [],
                }
    return found


def variables():
    """Those of `serve`, with their defaults."""
    return {variable_of(name): setting.default for name, setting in ServeSettings.model_fields.items()}


def middleware_arguments():
    return {name: setting.default for name, setting in Settings.model_fields.items()}


def samples(proxy):
    return [
        sample for family in text_string_to_metric_families(proxy.get("/metrics").text) for sample in family.samples
    ]


def metrics():
    """Each series' name with its labels, after traffic that touches them all."""

    async def drifting(connection, body):
        reply = orjson.loads(body)
        reply["choices"][0]["logprobs"]["content"][0]["logprob"] = 5
        await connection.write(whole(orjson.dumps(reply)))

    server = Replaying()
    with server.in_thread() as url, proxy_in_thread(url, on_inexact="mark") as proxy:
        for fields in ({"n": 2}, {"best_of": 2}, {"echo": True}):
            proxy.post(CHAT, json=REBUILT | fields)
        server.script = drifting
        proxy.post(CHAT, json=REBUILT)
        return {sample.name: sorted(sample.labels) for sample in samples(proxy)}


def check_report(path):
    """Of a server with a fault, beside a reference, so that every field has a value."""
    with in_thread(faulty("V2.order")) as url, in_thread(Server()) as reference:
        CliRunner().invoke(app, ["check", url, "--reference", reference, "--json", str(path)])
    return json.loads(path.read_text())
