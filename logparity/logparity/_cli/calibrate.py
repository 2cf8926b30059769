"""`logparity calibrate`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from logparity._cli.reporting import failing_plainly
from logparity._client import calibrating
from logparity._reports.calibration import print_calibration


def calibrate(
    results: Annotated[list[Path], typer.Argument(help="Outputs of `logparity choose` that have known answers.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The calibration to write.")] = Path("calibration.json"),
) -> None:
    with failing_plainly():
        print_calibration(Console(highlight=False), calibrating.calibrate(results, output), str(output))
