"""`logparity score`."""

import os
from pathlib import Path
from typing import Annotated

import orjson
import typer

from logparity._cli import options as shared
from logparity._cli.reporting import Reports, failing_plainly
from logparity._client.calls import patient_asker
from logparity._client.clients import Client
from logparity._client.comparing import MEASURING_TIMEOUT
from logparity._errors import CommandError
from logparity._files.reading import SAVE_AS_UTF8, UNDECODED, read_text
from logparity._measuring.conversations import conversation_of
from logparity._measuring.side import Scored, Side
from logparity._measuring.spool import spooling
from logparity._measuring.text_score import Method, score_text
from logparity._measuring.turns import Unscorable
from logparity._reports.progress import progress_bar, say
from logparity._reports.score import print_score, rows_lines, score_page
from logparity._reports.text import visible
from logparity._requests import background
from logparity._requests.address import DEFAULT_URL
from logparity_contract.entries import Json
from logparity_proxy.routes.tokenizer import MAX_TEXT_CHARACTERS

_FOR_ROWS = (*shared.FOR_ROWS, "--dry-run", "--token-ids", "--control-tokens")


def score(
    context: typer.Context,
    text: Annotated[
        str | None, typer.Argument(help="The text. With --input it is a template, or else a row's `text` is scored.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Read the text from this file; - is standard input.")
    ] = None,
    messages: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Score the chat messages in this JSON; with --input, those in this field."),
    ] = None,
    assistant_only: Annotated[
        bool, typer.Option("--assistant-only", help="Count only the tokens that the assistant wrote.")
    ] = False,
    alternatives: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="For each token. With --input, none unless it is given.")
    ] = 5,
    window: shared.Window = None,
    stride: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="New tokens in each further window. Default: half of it.")
    ] = None,
    json: shared.JsonFile = None,
    html: shared.HtmlFile = None,
    encoding: shared.Encoding = None,
    sources: shared.Inputs = None,
    output: shared.Output = None,
    output_format: shared.Format = None,
    token_ids: Annotated[
        bool, typer.Option("--token-ids", help="Write ids, logprobs and a mask.", rich_help_panel="Data set")
    ] = False,
    control_tokens: Annotated[
        bool,
        typer.Option(
            "--control-tokens", help="Read <|im_end|> and the like in rows as such.", rich_help_panel="Data set"
        ),
    ] = False,
    columns: shared.Columns = None,
    delimiter: shared.Delimiter = None,
    quoting: shared.Quotes = None,
    shard: shared.ShardOf = None,
    concurrency: shared.Concurrency = 8,
    dry_run: shared.DryRun = False,
    url: shared.Url = DEFAULT_URL,
    model: shared.Model = None,
    api_key: shared.ApiKey = None,
    tokenizer: shared.Tokenizer = None,
    engine: shared.Engine = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
) -> None:
    with failing_plainly(" Run the same command to go on." if output else ""):
        client, reports = shared.client_of(context, MEASURING_TIMEOUT), Reports(json, html)
        if not sources:
            if flag := shared.first_given(context, _FOR_ROWS):
                raise CommandError(f"{flag} needs --input.")
            reports.check(_readable(file), _readable(messages))
            given = _given(text, _readable(file), _readable(messages), encoding)
            method = Method(alternatives=alternatives, assistant_only=assistant_only, window=window, stride=stride)
            _score_once(client, given, method, reports)
            return

        if text is not None and file is not None:
            raise CommandError("Give either a template or --file.")
        if text and UNDECODED.search(text):
            raise CommandError("The template is not UTF-8.")
        rows = client.score_rows(
            shared.data_of(sources, output, reports, file),
            read_text(file, None, MAX_TEXT_CHARACTERS, undecoded=SAVE_AS_UTF8) if file else text,
            messages=None if messages is None else str(messages),
            assistant_only=assistant_only,
            token_ids=token_ids,
            alternatives=alternatives if shared.first_given(context, ["--alternatives"]) else 0,
            window=window,
            stride=stride,
            control_tokens=control_tokens,
            **shared.run_options(context),
        )
        if dry_run:
            return
        reports.save(rows.summary, lambda: [rows.to_html()])
        for line in rows_lines(rows.summary):
            say(line)
    raise typer.Exit(shared.SOME_BAD_ROWS if rows.summary["bad"] else 0)


def _score_once(client: Client, given: Json, method: Method, reports: Reports) -> None:
    """As `Client.score`, with the tokens on disk, since a long text's alternatives would not fit the memory."""

    async def measure() -> Json:
        side = await Side.meet(await patient_asker(client, 1))
        with progress_bar("tokens") as on_progress:
            return await score_text(side, given, method, spool=spool, on_progress=on_progress)

    with spooling(Scored) as spool:
        try:
            result = background.run(measure())
        except Unscorable as problem:
            raise CommandError(f"Cannot score that: {problem}.") from None
        if not result["scored_tokens"]:
            raise CommandError("The text is a single token, and nothing comes before it to predict it.")
        reports.write(result, lambda: score_page(result), lambda console: print_score(console, result))


def _readable(path: Path | None) -> Path | None:
    return Path("/dev/stdin") if path == Path("-") else path


def _given(text: str | None, file: Path | None, messages: Path | None, encoding: str | None) -> Json:
    if sum(source is not None for source in (text, file, messages)) != 1:
        raise CommandError("Give one of a text, --file, --messages and --input.")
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
