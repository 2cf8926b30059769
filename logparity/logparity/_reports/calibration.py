"""What `calibrate` shows."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from logparity._reports.text import counted, visible
from logparity_contract.entries import Json

_ROWS = {"before": "as labelled", "after": "calibrated", "baseline": "without the model"}
_LEAST_GAIN = 0.02  # of the baseline's log loss


def print_calibration(console: Console, calibration: Json, output: str) -> None:
    report = calibration["report"]
    heads = ("accuracy", "log loss", "Brier score", "calibration error")
    table = Table("", *(Column(head, justify="right") for head in heads), box=None)
    for key, name in _ROWS.items():
        found = report[key]
        scores = (f"{found['log_loss']:.3f}", f"{found['brier']:.3f}")
        table.add_row(name, f"{found['accuracy']:.1%}", *scores, f"{found['calibration_error']:.1%}")
    console.print(table, "")
    for line in _lines(calibration, output):
        console.print(Text(visible(line)), soft_wrap=True)


def _lines(calibration: Json, output: str) -> list[str]:
    report = calibration["report"]
    before, after, baseline = (report[key]["log_loss"] for key in _ROWS)
    lines = [f"Each of {counted(report['rows'], 'row')} was tried on a fit that had not seen it."]
    if report["left_out"]:
        lines.append(f"Left out as bad, inexact, repeated or without a known answer: {report['left_out']:,}.")
    if after >= before:
        lines.append("Warning: calibrating does not lower the log loss here, so do without it.")
    if after > (1 - _LEAST_GAIN) * baseline:
        lines.append("Warning: even calibrated, the model is no better than knowing how common each answer is.")
    prior = "a prior" if calibration["prior"] else "no prior, since the rows have labels of their own"
    return [
        *lines,
        f"Wrote {output} for {calibration['model']}: temperature {calibration['temperature']:.3g}, {prior}.",
    ]
