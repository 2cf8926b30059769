"""`logparity compare`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from logparity._cli.options import Encoding, HtmlFile, JsonFile, Window
from logparity._cli.reporting import Reports, failing_plainly
from logparity._client import comparing
from logparity._client.clients import Client
from logparity._errors import CommandError
from logparity._reports.report import print_report

_OVER_THE_LIMIT = 1


def _for_sides(metavar: str, meaning: str, **details: Any) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel="Once, or once for each side", **details)


def compare(
    context: typer.Context,
    sides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[A] B", help="Each a server's URL, bare or proxied, or a model to run here."),
    ] = None,
    engine: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="A model to run here, as the first side. Repeatable.")
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSONL with `prompt` or `messages`, or lines of text. Default: 16 texts."),
    ] = None,
    rollouts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A sampler's ids and logprobs, or an export, in place of A.")
    ] = None,
    encoding: Encoding = None,
    generate: Annotated[bool, typer.Option("--generate", help="Score A's reply to a text, in place of it.")] = False,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Of each of A's replies.")] = 64,
    alternatives: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="More give a tighter KL.")] = 20,
    window: Window = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Prompts in flight.")] = 4,
    max_kl: Annotated[float | None, typer.Option(metavar="NATS", min=0, help="Exit with 1 above this KL.")] = None,
    json: JsonFile = None,
    html: HtmlFile = None,
    model: Annotated[list[str] | None, _for_sides("NAME", "For a URL. Default: the server's own.")] = None,
    api_key: Annotated[list[str] | None, _for_sides("KEY", "For a URL.", envvar="LOGPARITY_COMPARE_API_KEY")] = None,
    tokenizer: Annotated[list[str] | None, _for_sides("NAME_OR_PATH", "Where the model's name leads to none.")] = None,
    device: Annotated[list[str] | None, _for_sides("NAME", "The engine's: cpu (default), cuda or cuda:N.")] = None,
    dtype: Annotated[
        list[str] | None, _for_sides("NAME", "The engine's: float32 (default), bfloat16, float16.")
    ] = None,
) -> None:
    with failing_plainly():
        sides = [*(engine or ()), *(sides or ())]
        if rollouts and (len(sides) != 1 or prompts or generate or window):
            raise CommandError("--rollouts takes one side, and none of --prompts, --generate and --window.")
        if not rollouts and len(sides) != 2:
            raise CommandError("Give two sides, as in: logparity compare http://localhost:8000 http://localhost:8001")
        if max_kl is not None and math.isnan(max_kl):
            raise CommandError("--max-kl must be a number.")
        clients = _clients(sides, model=model, api_key=api_key, tokenizer=tokenizer, device=device, dtype=dtype)
        a, b = map(context.with_resource, (clients[0], clients[-1]))
        reports = Reports(json, html)
        reports.check(prompts, rollouts)
        shared: dict[str, Any] = {"alternatives": alternatives, "concurrency": concurrency, "encoding": encoding}
        if rollouts:
            found = comparing.compare_rollouts(rollouts, b, **shared)
        else:
            found = comparing.compare(a, b, prompts, generate=generate, max_tokens=max_tokens, window=window, **shared)
        reports.write(found.details, lambda: [found.to_html()], lambda console: print_report(console, found._report))
    if max_kl is not None and (failure := found.why_it_fails(max_kl)):
        typer.echo(f"logparity: --max-kl fails: {failure}.", err=True)
        raise typer.Exit(_OVER_THE_LIMIT)


def _clients(sides: list[str], **options: list[str] | None) -> list[Client]:
    chosen: list[dict[str, str]] = [{} for _ in sides]
    for name, given in options.items():
        if given and len(given) not in (1, len(sides)):
            flag = "--" + name.replace("_", "-")
            raise CommandError(f"{flag} is given {len(given)} times; give it once, or once for each side.")
        for own, value in zip(chosen, (given or []) * len(sides), strict=False):
            own |= {name: value} if value else {}
    if all(map(comparing.is_url, sides)) and (options["device"] or options["dtype"]):
        raise CommandError("--device and --dtype are for a model that runs here, and every side is a URL.")
    if not any(map(comparing.is_url, sides)) and options["model"]:
        raise CommandError("--model is for a URL, and every side is a model that runs here.")
    return [comparing.measuring_client(side, **own) for side, own in zip(sides, chosen, strict=True)]
