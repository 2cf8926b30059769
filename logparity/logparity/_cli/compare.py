"""`logparity compare`."""

import asyncio
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from logparity._cli.reporting import Encoding, HtmlFile, JsonFile, Reports, Window, failing_plainly, progress_bar
from logparity._files.reading import CommandError
from logparity._measuring.comparison import Comparison, Method
from logparity._measuring.connecting import Address, connect
from logparity._measuring.prompts import DEFAULT_PROMPTS, read_prompts
from logparity._measuring.rollout_comparison import Reported, RolloutComparison
from logparity._measuring.rollouts import read_rollouts
from logparity._measuring.spool import spooling
from logparity._measuring.windows import Windows
from logparity._reports.comparison import comparison_report
from logparity._reports.report import print_report, report_page
from logparity._reports.rollouts import rollouts_report
from logparity_contract.entries import Json

_OVER_THE_LIMIT = 1


def _for_sides(metavar: str, meaning: str, **details: Any) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel="Once, or once for each side", **details)


def compare(
    sides: Annotated[
        list[str], typer.Argument(metavar="[A] B", help="Each a server's URL, bare or proxied, or a model to run here.")
    ],
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSONL with `prompt` or `messages`, or lines of text. Default: 16 texts."),
    ] = None,
    rollouts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSONL with a sampler's ids and logprobs, in place of A.")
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
    """Measure how far two servers or models differ on the same tokens. Exits 1 above --max-kl, 2 if it could not."""

    async def on_prompts(path: Path, addresses: list[Address]) -> Json:
        count = _count(path, read_prompts(path, encoding))
        async with connect(addresses[0]) as a, connect(addresses[1]) as b:
            method = Method(
                windows=Windows.within([a, b], window),
                alternatives=alternatives,
                generates=generate,
                max_tokens=max_tokens,
                concurrency=concurrency,
            )
            with progress_bar("Comparing") as on_progress:
                return await Comparison(a, b, method, path).run(read_prompts(path, encoding), count, on_progress)

    async def on_rollouts(path: Path, address: Address) -> Json:
        count = _count(path, read_rollouts(path, encoding))
        async with connect(address) as side:
            with spooling(Reported) as kept, progress_bar("Scoring") as on_progress:
                comparison = RolloutComparison(side, path, kept, alternatives=alternatives, concurrency=concurrency)
                return await comparison.run(read_rollouts(path, encoding), count, on_progress)

    with failing_plainly():
        if rollouts and (len(sides) != 1 or prompts or generate or window):
            raise CommandError("--rollouts takes one side, and none of --prompts, --generate and --window.")
        if not rollouts and len(sides) != 2:
            raise CommandError("Give two sides, as in: logparity compare http://localhost:8000 http://localhost:8001")
        if max_kl is not None and math.isnan(max_kl):
            raise CommandError("--max-kl must be a number.")
        addresses = _addresses(sides, model=model, api_key=api_key, tokenizer=tokenizer, device=device, dtype=dtype)
        reports = Reports(json, html)
        reports.check(prompts, rollouts)
        if rollouts:
            result = asyncio.run(on_rollouts(rollouts, addresses[0]))
            report = rollouts_report(result)
        else:
            result = asyncio.run(on_prompts(prompts or DEFAULT_PROMPTS, addresses))
            report = comparison_report(result)
        reports.write(result, lambda: report_page(report), lambda console: print_report(console, report))
    if max_kl is not None and (failure := _why_it_fails(result, max_kl)):
        typer.echo(f"logparity: {failure}.", err=True)
        raise typer.Exit(_OVER_THE_LIMIT)


def _why_it_fails(result: Json, max_kl: float) -> str | None:
    kl = result["kl_as_meant" if result["kind"] == "rollouts" else "kl"]
    if kl > max_kl:
        return f"the KL is {kl:.3g}, which is above --max-kl {max_kl:g}"
    if kinds := [mismatch["kind"].replace("_", " ") for mismatch in result.get("mismatches", ())]:
        return f"the sides differ in their {' and '.join(kinds)}, which no KL on the same tokens shows"
    if result.get("diagnosis", {}).get("meaning") == "shifted":
        return "the file's values are shifted by one place"
    if any(result[side]["inexact"] for side in "ab" if side in result):
        return "a side's values are flagged as inexact, so their KL shows nothing"
    return None


def _count(path: Path, rows: Iterable[object]) -> int:
    """Reading the whole file first finds a bad line before any server has worked."""
    if not path.is_file():
        raise CommandError(f"{path} is not a file.")
    if not (count := sum(1 for _ in rows)):
        raise CommandError(f"{path} is empty.")
    return count


def _addresses(sides: list[str], **options: list[str] | None) -> list[Address]:
    chosen: list[dict[str, str]] = [{} for _ in sides]
    for name, given in options.items():
        if given and len(given) not in (1, len(sides)):
            flag = "--" + name.replace("_", "-")
            raise CommandError(f"{flag} is given {len(given)} times; give it once, or once for each side.")
        for own, value in zip(chosen, (given or []) * len(sides), strict=False):
            own |= {name: value} if value else {}
    addresses = [Address(source=side, is_url=_is_url(side), **own) for side, own in zip(sides, chosen, strict=True)]
    if all(address.is_url for address in addresses) and (options["device"] or options["dtype"]):
        raise CommandError("--device and --dtype are for a model that runs here, and every side is a URL.")
    if not any(address.is_url for address in addresses) and options["model"]:
        raise CommandError("--model is for a URL, and every side is a model that runs here.")
    return addresses


def _is_url(side: str) -> bool:
    """Also `localhost:8000`, which is then told what a URL looks like. No model's name has a colon."""
    return ":" in side and not Path(side).exists()
