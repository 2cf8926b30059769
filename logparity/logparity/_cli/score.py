"""`logparity score`."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import orjson
import typer

from logparity._cli.reporting import Encoding, HtmlFile, JsonFile, Reports, Window, failing_plainly, progress_bar
from logparity._client.clients import DEFAULT_URL
from logparity._files.reading import UNDECODED, CommandError, read_text
from logparity._measuring.connecting import Address, connect
from logparity._measuring.conversations import conversation_of
from logparity._measuring.side import Scored
from logparity._measuring.spool import spooling
from logparity._measuring.text_score import score_text
from logparity._measuring.windows import Windows
from logparity._reports.score import print_score, score_page
from logparity._reports.text import visible
from logparity_contract.entries import Json
from logparity_proxy.routes.tokenizer import MAX_TEXT_CHARACTERS


def score(
    text: Annotated[str | None, typer.Argument(help="The text, unless --file or --messages gives it.")] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Read the text from this file; - is standard input.")
    ] = None,
    messages: Annotated[Path | None, typer.Option(metavar="FILE", help="Score the chat messages in this JSON.")] = None,
    encoding: Encoding = None,
    url: Annotated[str, typer.Option(envvar="LOGPARITY_URL", help="A server, bare or proxied.")] = DEFAULT_URL,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the server's own.")] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="LOGPARITY_API_KEY", help="Sent as the bearer key.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_PATH", help="For a bare server whose model's name leads to none.")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Run this model on the bundled engine, in place of --url.")
    ] = None,
    alternatives: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="For each token.")] = 5,
    window: Window = None,
    stride: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="New tokens in each further window. Default: half of it.")
    ] = None,
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Show where a model is surprised by a text, with its logprob, perplexity and bits per byte."""
    address = Address(source=engine or url, is_url=not engine, model=model, api_key=api_key, tokenizer=tokenizer)

    async def measure(given: Json) -> Json:
        async with connect(address) as side:
            with progress_bar("Scoring") as on_progress:
                windows = Windows.within([side], window, stride)
                return await score_text(side, given, windows, alternatives, on_progress, scored)

    with failing_plainly(), spooling(Scored) as scored:
        if engine and model:
            raise CommandError("--engine names the model itself, so leave out --model.")
        reports = Reports(json, html)
        reports.check(_readable(file), _readable(messages))
        given = _given(text, _readable(file), _readable(messages), encoding)
        result = asyncio.run(measure(given))
        reports.write(result, lambda: score_page(result), lambda console: print_score(console, result))


def _readable(path: Path | None) -> Path | None:
    return Path("/dev/stdin") if path == Path("-") else path


def _given(text: str | None, file: Path | None, messages: Path | None, encoding: str | None) -> Json:
    if sum(source is not None for source in (text, file, messages)) != 1:
        raise CommandError("Give one of a text, --file and --messages.")
    if messages is not None:
        return _read_messages(messages, encoding) | {"add_generation_prompt": False}
    if file is not None:
        text = read_text(file, encoding, MAX_TEXT_CHARACTERS)
    elif text and UNDECODED.search(text):
        raise CommandError("The text is not UTF-8. Put it in a file, and give --file and --encoding.")
    elif text and os.path.isfile(text):
        typer.echo(f"logparity: scoring the name {visible(text)} itself. For what it holds, use --file.", err=True)
    if not text:
        raise CommandError(f"{file or 'The text'} is empty.")
    return {"prompt": text}


def _read_messages(path: Path, encoding: str | None) -> Json:
    """A list of messages, or a request that has them."""
    try:
        document = orjson.loads(read_text(path, encoding, MAX_TEXT_CHARACTERS))
        return conversation_of(document if isinstance(document, dict) else {"messages": document})
    except orjson.JSONDecodeError as error:
        raise CommandError(f"{path}, line {error.lineno}: it is not JSON: {error.msg}.") from None
    except ValueError as error:
        raise CommandError(f"{path}: {error}.") from None
